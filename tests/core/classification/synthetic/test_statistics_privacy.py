"""The class statistics count in ε, and are released once."""

import json

import numpy as np
import pytest
from dp_accounting import dp_event
from dp_accounting.pld import PLDAccountant

from fedveil_client.classification.class_statistics import private_statistics
from fedveil_client.dp.ledger import BudgetExhausted, Ledger
from fedveil_core.classification.synthetic.moments import Space
from fedveil_core.config import build_config
from fedveil_core.data.rows import Rows
from fedveil_core.errors import InputError
from fedveil_core.privacy import plan_privacy
from fedveil_crypto.randomness import SecureRandom


def planned(validation="synthetic", **dp):
    return plan_privacy(
        build_config({"rounds": 3, "data.validation": validation, "dp": {"mechanism": "dp-sgd", **dp}})
    )


def peers_epsilon(plan, rounds):
    accountant = PLDAccountant(value_discretization_interval=1e-3)
    accountant.compose(dp_event.GaussianDpEvent(plan.statistics_sigma))
    for number in range(1, rounds + 1):
        step = dp_event.GaussianDpEvent(plan.sigma_in(number))
        accountant.compose(dp_event.PoissonSampledDpEvent(plan.sample_rate, step), plan.steps)
    return accountant.get_epsilon(plan.delta)


@pytest.mark.parametrize("dp", [{"epsilon": 3}, {"sigma": 3, "decay": 0.2}, {"sigma": 9, "sample_rate": 1}])
def test_the_stated_epsilon_is_that_of_dp_accounting_with_the_statistics(dp):
    plan = planned(**dp)
    assert (true := peers_epsilon(plan, 3)) <= plan.epsilon <= 1.03 * true
    assert plan.epsilon <= dp.get("epsilon", np.inf)
    assert (
        planned("rows", sigma=plan.sigma, **{k: dp[k] for k in dp.keys() - {"epsilon", "sigma"}}).epsilon
        < true
    )


def test_the_ledger_counts_noisy_statistics_once_and_gives_the_same_again(tmp_path):
    plan, path, space = planned(sigma=3), tmp_path / "privacy.json", Space((40,), 2)
    rows = Rows(np.full((3000, 40), 1e6), np.zeros(3000, int))
    first, again = (
        private_statistics(space, rows, Ledger(path, plan, name="a"), SecureRandom(key))
        for key in (b"1", b"2")
    )
    np.testing.assert_array_equal(first.means, again.means)
    assert first.held.tolist() == [True, False]
    stored = json.loads(path.read_text())
    noise = stored["statistics"]["sums"] - space.sums(rows, clipped=True)
    assert stored["format"] == 2 and noise.std() == pytest.approx(plan.statistics_sigma, rel=0.1)

    ledger = Ledger(path, plan, name="a")
    assert ledger.epsilon == pytest.approx(peers_epsilon(plan, 0), rel=0.03)
    for number in (1, 2, 3):
        ledger.charge(number)
    assert Ledger(path, plan, name="a").epsilon == plan.epsilon
    with pytest.raises(InputError, match="holds class statistics"):
        Ledger(path, planned("rows", sigma=3), name="a")


def test_a_budget_that_updates_have_spent_leaves_nothing_for_statistics(tmp_path):
    path = tmp_path / "privacy.json"
    for number in (1, 2, 3):
        Ledger(path, planned("rows", epsilon=3), name="a").charge(number)
    before = path.read_bytes()
    with pytest.raises(BudgetExhausted, match="no budget for class statistics"):
        Ledger(path, planned(epsilon=3), name="a").statistics(lambda sigma: np.zeros(1))
    assert path.read_bytes() == before


def test_a_ledger_without_statistics_keeps_its_format(tmp_path):
    Ledger(tmp_path / "privacy.json", planned("rows", sigma=3), name="a").charge(1)
    assert json.loads((tmp_path / "privacy.json").read_text())["format"] == 1
