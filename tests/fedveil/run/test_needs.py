"""Keys, quotas and disclosure follow from what a rule declares, and not from its name."""

import json
import subprocess
import sys

import numpy as np
import pytest

import fedveil
from fedveil._deploy.kit import using_kit
from fedveil._run.needs import NEEDS, stored_needs
from fedveil_core.config import build_config
from fedveil_crypto.ckks.parameters import ROWS, SUMS
from fedveil_crypto.protocol.terms import Terms
from fedveil_server.rules import needs_of
from support.harness import SMALL, Trial
from support.parties import edit_config, make_kits
from support.sabotage import statuses

pytestmark = pytest.mark.usefixtures("shared_keys")

EXACT = {"planes.evaluation": "exact"}


def rule(name):
    return {"aggregation.rule": f"support.rules:{name}"}


def circuit_of(config, needs):
    plan = Terms.of(config, needs, 10_000, 5_000).circuit_keys
    return plan and plan.parameters


@pytest.mark.parametrize(
    ("settings", "parameters"),
    [
        (rule("Undeclared"), None),
        (rule("WithPlanes"), ROWS),
        (rule("WithPlanes") | {"planes.evaluation": "first-order"}, None),
        (rule("Undeclared") | {"planes.record": True} | EXACT, ROWS),
        (rule("WithPlanes") | EXACT, ROWS),
        (rule("MyShields") | EXACT, SUMS),
        (rule("MyShields") | {"planes.disclosure": "rows"}, ROWS),
    ],
)
def test_a_users_rule_gets_the_cheapest_keys_that_serve_it(settings, parameters):
    config = build_config(settings)
    assert circuit_of(config, needs_of(config)) == parameters


@pytest.mark.parametrize(
    ("settings", "today", "stored"),
    [
        ({}, False, True),
        ({"encryption.keyholders": 2}, False, False),
        ({"encryption.verify": True}, False, False),
        ({"model.name": "mlp"}, False, False),
        ({"model.name": "mlp", "encryption.scheme": "none"}, False, True),
        ({"planes.evaluation": "first-order"}, False, False),
        ({"planes.disclosure": "rows"}, True, True),
        ({"aggregation.rule": "fbs-paper"}, True, True),
        (rule("WithPlanes") | {"model.name": "mlp"}, False, False),
    ],
)
def test_planes_are_exact_where_asked_for_and_where_a_stored_config_had_them(settings, today, stored):
    configs = build_config(settings), build_config(settings | {"format": 1})
    assert [not needs_of(config).first_order for config in configs] == [today, stored]


def test_a_released_kit_of_another_model_gets_no_planes(tmp_path):
    needs = stored_needs(tmp_path, build_config(rule("Undeclared"), {"model.name": "mlp"}))
    assert needs.distances and needs.statistic and not needs.planes


@pytest.mark.parametrize(("name", "kind"), [("Undeclared", "distances"), ("Projecting", "inner-products")])
def test_a_users_rule_matches_its_twin_and_the_log_shows_what_it_asked(tmp_path, name, kind):
    trial, twin = (Trial(tmp_path, rule(name) | {"encryption.scheme": s}).run() for s in ("ckks", "none"))
    assert np.abs(trial.model - twin.model).max() < 1e-4
    assert {entry["kind"] for entry in trial.disclosures} == {"admission", kind, "aggregate"}


@pytest.mark.parametrize(
    ("name", "message"),
    [("Overreaching", "uses_distances = False"), ("Greedy", "uses_inner_products a whole number from 0")],
)
def test_what_a_rule_has_not_declared_or_may_not_is_refused(tmp_path, name, message):
    with pytest.raises(fedveil.FedveilError, match=message):
        fedveil.run(SMALL | rule(name), out=tmp_path)


def test_a_run_resumes_once_its_rule_declares_the_planes(tmp_path, monkeypatch):
    small = {"data.name": "synthetic", "rounds": 2, "clients": 3} | EXACT
    with pytest.raises(fedveil.FedveilError, match="must set uses_planes = True"):
        fedveil.run(SMALL | small | rule("ForgotPlanes"), out=tmp_path)
    monkeypatch.setattr("support.rules.ForgotPlanes.uses_planes", True)
    fedveil.resume(tmp_path)
    assert statuses(tmp_path) == [["lost"] * 3, ["ok"] * 3]


@pytest.fixture
def kits(tmp_path):
    return make_kits(tmp_path, rule("Projecting") | {"encryption.scheme": "ckks"})


def keys_of(kit):
    with using_kit(kit, kit.name.partition("-")[0]) as opened:
        return circuit_of(opened.config, opened.needs), opened.needs.inner_products


def test_parties_know_the_needs_without_the_rules_code(kits, monkeypatch):
    monkeypatch.setitem(sys.modules, "support.rules", None)
    assert {keys_of(kit) for kit in kits.iterdir()} == {(None, 3)}


def test_a_kit_with_no_record_of_its_rule_keeps_the_released_keys(kits):
    (kits / "keyholder" / NEEDS).unlink()
    edit_config(kits / "server", "Projecting", "Undeclared")
    for party in ("keyholder", "server"):
        edit_config(kits / party, "format = 2", "format = 1")
    assert keys_of(kits / "keyholder") == keys_of(kits / "server") == (ROWS, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 99}, "Upgrade fedveil"), ({"needs": {"planes": "no"}}, r"damaged: needs\.planes")],
)
def test_a_record_that_cannot_be_read_is_named(kits, change, message):
    path = kits / "keyholder" / NEEDS
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(fedveil.InputError, match=message):
        keys_of(path.parent)


def test_a_run_loads_no_benchmark_and_a_key_holder_no_torch():
    script = (
        "import sys, fedveil._deploy.keyholder, fedveil._simulation.supervisor;"
        "print('torch' in sys.modules); fedveil.run; fedveil.join; print('fedveil_bench' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "False"]
