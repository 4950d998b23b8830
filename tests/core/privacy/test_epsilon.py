"""The reported ε against Google's accountant and the Gaussian closed form."""

import math
import subprocess
import sys
import tracemalloc

import mpmath
import numpy as np
import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant
from dp_accounting.rdp import RdpAccountant

from fedveil_core.config import build_config
from fedveil_core.privacy import plan_privacy
from fedveil_core.privacy.accounting import compose_epsilon


def planned(mechanism, sigma, *, rounds, decay=0.0, steps=1, rate=0.1, delta=1e-5, participation=1.0):
    dp = {"mechanism": mechanism, "sigma": sigma, "decay": decay, "sample_rate": rate, "delta": delta}
    settings = {"rounds": rounds, "clients": 10, "participation": participation, "training.steps": steps}
    return plan_privacy(build_config(settings, {"dp": dp}))


def googles_epsilon(accountant, sigmas, *, steps, rate, delta):
    for sigma, rounds in zip(*np.unique(sigmas, return_counts=True), strict=True):
        accountant.compose(PoissonSampledDpEvent(rate, GaussianDpEvent(sigma)), int(rounds) * steps)
    return accountant.get_epsilon(delta)


@pytest.mark.parametrize(
    ("sigma", "rounds", "decay", "steps", "rate", "delta", "participation", "asked", "grid"),
    [
        (1.1, 10, 0.0, 8, 0.1, 1e-5, 1.0, 10, 1e-3),
        (4.4, 40, 0.01, 1, 0.2, 1e-5, 1.0, 40, 1e-3),
        (3.0, 30, 0.03, 4, 0.05, 1e-6, 0.3, 9, 1e-3),
        (2.0, 7, 0.1, 10, 0.02, 1e-5, 0.25, 3, 1e-3),
        (30.0, 150, 0.01, 2, 0.5, 1e-5, 1.0, 150, 2e-3),
        (200.0, 10, 0.0, 8, 0.1, 1e-5, 1.0, 10, 1e-5),
        (1.0, 1, 0.0, 1, 0.001, 1e-5, 1.0, 1, 1e-4),
        (0.8, 100, 0.0, 1000, 0.001, 1e-7, 1.0, 100, 1e-4),
        (2.0, 50, 0.0, 200, 0.01, 1e-11, 1.0, 50, 1e-3),
        (0.3, 8, 0.01, 78, 0.0128, 1e-5, 1.0, 8, 2e-2),
        (0.1, 10, 0.0, 8, 0.1, 1e-5, 1.0, 10, 2e-2),
        (5.0, 10, 0.05, 3, 1.0, 1e-5, 0.5, 5, 1e-3),
        (5.0, 10, 0.0, 3, 0.999, 0.01, 1.0, 10, 1e-3),
    ],
)
def test_dp_sgd_is_never_below_googles_accountant_and_at_most_four_percent_above(
    sigma, rounds, decay, steps, rate, delta, participation, asked, grid
):
    terms = {"steps": steps, "rate": rate, "delta": delta}
    plan = planned("dp-sgd", sigma, rounds=rounds, decay=decay, participation=participation, **terms)
    last_rounds = sigma * np.exp(-decay * np.arange(rounds - asked, rounds))
    expected = googles_epsilon(PLDAccountant(value_discretization_interval=grid), last_rounds, **terms)
    assert plan.releases == asked
    assert expected <= plan.epsilon <= 1.04 * expected


@pytest.mark.parametrize(
    ("sigma", "rounds", "decay", "delta", "participation", "asked"),
    [
        (47.6, 50, 0.01, 1e-5, 1.0, 50),
        (0.3, 100, 0.01, 1e-5, 1.0, 100),
        (10.0, 20, 0.1, 1e-9, 0.2, 4),
        (5000.0, 1, 0.0, 1e-5, 1.0, 1),
        (1e-4, 3, 0.0, 1e-60, 1.0, 3),
    ],
)
def test_update_follows_the_gaussian_closed_form_at_twice_the_clip_norm(
    sigma, rounds, decay, delta, participation, asked
):
    plan = planned("update", sigma, rounds=rounds, decay=decay, delta=delta, participation=participation)
    mu = mpmath.norm([2 / (sigma * math.exp(-decay * r)) for r in range(rounds - asked, rounds)])

    def delta_at(epsilon):
        return mpmath.ncdf(mu / 2 - epsilon / mu) - mpmath.exp(epsilon) * mpmath.ncdf(-mu / 2 - epsilon / mu)

    assert delta_at(plan.epsilon) <= delta < delta_at(plan.epsilon / 1.02)


def test_a_delta_too_small_for_the_grid_still_gets_about_the_renyi_bound():
    terms = {"steps": 100, "rate": 0.01, "delta": 1e-40}
    renyi = googles_epsilon(RdpAccountant(list(range(2, 200))), [3.0] * 50, **terms)
    assert planned("dp-sgd", 3.0, rounds=50, **terms).epsilon == pytest.approx(renyi, rel=0.03)


def test_ten_billion_steps_agree_with_the_central_limit():
    plan = planned("dp-sgd", 20.0, rounds=100_000, steps=100_000, rate=1e-4)
    mu = 1e-4 * math.sqrt(1e10 * math.expm1(1 / 20.0**2))
    limit = PLDAccountant().compose(GaussianDpEvent(1 / mu)).get_epsilon(1e-5)
    assert limit <= plan.epsilon <= 1.12 * limit


@pytest.mark.parametrize(
    ("sigma", "decay", "rate", "delta"),
    [
        (1e-6, 0.0, 1e-9, 1e-100),
        (1e-6, 0.0, 0.999999, 0.999),
        (1e12, 4e-4, 0.5, 1e-5),
        (1e12, 0.0, 1e-9, 1e-100),
        (0.5, 1e-5, 1e-7, 1e-9),
    ],
)
def test_the_most_extreme_settings_get_a_finite_answer_in_little_memory(sigma, decay, rate, delta):
    tracemalloc.start()
    try:
        plan = planned("dp-sgd", sigma, rounds=100_000, steps=100_000, decay=decay, rate=rate, delta=delta)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0 < plan.epsilon < math.inf
    assert peak < 300e6


def test_no_release_costs_nothing():
    assert compose_epsilon(sigmas=np.array([]), steps=8, sample_rate=0.1, delta=1e-5) == 0


def test_accounting_needs_no_torch():
    check = "import sys, fedveil_core.privacy, fedveil_core.data.pretrained; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
