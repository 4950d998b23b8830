"""The fields of summary.json that only a simulation can measure. No ε covers them."""

from collections import defaultdict
from typing import Any

import numpy as np

from fedveil._classification.counterfactuals import (
    confinement,
    counterfactual_examples,
    counterfactual_quality,
)
from fedveil._parties.assembly import Federation
from fedveil._report.turns import AttackersWeight
from fedveil._run.flops import count_flops
from fedveil._run.metrics import final_metrics
from fedveil._run.summary import Summary
from fedveil._simulation.baselines import baselines
from fedveil_client.classification.attacks.backdoor import backdoor_success
from fedveil_core.classification.classifier import Classifier
from fedveil_core.config.schema import AttackConfig
from fedveil_core.data.scenario import Scenario
from fedveil_core.models import Network
from fedveil_core.privacy.coverage import may_store_notes, may_use_clients_rows, measures_baselines
from fedveil_server.records import Record

_NOTES_IN_THE_LOG = "any warnings about the data went to the log alone, since they describe private rows."

_STANDINGS = ("shield", "reputation")
"""The scores by which `fbs-paper` and `fbs` weigh a client."""


def simulator_summary(
    federation: Federation, records: list[Record], network: Network, scenario: Scenario
) -> Summary:
    config = federation.config
    weight = AttackersWeight.of(records, config)
    local = [
        e["local_accuracy"]
        for e in records[-1]["clients"].values()
        if "local_accuracy" in e and not e["attacker"]
    ]
    measured = len(scenario.held_out) > 0
    # A client's share of the test rows follows from its training rows, or is taken from them.
    client_tests = scenario.client_tests if may_use_clients_rows(config) or scenario.uncovered else {}
    neighbours = scenario.train if may_use_clients_rows(config) else None
    summary: Summary = {
        "metrics": final_metrics(network, scenario.validation, scenario.test, scenario.encoder.class_names),
        "attacker_weight_share": weight.mean,
        "attacker_last_weight": weight.last,
        "attacker_turn_weight": weight.mean,
        "attacker_rounds": list(weight.by_round),
        "attacker_statistic_rounds": weight.undefined_rounds if config.attackers else None,
        "client_accuracy": {},
        "local_accuracy": float(np.mean(local)) if local else None,
        "counterfactuals": None,
        "counterfactual_examples": None,
        "scores": _scores(records, config.attack, scenario.uncovered),
        "flops": count_flops(network),
        "baselines": baselines(federation, scenario) if measures_baselines(config) and measured else None,
        "notes": scenario.notes if may_store_notes(config) else [_NOTES_IN_THE_LOG],
    }
    if not isinstance(network, Classifier):
        return summary
    summary["client_accuracy"] = {
        name: network.accuracy(rows) for name, rows in client_tests.items() if len(rows)
    }
    summary["counterfactual_examples"] = counterfactual_examples(config, network, scenario)
    if measured:
        confine = confinement(scenario.encoder, scenario.validation)
        summary["counterfactuals"] = counterfactual_quality(network, scenario.held_out, neighbours, confine)
    if scenario.test and records[-1]["test_accuracy"] is None:
        # A run that was ended early may not have been tested after its last round.
        summary["test_accuracy"] = network.accuracy(scenario.test)
    if scenario.test is None and measured:
        summary["validation_accuracy"] = summary["metrics"]["accuracy"]
    if config.attack.plants_backdoor and measured:
        summary["backdoor_success"] = backdoor_success(network, scenario.held_out, config.attack, config.seed)
    if (name := scenario.uncovered) is not None:
        honest_rows = sum(
            len(rows) for each, rows in scenario.clients.items() if each not in config.attacker_names
        )
        summary["uncovered"] = {
            "client": name,
            "accuracy": summary["client_accuracy"].get(name),
            "weight": float(np.mean([record["clients"][name]["weight"] for record in records])),
            "fair_weight": len(scenario.clients[name]) / honest_rows,
        }
    return summary


def note_hidden_divergence(summary: Summary, records: list[Record]) -> None:
    """Under the mechanism `update`, a client whose training overflowed sends noise alone, which only the
    simulator can tell from a useful update."""
    overflowed = [
        entry.get("overflowed", False)
        for record in records
        for entry in record["clients"].values()
        if entry["status"] == "ok" and not entry["attacker"]
    ]
    if any(overflowed):
        cause = (
            f"training diverged, and {sum(overflowed)} of {len(overflowed)} honest updates overflowed and "
            "were noise alone; lower training.learning_rate"
        )
        summary["warnings"].append(cause)
        if all(overflowed):
            summary["untrained"] = cause


def _scores(records: list[Record], attack: AttackConfig, uncovered: str | None) -> dict[str, Any] | None:
    """Each client's standing with the rule, as a mean over rounds and then over its kind of client.

    An attacker's counts only in the rounds of the attack.
    """
    standings: dict[str, list[float]] = defaultdict(list)
    for record in records:
        for name, entry in record["clients"].items():
            for score in (entry.get("scores") or {}).keys() & _STANDINGS:
                pausing = entry["attacker"] and not attack.is_active(record["round"])
                if entry["scores"][score] is not None and not pausing:
                    standings[name].append(entry["scores"][score])
    means = {name: float(np.mean(values)) for name, values in standings.items() if values}
    if not means:
        return None
    attacking = {name for name, entry in records[-1]["clients"].items() if entry["attacker"]}
    attackers = [mean for name, mean in means.items() if name in attacking]
    honest = [mean for name, mean in means.items() if name not in attacking and name != uncovered]
    return {
        "honest": float(np.mean(honest)) if honest else None,
        "lowest_honest": min(honest, default=None),
        "attackers": float(np.mean(attackers)) if attackers else None,
        "uncovered": means.get(uncovered or ""),
    }
