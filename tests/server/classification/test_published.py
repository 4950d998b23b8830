import numpy as np
import pytest

from fedveil_core.config import build_config
from fedveil_core.planes.readouts import Behaviour
from fedveil_server.backends.plain import PlainCohort
from fedveil_server.rules import make_rule

DISTANCES = np.array([[0, 1, 3], [1, 0, 7], [3, 7, 0]], dtype=float)


def cohort(errors, samples=(1, 1, 1)):
    found = PlainCohort(["a", "b", "c"], samples, np.zeros((3, 1)))
    found.behaviour = lambda: Behaviour(np.column_stack([errors, errors]), None, DISTANCES, None, None)
    return found


def weights(rule, *arguments):
    decided = rule.decide(cohort(*arguments)).weights
    return decided / decided.sum()


def shields(planes):
    return make_rule(build_config({"aggregation": {"rule": "fbs-paper", "planes": planes}}))


@pytest.mark.parametrize(
    ("planes", "expected"),
    [("error", [0.8, 1.0, 0]), ("counterfactual", [1 / 2, 2 / 4, 1 / 5]), ("both", [0.8 / 2, 1.0 / 4, 0])],
)
def test_weights_worked_by_hand(planes, expected):
    assert weights(shields(planes), [0.2, 0.5, 1], [1, 2, 1]) == pytest.approx(
        np.array(expected) / sum(expected)
    )


def test_scores_are_averaged_over_the_last_thirty_rounds():
    rule = shields("error")
    weights(rule, [1, 1, 0])
    for _ in range(29):
        last = weights(rule, [0, 0, 1])
    assert last[2] == pytest.approx(1 / 30)
    assert weights(rule, [0, 0, 1])[2] == pytest.approx(0)


def test_a_claimed_count_is_capped_at_four_medians():
    assert cohort([0, 0, 0], [10, 20, 10**6]).samples.tolist() == [10, 20, 80]
