"""Each encrypted operation on bare updates against NumPy, and what becomes of a holder's bad share."""

from contextlib import closing

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from fedveil_core.classification.synthetic.votes import NORM
from fedveil_core.config import Needs, build_config
from fedveil_core.errors import FedveilError
from fedveil_core.statistics import Statistic
from fedveil_core.voting import middle_votes
from fedveil_crypto.protocol.terms import Terms
from fedveil_crypto.ring import N
from fedveil_server.aggregation import aggregate_cohort
from fedveil_server.backends.plain import PlainCohort
from fedveil_server.rules import make_rule
from support.by_hand import LINEAR, Parties, some_updates

pytestmark = pytest.mark.usefixtures("shared_keys")

STATISTICS = [Statistic("median"), Statistic("trimmed-mean", 2), Statistic("around-median", 3)]


def awkward_updates(size, count=7):
    """Of zero, tiny, huge, of signs, one spike at the very end, and then ordinary ones."""
    updates = some_updates(count, size)
    updates[:3] *= [[0], [1e-12], [9e3]]
    updates[3], updates[4] = np.sign(updates[3]) / np.sqrt(size), np.arange(size) == size - 1
    return updates


def assert_linear_results_match(parties, updates):
    size, split, norms = parties.terms.size, parties.terms.predictor_size, np.linalg.norm(updates, axis=1)
    # Noise grows with the roots of the holders and of the quota, and is about 1e-7 for one and for 16.
    precision = 8e-7 * np.sqrt(len(parties.keyholders) * (len(updates) + 8) / 16)
    cohort, vectors = parties.cohort(updates), np.vstack([some_updates(2, size, seed=1), updates[3:5]])
    assert cohort.norms == pytest.approx(norms, rel=1e-12, abs=0)
    assert (np.abs(cohort.inner_products(vectors) - updates @ vectors.T) <= precision * norms[:, None]).all()
    errors = np.abs(cohort.squared_distances() - cdist(updates, updates, "sqeuclidean"))
    assert (errors <= precision * np.add.outer(norms, norms) ** 2 + 1e-14).all()
    predictor, generator = np.random.default_rng(0).uniform(0.6, 1, (2, len(updates))) / np.maximum(norms, 1)
    generator[3] = 0
    expected = np.concatenate([predictor @ updates[:, :split], generator @ updates[:, split:]])
    assert np.abs(cohort.open_sum(predictor, generator) - expected).max() < precision


@pytest.mark.parametrize(
    ("holders", "verify", "size", "predictor_size"),
    [
        (1, False, 60, 1),
        (1, True, N + 1, N),
        (2, False, N - 1, N - 2),
        (2, True, 100, None),
        (3, False, N, 100),
        (3, True, 2 * N - 1, N + 1),
        (8, False, 100, 99),
        (8, True, 100, None),
    ],
)
def test_norms_products_distances_and_a_sum_in_two_parts(holders, verify, size, predictor_size):
    settings = {"clients": 7, "encryption.keyholders": holders, "encryption.verify": verify}
    parties = Parties(settings, size, LINEAR, predictor_size=predictor_size)
    assert_linear_results_match(parties, awkward_updates(size))


@pytest.mark.parametrize(
    ("verify", "workers", "size", "predictor_size"), [(False, 0, 4 * N, N), (True, 2, 4 * N + 1, 2 * N + 5)]
)
def test_the_same_over_several_spans_in_the_caller_and_in_threads(
    monkeypatch, verify, workers, size, predictor_size
):
    monkeypatch.setattr("fedveil_crypto.protocol.chunks.SPAN", 3)
    settings = {"clients": 7, "encryption.verify": verify, "encryption.workers": workers}
    with closing(Parties(settings, size, LINEAR, predictor_size=predictor_size)) as parties:
        assert len(parties.terms.chunks.spans) == 3
        assert_linear_results_match(parties, awkward_updates(size))


def test_the_same_for_more_clients_than_one_job_or_one_call_takes(monkeypatch):
    monkeypatch.setattr("fedveil_server.backends.encrypted.admission._BATCH", 7)
    assert_linear_results_match(Parties({"clients": 18}, 200, LINEAR), awkward_updates(200, 18))


@pytest.mark.parametrize(
    ("holders", "verify", "size", "statistic"),
    [
        (1, False, N + 1, STATISTICS[0]),
        (1, True, N, STATISTICS[1]),
        (1, False, 1, STATISTICS[1]),
        (2, False, N + 1, STATISTICS[0]),
        (3, True, N, STATISTICS[1]),
        (8, False, 1, STATISTICS[0]),
    ],
)
def test_a_statistic_by_circuit_and_by_shuffle(monkeypatch, holders, verify, size, statistic):
    monkeypatch.setattr("fedveil_crypto.protocol.chunks.SPAN", 3)
    settings = {"clients": 7, "encryption.keyholders": holders, "encryption.verify": verify}
    updates, members = awkward_updates(size), np.array([0, 1, 2, 3, 4, 6])
    with closing(Parties(settings, size, Needs(statistic=True))) as parties:
        found = parties.cohort(updates).open_statistic(members, statistic)
    # Now and then the huge update is itself near zero, and its own noise enters.
    errors = np.abs(found - statistic(updates[members]))
    assert np.quantile(errors, 0.999) < 1e-5 and errors.max() < 3e-7 * 9e3


@pytest.mark.parametrize("holders", [1, 2])
def test_the_mean_around_the_median(holders):
    updates, settings = some_updates(5), {"clients": 5, "encryption.keyholders": holders}
    with closing(Parties(settings, needs=Needs(statistic=True))) as parties:
        found = parties.cohort(updates).open_statistic(np.arange(5), STATISTICS[2])
    # Where two values are all but equally near the median, noise may choose the other.
    assert np.quantile(np.abs(found - STATISTICS[2](updates)), 0.995) < 1e-5


@pytest.mark.parametrize("holders", [2, 8])
def test_a_shuffle_keeps_ties_among_values_that_lie_far_closer_than_is_typical(holders):
    random = np.random.default_rng(0)
    updates = random.normal(0, 0.05, N) + 1e-3 * random.integers(-3, 4, (5, N))
    settings = {"clients": 5, "encryption.keyholders": holders}
    with closing(Parties(settings, N, Needs(statistic=True))) as parties:
        found = parties.cohort(updates).open_statistic(np.arange(5), STATISTICS[2])
    assert found == pytest.approx(STATISTICS[2](updates), abs=1e-5)


def test_the_middle_votes_of_class_statistics():
    settings = {"clients": 4, "data.validation": "synthetic", "aggregation.max_norm": 5e5}
    with closing(Parties(settings, needs=Needs(statistic=True))) as parties:
        parties.terms = parties.backend.terms = Terms.of_votes(parties.config, 3 * N)
        parties.begin(0)
        cohort = parties.cohort(ballots := NORM * some_updates(4, 3 * N))
        with pytest.raises(FedveilError, match="not the middle votes"):
            cohort.open_votes(middle_votes(4, 1))
        with pytest.raises(FedveilError, match="not summed"):
            cohort.open_sum(np.ones(4), np.ones(4))
        expected = np.sort(ballots.reshape(8, -1), axis=0)[1:-1].mean(axis=0)
        # Votes lie on a grid of 1/64.
        assert np.abs(cohort.open_votes(middle_votes(4, 3)) - expected).max() < 1 / 256


def test_a_sum_is_as_precise_as_stated():
    updates, weights = some_updates(3, N - 1), np.ones(3)
    assert (
        1e-8 < (Parties(size=N - 1).cohort(updates).open_sum(weights, weights) - updates.sum(0)).std() < 7e-8
    )


def rule_named(name):
    return make_rule(build_config({"aggregation.rule": name}))


@pytest.mark.parametrize(
    "lengths", [[1, 1, 1, 300], [1, 1e-3, 1e-3, 1e-3], [0, 0, 0, 0], [1, 1e-320, 0, 1e-9]]
)
def test_the_holders_allow_every_sum_that_the_server_s_own_guard_arrives_at(lengths):
    parties, updates = Parties({"clients": 4}), some_updates(4) * np.array(lengths)[:, None]
    plain = PlainCohort(parties.names, samples := [10, 20, 30, 10], updates)
    plain.min_cohort = 3
    outcome, twin = (
        aggregate_cohort(rule_named("fedavg"), each) for each in (parties.cohort(updates, samples), plain)
    )
    assert outcome.kept == twin.kept and outcome.step == pytest.approx(twin.step, abs=1e-6)


def garble(reply):
    reply.values = np.random.default_rng(0).bytes(len(reply.values))


@pytest.mark.parametrize(
    ("rule", "method", "edit"),
    [
        ("fedavg", "ShareSum", garble),
        ("fedavg", "ShareSum", lambda reply: reply.ClearField("values")),
        ("median", "ShareShuffled", garble),
        ("rfa", "SharePairs", garble),
    ],
)
def test_a_damaged_share_keeps_the_model_and_says_why(rule, method, edit):
    parties = Parties({"clients": 6, "aggregation.rule": rule, "encryption.keyholders": 2})
    parties.tamper(method, edit)
    outcome = aggregate_cohort(rule_named(rule), parties.cohort(some_updates(6)))
    assert outcome.step is None and "a key holder is faulty" in outcome.kept


def test_a_damaged_share_in_admission_admits_nobody():
    parties = Parties({"encryption.keyholders": 2})
    parties.tamper("Admit", garble)
    cohort, drops = parties.admit(parties.send(some_updates()))
    assert cohort is None and all("a holder's wrong share" in drop.reason for drop in drops.values())
