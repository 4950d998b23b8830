"""No update stands out of an opened sum, and hiding it neither halts training nor overrules distrust."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedveil
from fedveil_core.config import build_config
from fedveil_core.statistics import Statistic
from fedveil_server.aggregation import aggregate_cohort
from fedveil_server.backends.plain import PlainCohort


def opened(norms, rows=None, trust=1, min_cohort=3, by_rows=True, **decision):
    """Each update has a coordinate of its own, so the step shows each contribution."""

    class Trusting(fedveil.Rule):
        weighs_by_rows = by_rows

        def decide(self, cohort):
            return fedveil.Decision(cohort.samples**by_rows * trust, **decision)

    updates = np.diag(np.array(norms, float))
    cohort = PlainCohort([f"c{i}" for i in range(len(norms))], rows or [1] * len(norms), updates)
    cohort.min_cohort = min_cohort
    return aggregate_cohort(Trusting(build_config()), cohort)


@pytest.mark.parametrize(
    ("case", "weights"),
    [
        ({"norms": [1, 1.5, 2]}, [1, 1, 1]),
        ({"norms": [1, 1, 1, 0, 0]}, [1, 1, 1, 1, 1]),
        ({"norms": [1, 1, 100]}, [1, 1, 2 / 100]),
        # 1 + 4·(2 / cap)² = 3.
        ({"norms": [1, 1, 1, 1, 100]}, [1, 1, 1, 1, np.sqrt(8) / 100]),
        ({"norms": [1, 2, 3], "rows": [10, 12, 40]}, [10, 20 / 2, 20 / 3]),
        ({"norms": [1] * 8, "trust": [1] + [0.06] * 7}, [0.12 * np.sqrt(3.5)] + [0.06] * 7),
        ({"norms": [1] * 4, "trust": [1, 1, 0.4, 0]}, [0.8, 0.8, 0.4, 0]),
        ({"norms": [1] * 3, "scales": [1, 1, 0.25]}, [1, 1, 2]),
        ({"norms": [1] * 3, "rows": [1000, 100, 500], "trust": [1, 1, 0], "min_cohort": 2}, [2, 1, 0]),
        ({"norms": [1e3, 0, 0], "min_cohort": 1}, [1, 1, 1]),
    ],
    ids=str,
)
def test_only_an_update_that_would_stand_out_loses_weight(case, weights):
    assert opened(**case).weights == pytest.approx(np.array(weights) / sum(weights))


@pytest.mark.parametrize(
    ("case", "count", "danger"),
    [
        ({"norms": [1, 0, 0]}, 1, "the server would read that one client's update"),
        ({"norms": [1, 1, 0]}, 2, "either of the two clients could subtract its own update"),
        ({"norms": [1] * 3, "trust": [1, 1, 0]}, 2, "either of the two clients"),
        ({"norms": [1] * 3, "trust": [1, 1, 0.05]}, 2, "either of the two clients"),
        ({"norms": [1] * 4, "min_cohort": 5}, 4, "the server, with 3 of those clients, could read the last"),
    ],
    ids=str,
)
def test_a_sum_of_too_few_stays_shut_and_names_who_could_read_and_a_floor_that_opens_it(case, count, danger):
    outcome = opened(**case)
    assert outcome.step is None and danger in outcome.kept
    assert outcome.kept.endswith(f"accept that with encryption.min_cohort = {count}")
    assert opened(**case | {"min_cohort": count}).kept is None


@given(
    st.lists(st.tuples(st.floats(-5, 3), st.integers(1, 1000), st.floats(-4, 0)), min_size=4, max_size=9),
    st.sampled_from([2.5, 3, 4]),
    st.booleans(),
)
def test_whatever_is_opened_is_covered_and_lets_no_distrusted_client_back_in(clients, floor, by_rows):
    norms, rows, trust = zip(*((10**norm, rows, 10**trust) for norm, rows, trust in clients), strict=True)
    outcome = opened(norms, rows, trust, floor, by_rows)
    if outcome.step is not None:
        *rest, _, largest = np.sort(outcome.step)
        assert np.sum(np.square(rest)) >= (floor - 2) / 4 * largest**2 * (1 - 1e-8)
        given = outcome.decision.weights / outcome.decision.weights.sum()
        assert (outcome.weights <= 3 * np.maximum(given, trust / np.sum(trust)) + 1e-12).all()


@pytest.mark.parametrize("by_rows", [True, False])
@pytest.mark.parametrize("claimed", [1, 100, 10**6])
def test_no_claim_of_rows_levels_a_distrusted_client_up(claimed, by_rows):
    assert opened([1] * 3, [100, 100, claimed], [1, 1, 0.01], by_rows=by_rows).step is None


def test_the_predictor_is_opened_although_the_generator_has_too_few():
    outcome = opened([1] * 3, generator_weights=[1, 1, 0])
    assert outcome.weights == pytest.approx([1 / 3] * 3) and not outcome.generator_weights.any()
    assert outcome.decision.warnings[0].startswith("the generator was kept: ")


@pytest.mark.parametrize("statistic", [Statistic("median"), Statistic("trimmed-mean", 0)], ids=str)
def test_a_statistic_of_two_is_a_sum_and_covered_as_one(statistic):
    assert opened([1, 100], min_cohort=2, statistic=statistic).step == pytest.approx([1 / 1.02, 2 / 1.02])
    assert "count as 1 of the 2" in opened([1, 0], min_cohort=2, statistic=statistic).kept
    assert "count as 2 of the 3" in opened([1] * 3, trust=[1, 1, 0], statistic=statistic).kept


def test_a_median_of_fewer_than_the_floor_stays_shut():
    assert "count as 3 of the 4" in opened([1] * 3, min_cohort=4, statistic=Statistic("median")).kept


@pytest.mark.parametrize(
    ("settings", "floor"),
    [
        ({"clients": 3}, 3),
        ({"clients": 12}, 3),
        ({"clients": 13}, 4),
        ({"clients": 100}, 10),
        ({"clients": 100, "participation": 0.25}, 5),
        ({"clients": 100, "aggregation.rule": "bulyan-trimmed"}, 5),
        ({"clients": 100, "encryption.min_cohort": 2}, 2),
        ({"clients": 100, "encryption.scheme": "none"}, 1),
    ],
    ids=str,
)
def test_a_large_round_has_a_larger_floor(settings, floor):
    assert build_config(settings).min_cohort == floor


def test_a_large_encrypted_round_levels_long_updates_to_its_own_floor():
    # Three long updates would cover one another in a small round. Here 3 + 13·(2 / cap)² = 4.
    with pytest.warns(RuntimeWarning, match="client-0[123] was given less weight"):
        step = fedveil.aggregate(np.diag([100.0] * 3 + [1] * 13), encrypted=True)
    assert step / step[-1] == pytest.approx([np.sqrt(52)] * 3 + [1] * 13, abs=1e-4)


@pytest.mark.parametrize(("rule", "tolerate", "clients"), [("fedavg", 1, 4), ("trimmed-mean", 0, 3)])
def test_one_real_update_does_not_stand_out_of_near_zero_ones_under_encryption(rule, tolerate, clients):
    updates = np.random.default_rng(0).normal(size=(clients, 1000)) * 1e-6
    updates[0] *= 1e6
    with pytest.warns(RuntimeWarning, match="client-1 was given less weight"):
        step = fedveil.aggregate(updates, rule, tolerate=tolerate, encrypted=True)
    assert abs(np.corrcoef(step, updates[0])[0, 1]) < 0.83


def test_the_median_of_a_real_update_and_a_zero_one_is_not_opened():
    with pytest.raises(fedveil.InputError, match="the server would read that one client's update"):
        fedveil.aggregate([[1, 2], [0, 0]], "median", encrypted=True, min_cohort=2)


def test_a_statistic_of_nobody_keeps_the_model_whatever_the_generator_weights():
    outcome = opened([1, 1, 1], trust=0, statistic=Statistic("median"), generator_weights=np.ones(3))
    assert outcome.step is None and outcome.kept == "the rule gave no client any weight"
