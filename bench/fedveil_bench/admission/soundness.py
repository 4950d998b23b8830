"""Seeded attempts at admission: rounds with one forger, and honest uploads of awkward shapes.

A seed fixes what the clients send. The keys and the server's secret factors come from the operating system.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedveil_bench.admission.forgeries import FAMILIES, Garbage, add_garbage
from fedveil_bench.bare_round import BareRound
from fedveil_core.arrays import Floats
from fedveil_core.config import build_config
from fedveil_core.planes.reduction import squared_distances
from fedveil_core.statistics import Statistic
from fedveil_crypto.ckks.packing import Layout
from fedveil_crypto.ckks.parameters import KeyPlan, plan_keys
from fedveil_server.cohort import Cohort
from fedveil_server.guards.bounds import ImpossibleResult
from fedveil_server.rules import needs_of

LAYOUTS: dict[str, Callable[[KeyPlan], Layout]] = {
    "flat": lambda plan: Layout.flat(plan.parameters.slots, 3000),
    "paired": lambda plan: Layout.flat(plan.parameters.slots, 20_000),
    "long": lambda plan: Layout.flat(plan.parameters.slots, 60_000),
    "packed": lambda plan: Layout.quadratic(plan, 300, 30, 2, generator=False),
}
"""One real ciphertext; three with parameters in both parts; eight, for which admission defers conjugation;
and two at N = 16384, as for exact planes."""

ACCURACY = 1e-4
"""A round's result counts as changed if a number is further than this from its plaintext twin."""
_LONGEST_UPDATE = 5e5
_MOST_ROUNDS = 500
_SETTINGS = {
    "clients": _MOST_ROUNDS + 2,
    "rounds": _MOST_ROUNDS + 1,
    "aggregation": {"rule": "bulyan", "max_norm": _LONGEST_UPDATE},
    "encryption": {"workers": 0, "rotate_every": _MOST_ROUNDS + 1},
}


@dataclass(frozen=True)
class Outcome:
    """`refused` is the check that the forger failed. `error` is the largest difference from the twin."""

    refused: str | None
    honest_refused: int
    error: float


class AdmissionTrials:
    """Runs rounds for one of the `LAYOUTS`. Each round has a new forger, as one that fails is evicted."""

    def __init__(self, layout: str) -> None:
        planes = {"record": True, "disclosure": "rows"} if layout == "packed" else {}
        self._config = build_config(_SETTINGS, {"planes": planes})
        self.layout = LAYOUTS[layout](plan_keys(needs_of(self._config), self._config.model))
        self._size = self.layout.size
        self._restart()

    def forge(self, family: str, seed: int) -> Outcome:
        """A round whose forger picks a member of `family`, a ciphertext and a polynomial by `seed`."""
        rng = np.random.default_rng(seed)
        garbage = FAMILIES[family](self.bare.ckks, rng)
        chunk, polynomial = int(rng.integers(self.layout.chunks)), int(rng.integers(2))
        return self.run_round(garbage, chunk, polynomial, median=bool(rng.integers(2)), seed=seed)

    def run_round(
        self, garbage: Garbage, chunk: int, polynomial: int, *, median: bool, seed: int = 0
    ) -> Outcome:
        """Admit two honest clients and the forger; open the distances, and the median or a weighted sum.

        The twin has the update that the forger answered the challenge for, or lacks it if it was refused.
        """
        *honest, forger = names = self._begin()
        rng = np.random.default_rng([seed, 1])
        updates = rng.normal(size=(3, self._size)) / np.sqrt(self._size)
        uploads = [self.bare.upload(update) for update in updates]
        forged = uploads[-1].ciphertexts
        forged[chunk] = add_garbage(self.bare.ckks, forged[chunk], garbage, polynomial)
        cohort, drops = self.bare.admit(updates, uploads)
        assert cohort is not None
        kept = updates[[name not in drops for name in names]]
        if median:
            error = cohort.open_statistic(np.arange(len(kept)), Statistic("median")) - np.median(kept, 0)
        else:
            weights = rng.dirichlet(np.ones(len(kept)))
            error = cohort.open_sum(weights, weights) - weights @ kept
        errors = [error, cohort.norms - np.linalg.norm(kept, axis=1), _distance_errors(cohort, kept)]
        refused = drops[forger].check if forger in drops else None
        return Outcome(refused, len(drops.keys() & honest), max(float(np.abs(each).max()) for each in errors))

    def admit_honest(self, seed: int) -> str | None:
        """The check that an honest update fails, if any. Its shape and its norm follow from `seed`."""
        self._begin(honest=0)
        update = awkward_update(np.random.default_rng(seed), self._size)[None]
        _, drops = self.bare.admit(update, [self.bare.upload(update[0])])
        return next((drop.check for drop in drops.values()), None)

    def _begin(self, honest: int = 2) -> list[str]:
        if not self._unused_names:
            self._restart()
        names = [*self._config.client_names[:honest], self._unused_names.pop()]
        self.bare.next_round(names)
        return names

    def _restart(self) -> None:
        self.bare = BareRound(self._config, self._size, self.layout)
        self._unused_names = list(self._config.client_names[2:])


def _distance_errors(cohort: Cohort, updates: Floats) -> Floats:
    try:
        return cohort.squared_distances() - squared_distances(updates)
    except ImpossibleResult:
        # The true ones are near 2, and the server refuses those outside 0 to 4, so this is a lower bound.
        return np.ones(1)


def awkward_update(rng: np.random.Generator, size: int) -> Floats:
    """Gaussian, heavy-tailed, constant or a single spike; of norm zero, the largest allowed, or between."""
    gaussian, heavy, spike = rng.normal(size=size), rng.standard_cauchy(size), rng.integers(size)
    shape = rng.choice(np.array([gaussian, heavy, np.ones(size), np.arange(size) == spike]))
    norm = float(rng.choice([0, _LONGEST_UPDATE, *10 ** rng.uniform(-8, np.log10(_LONGEST_UPDATE), 6)]))
    return shape * (norm / float(np.linalg.norm(shape)))
