from types import SimpleNamespace

import numpy as np
import pytest

import fedveil
from fedveil_core.config import build_config
from fedveil_server.aggregation import aggregate_cohort
from fedveil_server.backends.plain import PlainCohort
from fedveil_server.round_context import RoundContext
from fedveil_server.rules import make_rule

CENTRE = np.array([1.0, 1.0])
OFFSETS = np.array([[1.0, 0.0], [0.0, -2.0], [60.0, 80.0]])


@pytest.mark.parametrize(
    ("settings", "last_step", "clipped"),
    [
        ({"aggregation.radius": 5.0}, CENTRE, [[1, 0], [0, -2], [3, 4]]),
        ({}, CENTRE, [[1, 0], [0, -2], [1.2, 1.6]]),
        (
            {"aggregation.radius": 1.0, "training.server_momentum": 0.5},
            2 * CENTRE,
            [[1, 0], [0, -1], [0.6, 0.8]],
        ),
    ],
    ids=["a given radius", "the median distance", "server momentum"],
)
def test_the_step_is_the_centre_plus_the_mean_of_the_clipped_offsets(settings, last_step, clipped):
    config = build_config({"aggregation.rule": "centred-clipping", "encryption.scheme": "none"}, settings)
    context = RoundContext(np.zeros(2), SimpleNamespace(predictor_size=2), velocity=last_step)
    outcome = aggregate_cohort(make_rule(config), PlainCohort("abc", [1, 2, 3], CENTRE + OFFSETS, context))
    assert outcome.decision.scores["distance"] == pytest.approx([1, 2, 100])
    assert outcome.step == pytest.approx(CENTRE + np.mean(clipped, axis=0))


def test_bare_updates_are_clipped_around_zero():
    assert fedveil.aggregate(OFFSETS, "centred-clipping") == pytest.approx([2.2 / 3, -0.4 / 3])
