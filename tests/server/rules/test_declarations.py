"""What a rule gets, by what its class declares."""

import numpy as np
import pytest

import fedveil
from fedveil_core.config import build_config
from fedveil_core.config.schema import RULES
from fedveil_server.backends.plain import PlainCohort
from fedveil_server.rules import needs_of
from support.harness import Recorder, Trial


@pytest.mark.parametrize("scheme", ["ckks", "none"])
@pytest.mark.parametrize(
    ("rule", "planes", "expected"),
    [
        ("fbs", {}, "first-order"),
        ("fbs", {"disclosure": "sums"}, "first-order"),
        ("fbs", {"disclosure": "rows"}, "rows"),
        ("fbs", {"evaluation": "exact"}, "sums"),
        ("fbs-paper", {}, "rows"),
        ("fedavg", {"record": True}, "first-order"),
        ("fedavg", {"record": True, "evaluation": "exact"}, "rows"),
        ("support.rules:MyShields", {}, "first-order"),
        ("support.rules:WithReadouts", {}, "first-order"),
        ("support.rules:ShieldsByRows", {}, "rows"),
        ("support.rules:ShieldsByRows", {"evaluation": "first-order"}, "first-order"),
    ],
    ids=str,
)
def test_planes_are_first_order_unless_the_config_or_the_rule_asks_for_more(scheme, rule, planes, expected):
    needs = needs_of(build_config({"aggregation.rule": rule, "planes": planes, "encryption.scheme": scheme}))
    assert ("first-order" if needs.first_order else needs.disclosure) == expected


def test_shields_that_ask_for_rows_still_compare_the_clients(tmp_path):
    settings = {"aggregation.rule": "support.rules:ShieldsByRows", "encryption.scheme": "none", "clients": 6}
    (record,) = Trial(tmp_path, settings).run().records
    assert record["kept"] is None and "agreement" in record["clients"]["client-1"]["scores"]


@pytest.mark.parametrize(
    ("rule", "settings"),
    [
        ("WithMedian", {}),
        ("WithMedian", {"encryption.keyholders": 2}),
        ("ForgotMedian", {"encryption.scheme": "none"}),
    ],
    ids=str,
)
def test_a_users_rule_gets_a_statistic_that_it_declares_and_any_in_the_clear(tmp_path, rule, settings):
    trial = Trial(tmp_path, {"aggregation.rule": f"support.rules:{rule}"} | settings, recorder := Recorder())
    step = trial.run().model - trial.parties.server.initial_model
    assert step == pytest.approx(np.median(list(recorder.updates.values()), axis=0), abs=1e-4)


@pytest.mark.parametrize("holders", [1, 2])
def test_under_encryption_it_gets_none_that_it_does_not_declare(tmp_path, holders):
    settings = {"aggregation.rule": "support.rules:ForgotMedian", "encryption.keyholders": holders}
    trial = Trial(tmp_path, settings, recorder := Recorder())
    with pytest.raises(fedveil.FedveilError, match="must set uses_statistic = True on its class"):
        trial.run()
    assert recorder.messages[-1][1] == "Admit"


QUESTIONS = {
    "planes": "behaviour",
    "distances": "squared_distances",
    "statistic": "open_statistic",
    "inner_products": "stream_products",
}
"""Each need, and the method of a cohort that it allows."""


@pytest.mark.parametrize("rule", RULES)
def test_a_built_in_rule_declares_no_need_that_it_does_not_use(tmp_path, monkeypatch, rule):
    used = set()
    for need, method in QUESTIONS.items():
        answer = getattr(PlainCohort, method)

        def noting(*arguments, need=need, answer=answer, **keywords):
            used.add(need)
            return answer(*arguments, **keywords)

        monkeypatch.setattr(PlainCohort, method, noting)
    Trial(tmp_path, {"aggregation.rule": rule, "encryption.scheme": "none", "clients": 8, "rounds": 2}).run()
    declared = needs_of(build_config({"aggregation.rule": rule}))
    assert {need for need in QUESTIONS if getattr(declared, need)} == used
