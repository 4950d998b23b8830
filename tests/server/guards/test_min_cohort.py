"""No update stands out of an opened sum, and hiding it does not halt training."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedveil
from fedveil_core.config import build_config
from fedveil_server.aggregation import aggregate_cohort
from fedveil_server.backends.plain import PlainCohort
from fedveil_server.rules import make_rule

pytestmark = pytest.mark.usefixtures("shared_keys")


def opened(norms, rows=None, min_cohort=2):
    """Each update has a coordinate of its own, so the step shows each contribution."""
    cohort = PlainCohort([f"c{i}" for i in range(len(norms))], rows or [1] * len(norms), np.diag(norms))
    cohort.require_cohort(min_cohort)
    return aggregate_cohort(make_rule(build_config({"aggregation.rule": "fedavg"})), cohort)


@pytest.mark.parametrize(
    ("norms", "rows", "weights"),
    [
        ([1, 3.9], None, [1, 1]),
        ([1, 2, 3], [10, 12, 40], [10, 12, 40]),
        ([1e-3, 0, 1e-2], None, [1, 1, 1]),
        ([1, 1, 0, 0], None, [1, 1, 1, 1]),
        ([1, 100], None, [1, 4 / 100]),
        # (x + 4)² = 2(x² + 4) gives x = 4 + √24.
        ([1, 1, 1, 1, 100], None, [1, 1, 1, 1, (4 + np.sqrt(24)) / 100]),
        ([1, 1e-6, 0], [10, 11, 12], [0, 1, 1]),
    ],
)
def test_only_a_dominant_update_loses_weight(norms, rows, weights):
    assert opened(np.array(norms, float), rows).weights == pytest.approx(np.array(weights) / sum(weights))


def test_one_of_two_updates_is_not_opened_when_the_other_is_zero():
    assert "long enough to hide one another" in opened(np.array([1.0, 0])).kept


def test_a_min_cohort_of_one_shrinks_nothing():
    assert opened(np.array([1e3, 0, 0]), min_cohort=1).weights == pytest.approx([1 / 3] * 3)


@given(
    st.lists(st.tuples(st.floats(-5, 3), st.integers(1, 1000)), min_size=4, max_size=9),
    st.sampled_from([1.5, 2, 3]),
)
def test_the_others_contribute_the_documented_share_of_any_update(clients, min_cohort):
    norms, rows = 10 ** np.array([size for size, _ in clients]), [rows for _, rows in clients]
    outcome = opened(norms, rows, min_cohort)
    if outcome.step is None:
        assert np.sum(norms > 0.005) < min_cohort > np.sum(norms <= 0.02)
        return
    others = outcome.step.sum() - outcome.step
    assert (others >= (np.sqrt(min_cohort) - 1) / 4 * outcome.step * (1 - 1e-6))[norms > 0.02].all()


@pytest.mark.parametrize(("rule", "tolerate", "clients"), [("fedavg", 1, 4), ("trimmed-mean", 0, 3)])
def test_one_real_update_among_near_zero_ones_stays_shut_under_encryption(rule, tolerate, clients):
    updates = np.random.default_rng(0).normal(size=(clients, 1000)) * 1e-6
    updates[0] *= 1e6
    with pytest.warns(RuntimeWarning, match="client-1 was left out"):
        step = fedveil.aggregate(updates, rule, tolerate=tolerate, encrypted=True)
    assert abs(np.corrcoef(step, updates[0])[0, 1]) < 0.2


def test_the_median_of_a_real_update_and_a_zero_one_is_not_opened():
    with pytest.raises(fedveil.InputError, match="long enough to hide"):
        fedveil.aggregate([[1, 2], [0, 0]], "median", encrypted=True)


def test_a_long_update_is_shrunk_under_encryption_as_in_the_twin():
    norms = np.array([1.0, 1, 1, 1, 100])
    with pytest.warns(RuntimeWarning, match="client-5 was given less weight"):
        assert fedveil.aggregate(np.diag(norms), encrypted=True) == pytest.approx(
            opened(norms).step, abs=1e-4
        )
