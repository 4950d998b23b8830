"""Calibration, validation and warnings."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedveil_core.config import build_config
from fedveil_core.errors import InputError
from fedveil_core.privacy import plan_privacy
from fedveil_core.privacy.calibration import calibrate


def planned(rounds=10, **dp):
    return plan_privacy(build_config({"rounds": rounds, "dp": {"mechanism": "dp-sgd", **dp}}))


def powers_of_ten(low, high):
    return st.floats(low, high).map(lambda exponent: 10.0**exponent)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    mechanism=st.sampled_from(["dp-sgd", "update"]),
    target=powers_of_ten(-2, 3),
    delta=powers_of_ten(-9, -4),
    decay=st.sampled_from([0.0, 0.01, 0.1]),
    rate=powers_of_ten(-2, 0),
    rounds=st.integers(1, 30),
    steps=st.integers(1, 50),
    participation=st.floats(0.1, 1),
)
def test_calibration_never_overshoots_and_wastes_little(
    mechanism, target, delta, decay, rate, rounds, steps, participation
):
    run = {"rounds": rounds, "participation": participation, "training.steps": steps}
    run["dp"] = {"mechanism": mechanism, "delta": delta, "decay": decay, "sample_rate": rate}
    plan = plan_privacy(build_config(run, {"dp.epsilon": target}))
    assert 0.98 * target <= plan.epsilon <= target
    assert plan_privacy(build_config(run, {"dp.sigma": plan.sigma})).epsilon == plan.epsilon


def test_calibration_does_not_overshoot_where_epsilon_jumps():
    def jumpy(sigma):
        return 0.0 if sigma >= 7 else 50 + math.sin(100 * sigma)

    sigma = calibrate(jumpy, target=1.0, guess=1.0, least=1e-6, most=1e12)
    assert 7 <= sigma < 7.01


def test_the_schedule_starts_at_sigma_and_stays_at_its_ends_outside_the_run():
    plan = planned(sigma=2.0, decay=math.log(2), rounds=3)
    assert [plan.sigma_in(number) for number in (-5, 1, 2, 3, 10**400)] == pytest.approx([2, 2, 1, 0.5, 0.5])


@pytest.mark.parametrize(
    ("dp", "message"),
    [
        ({"mechanism": "none", "epsilon": 1.0}, "dp.epsilon is set, but"),
        ({"mechanism": "none", "sigma": 1.0}, "dp.sigma is set, but"),
        ({}, "takes one of dp.epsilon and dp.sigma"),
        ({"epsilon": 1.0, "sigma": 1.0}, "takes only one of"),
        *[({"epsilon": value}, "dp.epsilon") for value in (0, -1, 1e-300, 1e300, math.inf, math.nan, True)],
        *[({"sigma": value}, "dp.sigma") for value in (0, -1, 1e-300, 1e300, math.nan, "1")],
        *[({"sigma": 1.0, "delta": value}, "dp.delta") for value in (0, 1, 1e-300)],
        *[({"sigma": 1.0, "clip": value}, "dp.clip") for value in (0, 1e-300, 1e300)],
        *[({"sigma": 1.0, "sample_rate": value}, "dp.sample_rate") for value in (0, 1.1, 1e-300)],
        ({"sigma": 1.0, "decay": -0.1}, "dp.decay"),
        ({"sigma": 1.0, "decay": 2.0}, "leaves no noise"),
        ({"epsilon": 1.0, "decay": 100.0}, "leaves no noise"),
        ({"epsilon": 1e-3, "decay": 3.0}, "would take a σ above"),
        ({"epsilon": 1.0, "sample_rate": 1e-9}, "met without any noise"),
    ],
)
def test_a_setting_that_makes_no_sense_is_refused(dp, message):
    with pytest.raises(InputError, match=message):
        planned(**dp)


def test_a_sound_plan_has_no_warning():
    assert planned(epsilon=1.5).warnings == []


@pytest.mark.parametrize(
    ("dp", "warning"),
    [
        ({"sigma": 0.3, "decay": 0.01}, "no meaningful guarantee"),
        ({"epsilon": 1.0, "reproducible": True}, "NOT PRIVATE"),
        ({"epsilon": 1.0, "delta": 0.1}, "fail outright"),
    ],
)
def test_a_hollow_guarantee_comes_with_a_warning(dp, warning):
    (only,) = planned(**dp).warnings
    assert warning in only
