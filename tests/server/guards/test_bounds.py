"""A result that the admitted norms do not allow never reaches the model, and a true one always does."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import fedveil
from fedveil_core.config import build_config
from fedveil_core.statistics import Statistic
from fedveil_server.aggregation import aggregate_cohort
from fedveil_server.backends.ckks.keyholder_client import KeyHolderClient
from fedveil_server.backends.plain import PlainCohort
from fedveil_server.guards.bounds import statistic_bound
from fedveil_server.rules import make_rule
from support.harness import Trial

pytestmark = pytest.mark.usefixtures("shared_keys")

SHAPES = st.tuples(st.integers(1, 9), st.integers(1, 6))


@given(arrays(float, SHAPES, elements=st.sampled_from([0, 1, -1, 0.4, -3, 50])))
def test_no_statistic_of_true_updates_exceeds_its_bound(updates):
    norms = np.linalg.norm(updates, axis=1)
    for kind in ("median", "trimmed-mean", "around-median"):
        for statistic in (Statistic(kind, count) for count in range(10)):
            if statistic.fits(len(updates)):
                assert np.linalg.norm(statistic(updates)) <= statistic_bound(statistic, norms)


def test_a_median_longer_than_every_update_is_applied():
    # Each update has a norm of √2, and their median one of √3.
    assert fedveil.aggregate(1 - np.eye(3), "median", encrypted=True) == pytest.approx([1, 1, 1], abs=1e-4)


@pytest.mark.parametrize("norm", [1e-3, 9999])
def test_noise_raises_no_alarm_at_the_very_bound(norm):
    # Equal updates meet the bound of a sum, and have distances of zero; an opposite one has the largest.
    updates = np.outer([1, 1, 1, 1, -1], np.full(4096, norm / 64))
    assert fedveil.aggregate(updates, "multi-krum", encrypted=True) == pytest.approx(updates[0], abs=1e-4)


def outcome_with(rule, method, result):
    """Six updates of norm 1 and an attacker's of norm 9,000, of which `method` gives a false `result`."""
    cohort = PlainCohort("abcdefg", [1] * 7, np.diag([1.0] * 6 + [9000]))
    setattr(cohort, method, lambda *_: result)
    return aggregate_cohort(make_rule(build_config({"aggregation.rule": rule})), cohort)


@pytest.mark.parametrize(
    ("value", "why"), [(10, "a norm of 26.46"), (1e200, "a norm of"), (np.nan, "NaN"), (np.inf, "infinite")]
)
@pytest.mark.parametrize("rule", ["median", "trimmed-mean", "bulyan", "bulyan-trimmed", "krum", "multi-krum"])
def test_an_attackers_long_update_makes_no_room_for_a_false_aggregate(rule, value, why):
    outcome = outcome_with(rule, "open_sum" if "krum" in rule else "open_statistic", np.full(7, value))
    assert outcome.step is None
    assert why in outcome.kept


@pytest.mark.parametrize("value", [-0.01, 4.01, np.nan])
def test_an_impossible_distance_is_a_failure_and_never_a_zero(value):
    distances = 2 - 2 * np.eye(7)
    distances[1, 2] = distances[2, 1] = value
    outcome = outcome_with("krum", "_squared_distances", distances)
    assert outcome.step is None
    assert f"between b and c came out as {value}, and their norms allow 0 to 4" in outcome.kept


@pytest.mark.parametrize(
    ("rule", "method", "why"),
    [
        ("median", "OpenStatistic", "the admitted norms allow"),
        ("rfa", "ReadDistances", "between client-1 and client-2"),
    ],
)
def test_a_false_decryption_keeps_the_model_and_the_round_says_why(tmp_path, monkeypatch, rule, method, why):
    numbers = KeyHolderClient.numbers
    monkeypatch.setattr(
        KeyHolderClient,
        "numbers",
        lambda self, name, *rest: numbers(self, name, *rest) - 1e3 * (name == method),
    )
    trial = Trial(tmp_path, {"aggregation.rule": rule}).run()
    assert why in trial.records[0]["kept"]
    assert (trial.model == trial.parties.server.initial_model).all()
