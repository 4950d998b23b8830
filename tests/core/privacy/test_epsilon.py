"""The reported ε against closed forms, Opacus's accountants and the first release."""

import json
import math
import subprocess
import sys

import mpmath
import numpy as np
import pytest
from opacus.accountants import PRVAccountant, RDPAccountant

from fedveil_core.config import build_config
from fedveil_core.privacy import plan_privacy


def planned(mechanism, sigma, *, rounds, decay=0.0, steps=1, rate=0.1, delta=1e-5, participation=1.0):
    dp = {"mechanism": mechanism, "sigma": sigma, "decay": decay, "sample_rate": rate, "delta": delta}
    settings = {"rounds": rounds, "clients": 10, "participation": participation, "training.steps": steps}
    return plan_privacy(build_config(settings, {"dp": dp}))


def gaussian_delta(mu, epsilon):
    return mpmath.ncdf(mu / 2 - epsilon / mu) - mpmath.exp(epsilon) * mpmath.ncdf(-mu / 2 - epsilon / mu)


# Each row ends with the rounds that a client is asked for, and the ε that fedveil 0.1.0 stated. That version
# composed by its own FFT, so it is independent of dp-accounting.
SAMPLED = [
    (1.1, 10, 0.0, 8, 0.1, 1e-05, 1.0, 10, 5.3729),
    (4.4, 40, 0.01, 1, 0.2, 1e-05, 1.0, 40, 1.5074),
    (3.0, 30, 0.03, 4, 0.05, 1e-06, 0.3, 9, 1.483),
    (2.0, 7, 0.1, 10, 0.02, 1e-05, 0.25, 3, 0.64909),
    (30.0, 150, 0.01, 2, 0.5, 1e-05, 1.0, 150, 3.1026),
    (200.0, 10, 0.0, 8, 0.1, 1e-05, 1.0, 10, 0.011152),
    (1.0, 1, 0.0, 1, 0.001, 1e-05, 1.0, 1, 0.0092059),
    (0.8, 100, 0.0, 1000, 0.001, 1e-07, 1.0, 100, 3.2662),
    (2.0, 50, 0.0, 200, 0.01, 1e-11, 1.0, 50, 3.6152),
    (0.3, 8, 0.01, 78, 0.0128, 1e-05, 1.0, 8, 74.299),
    (0.1, 10, 0.0, 8, 0.1, 1e-05, 1.0, 10, 1051.7),
    (5.0, 10, 0.05, 3, 1.0, 1e-05, 0.5, 5, 4.9632),
    (5.0, 10, 0.0, 3, 0.999, 0.01, 1.0, 10, 2.6437),
    (2.0, 50, 0.0, 200, 0.01, 1e-13, 1.0, 50, 3.9969),
    (3000.0, 50, 0.0, 100, 0.01, 1e-20, 1.0, 50, 0.0019817),
    (0.001, 10, 0.0, 8, 0.1, 1e-05, 1.0, 10, 10725000.0),
    (1000000.0, 10, 0.0, 8, 0.01, 1e-09, 1.0, 10, 1.7134e-07),
]


@pytest.mark.parametrize(
    ("sigma", "rounds", "decay", "steps", "rate", "delta", "participation", "asked", "released"), SAMPLED
)
def test_dp_sgd_states_the_epsilon_that_the_first_release_did(
    sigma, rounds, decay, steps, rate, delta, participation, asked, released
):
    terms = {"steps": steps, "rate": rate, "delta": delta}
    plan = planned("dp-sgd", sigma, rounds=rounds, decay=decay, participation=participation, **terms)
    assert plan.releases == asked
    assert plan.epsilon == pytest.approx(released, rel=1e-3)


@pytest.mark.parametrize(
    ("sigma", "rounds", "decay", "steps", "rate"),
    [(1.1, 2, 0.0, 8, 0.1), (1.5, 2, 0.3, 3, 0.3), (1.0, 2, 0.0, 50, 0.03)],
)
def test_dp_sgd_is_never_below_opacus_and_at_most_three_percent_above(sigma, rounds, decay, steps, rate):
    plan = planned("dp-sgd", sigma, rounds=rounds, decay=decay, steps=steps, rate=rate)
    sigmas, repeats = np.unique(sigma * np.exp(-decay * np.arange(rounds)), return_counts=True)
    opacus = PRVAccountant()
    opacus.history = [(noise, rate, steps * int(n)) for noise, n in zip(sigmas, repeats, strict=True)]
    at_most = opacus.get_epsilon(1e-5, eps_error=0.01)
    assert at_most <= plan.epsilon <= 1.03 * (at_most - 0.02)


@pytest.mark.parametrize(
    ("sigma", "rate", "delta"), [(1.0, 0.001, 1e-5), (0.3, 0.1, 1e-14), (1e-3, 0.1, 1e-5), (1e4, 0.01, 1e-12)]
)
def test_one_sampled_step_follows_its_closed_form(sigma, rate, delta):
    def delta_at(epsilon):
        with mpmath.workdps(50):
            return rate * gaussian_delta(1 / mpmath.mpf(sigma), mpmath.log1p(mpmath.expm1(epsilon) / rate))

    plan = planned("dp-sgd", sigma, rounds=1, rate=rate, delta=delta)
    assert delta_at(plan.epsilon / 1.0099) <= delta < delta_at(plan.epsilon / 1.02)


@pytest.mark.parametrize(
    ("sigma", "rounds", "decay", "delta", "participation", "asked"),
    [
        (47.6, 50, 0.01, 1e-5, 1.0, 50),
        (0.3, 100, 0.01, 1e-5, 1.0, 100),
        (10.0, 20, 0.1, 1e-9, 0.2, 4),
        (5000.0, 1, 0.0, 1e-5, 1.0, 1),
        (1e-4, 3, 0.0, 1e-60, 1.0, 3),
        (1e-6, 100_000, 0.0, 1e-100, 0.1, 10_000),
        (1e9, 1, 0.0, 1e-100, 1.0, 1),
    ],
)
def test_update_follows_the_gaussian_closed_form_at_twice_the_clip_norm(
    sigma, rounds, decay, delta, participation, asked
):
    plan = planned("update", sigma, rounds=rounds, decay=decay, delta=delta, participation=participation)
    mu = mpmath.norm([2 / (sigma * math.exp(-decay * r)) for r in range(rounds - asked, rounds)])

    with mpmath.workdps(50):
        assert gaussian_delta(mu, plan.epsilon / 1.0099) <= delta < gaussian_delta(mu, plan.epsilon / 1.0101)


def test_a_delta_too_small_for_the_grid_still_gets_about_the_renyi_bound():
    opacus = RDPAccountant()
    opacus.history = [(3.0, 0.01, 5000)]
    renyi = opacus.get_epsilon(1e-40, alphas=range(2, 100))
    assert (
        renyi <= planned("dp-sgd", 3.0, rounds=50, steps=100, rate=0.01, delta=1e-40).epsilon <= 1.03 * renyi
    )


def test_ten_billion_steps_agree_with_the_central_limit():
    plan = planned("dp-sgd", 20.0, rounds=100_000, steps=100_000, rate=1e-4)
    mu = 1e-4 * math.sqrt(1e10 * math.expm1(1 / 20.0**2))
    assert gaussian_delta(mu, plan.epsilon) <= 1e-5 <= gaussian_delta(mu, plan.epsilon / 1.12)


EXTREMES = """
import json, sys
from resource import RLIMIT_AS, setrlimit
from psutil import Process
from fedveil_core.config import build_config
from fedveil_core.privacy import plan_privacy

def epsilon(*values):
    dp = dict(zip(("sigma", "decay", "sample_rate", "delta"), values), mechanism="dp-sgd")
    return plan_privacy(build_config({"rounds": 100_000, "training.steps": 100_000, "dp": dp})).epsilon

plan_privacy(build_config({}))
without_dp = list(sys.modules)
epsilons = [epsilon(1e-6, 0.0, 1e-9, 1e-100)]
setrlimit(RLIMIT_AS, (Process().memory_info().vms + 300 * 10**6, -1))
epsilons += [
    epsilon(1e-6, 0.0, 0.999999, 0.999),
    epsilon(1e12, 4e-4, 0.5, 1e-5),
    epsilon(1e12, 0.0, 1e-9, 1e-100),
    epsilon(0.5, 1e-5, 1e-7, 1e-9),
]
print(json.dumps(dict(epsilons=epsilons, without_dp=without_dp, with_dp=list(sys.modules))))
"""


@pytest.fixture(scope="module")
def fresh_process():
    return json.loads(
        subprocess.check_output([sys.executable, "-W", "error::RuntimeWarning", "-c", EXTREMES])
    )


def test_the_most_extreme_settings_get_a_finite_answer_within_300_megabytes(fresh_process):
    assert all(0 < epsilon < math.inf for epsilon in fresh_process["epsilons"])


def test_only_a_run_with_dp_imports_the_accountant_and_that_needs_no_torch(fresh_process):
    assert "dp_accounting" not in fresh_process["without_dp"]
    assert "dp_accounting" in fresh_process["with_dp"] and "torch" not in fresh_process["with_dp"]
