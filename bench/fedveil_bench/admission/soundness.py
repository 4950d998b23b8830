"""Seeded rounds with forgers and honest clients, against their plaintext twins.

A seed fixes what the clients send. Keys and challenges come from the operating system.
"""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from fedveil_bench.admission.forgeries import FAMILIES, Forger
from fedveil_bench.bare_round import BareRound
from fedveil_core.arrays import Floats
from fedveil_core.config import build_config
from fedveil_core.statistics import Statistic
from fedveil_crypto.protocol.terms import Terms
from fedveil_proto import fedveil_pb2 as pb
from fedveil_server.admission import Submission
from fedveil_server.cohort import OpenableCohort
from fedveil_server.guards.bounds import ImpossibleResult

SETTINGS: list[tuple[dict[str, object], int]] = [
    ({"aggregation.rule": "rfa"}, 3000),
    ({"aggregation.rule": "fltrust"}, 20_000),
    ({"aggregation.rule": "median", "encryption.keyholders": 2}, 3000),
    ({"aggregation.rule": "fltrust", "encryption.keyholders": 2, "encryption.verify": True}, 3000),
    ({"aggregation.rule": "median"}, 3000),
]
"""With the size of an update. Seeds take them in turn, so that every kind of answer is asked for."""
ACCURACY = 1e-4
"""A result counts as changed if it is further than this from its twin, for updates of norm 1."""
_PRECISION = 3e-7
"""Of a coordinate, relative to its update's norm: over six standard deviations."""
ORDINARY, AWKWARD = 4, 2
"""The honest clients of a round."""


@dataclass(frozen=True)
class Outcome:
    """`refused` has the check that each forger failed, if any. The `error` of a stalled round is infinite."""

    refused: list[str | None]
    honest_refused: int
    error: float


def play(families: Sequence[str], seed: int) -> Outcome:
    """A round with one forger of each of these `families`."""
    settings, size = SETTINGS[seed % len(SETTINGS)]
    random, honest = np.random.default_rng(seed), ORDINARY + AWKWARD
    config = build_config(settings, {"clients": honest + len(families), "encryption.workers": 0})
    with closing(BareRound(config, size)) as bare:
        bare.begin(1)
        updates = {name: _unit(random.normal(size=size)) for name in bare.names}
        awkward, forgers = bare.names[ORDINARY:honest], bare.names[honest:]
        updates |= {name: awkward_update(random, size, config.aggregation.max_norm) for name in awkward}
        uploads = {name: bare.upload(name, updates[name]) for name in bare.names[:honest]}
        overheard = bytes(uploads[bare.names[0]].update)
        for name, family in zip(forgers, families, strict=True):
            forger = Forger(
                bare.terms, bare.turn(name), bare.credentials[name], random, updates[name], overheard
            )
            uploads[name] = Submission(pb.Upload(samples=1), FAMILIES[family](forger))
            updates[name] = forger.update
        cohort, drops = bare.admit(uploads)
        assert cohort is not None
        try:
            error = _error(cohort, bare.terms, np.array([updates[name] for name in cohort.names]), random)
        except ImpossibleResult:
            error = math.inf
    refused = [drops[name].check if name in drops else None for name in forgers]
    return Outcome(refused, len(drops.keys() - forgers), error)


def _error(cohort: OpenableCohort, terms: Terms, updates: Floats, random: np.random.Generator) -> float:
    """The largest over all that the `terms` allow, each relative to the signed norms."""
    norms, errors = cohort.norms, []
    scales = np.maximum(norms, 1)
    if terms.inner_products:
        vector = _unit(random.normal(size=terms.size))
        errors.append((cohort.inner_products([vector])[:, 0] - updates @ vector) / scales)
    if terms.peers:
        # Length that a forger has hidden still counts in its distances.
        expected = (np.add.outer(norms**2, norms**2) - 2 * updates @ updates.T) * (1 - np.eye(len(norms)))
        errors.append((cohort.squared_distances() - expected) / np.add.outer(scales, scales) ** 2)
    if terms.statistics:
        median = cohort.open_statistic(np.arange(len(norms)), Statistic("median"))
        # A long update's own values are that much less precise, and may be the middle ones.
        slack = _PRECISION * norms[:, None]
        errors.append(median - median.clip(*np.median([updates - slack, updates + slack], axis=1)))
    else:
        weights = random.uniform(0.5, 1, len(norms)) / scales
        errors.append(cohort.open_sum(weights, weights) - weights @ updates)
    return max(float(np.abs(each).max()) for each in errors)


def awkward_update(random: np.random.Generator, size: int, longest: float) -> Floats:
    """Gaussian, heavy-tailed, constant, of signs or one spike; of norm zero, the `longest`, or between."""
    gaussian, spike = random.normal(size=size), np.arange(size) == random.integers(size)
    shapes = np.array([gaussian, random.standard_cauchy(size), np.ones(size), np.sign(gaussian), spike])
    norm = float(random.choice([0, longest, *10 ** random.uniform(-8, math.log10(longest), 6)]))
    return norm * _unit(random.choice(shapes))


def _unit(vector: Floats) -> Floats:
    return vector / float(np.linalg.norm(vector))
