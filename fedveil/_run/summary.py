"""Builds summary.json from the log of rounds. docs/reference/outputs.md describes the fields."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from fedveil._classification.guessing import guessing_warning
from fedveil._parties.assembly import Federation
from fedveil._report.remarks import recurring
from fedveil._report.spending import Spending, by_role, peak_memory
from fedveil_core.arrays import Floats
from fedveil_core.data.scenario import Scenario
from fedveil_core.errors import FedveilError
from fedveil_core.models import Network
from fedveil_core.privacy import plan_privacy
from fedveil_core.privacy.coverage import not_covered
from fedveil_core.privacy.trust import who_must_be_honest
from fedveil_crypto import ring
from fedveil_server.diagnosis import why_untrained
from fedveil_server.records import Record

FORMAT = 1

Summary = dict[str, Any]


def summarise(federation: Federation, records: list[Record], network: Network, initial: Floats) -> Summary:
    """What the server alone knows; the simulator's fields are null. `network` began as `initial`."""
    config = federation.config
    plan, last, totals = plan_privacy(config), records[-1], Spending.of(records)
    spent = [
        entry["epsilon"] for entry in last["clients"].values() if "epsilon" in entry and not entry["attacker"]
    ]
    kept = Counter(record["kept"] for record in records if record["kept"])
    warnings = [*(plan.warnings if plan else []), *recurring(records)]
    if len(records) < config.rounds:
        warnings.append(f"the run was ended after round {len(records)} of {config.rounds}")
    untrained = None
    if kept:
        reason = kept.most_common(1)[0][0]
        warnings.append(f"{kept.total()} of {len(records)} rounds left the model as it was, as {reason}")
        untrained = reason if kept.total() == len(records) else None
    if untrained is None and np.array_equal(network.vector(), initial):
        untrained = f"every step was too small to change it; {_for_longer_steps(federation)}"
        warnings.append(f"the model is untrained, as {untrained}")
    privacy = None
    if plan is not None:
        privacy = {
            name: getattr(plan, name) for name in ("mechanism", "sigma", "delta", "protects", "noise_at")
        }
        privacy |= {"statistics_sigma": plan.statistics_sigma} if plan.statistics_sigma else {}
        privacy |= {"budget": plan.epsilon, "private": not config.dp.reproducible}
        privacy["not_covered"] = not_covered(config, simulated=federation.simulated)
    return {
        "format": FORMAT,
        "rounds_completed": len(records),
        "untrained": untrained,
        "test_accuracy": last["test_accuracy"],
        "epsilon": max(spent, default=0.0) if plan else None,
        "attacker_weight_share": None,
        "seconds": totals.seconds,
        "bytes": totals.sent(),
        "parameters": network.size,
        "encryption": _describe_encryption(federation, network),
        "trust": who_must_be_honest(
            config, federation.needs, sum("protocol" not in each for each in records)
        ),
        "privacy": privacy,
        "costs": _costs(records, totals),
        "warnings": warnings,
    }


def warn_of_guessing(summary: Summary, federation: Federation, scenario: Scenario | None = None) -> None:
    """An untrained model guesses too, but has a warning of its own with the true cause."""
    measured = federation.task.classifies and summary["metrics"]
    warning = measured and guessing_warning(summary["metrics"], federation, scenario)
    if warning and not summary["untrained"]:
        summary["warnings"].insert(0, warning)
    if not federation.task.classifies and summary["metrics"] and summary["metrics"]["loss"] is None:
        cure = "Check the rows for NaN, or lower training.learning_rate"
        summary["warnings"].insert(0, f"the final model's loss is NaN or infinite. {cure}")


def require_trained(summary: Summary, folder: Path) -> None:
    if (reason := why_untrained(summary)) is not None:
        raise FedveilError(
            f"the model in {folder} is untrained, as {reason}.\n"
            "This run is over, so a changed config needs a new one."
        )


def _for_longer_steps(federation: Federation) -> str:
    if federation.train is not None:
        return "make your train hook change the model in place, or return the trained state dict"
    advice = "raise training.learning_rate or training.clip"
    # A deployed server is not told how its clients train.
    return advice if federation.simulated else f"{advice}, or check the clients' train hook if they use one"


def _costs(records: list[Record], totals: Spending) -> dict[str, Any]:
    expansions = [record["expansion"] for record in records if record["expansion"]]
    return {
        "seconds": by_role(records, "seconds"),
        "cpu_seconds": totals.cpu_seconds,
        "total_cpu_seconds": totals.cpu(),
        "bytes": totals.bytes,
        "expansion": float(np.median(expansions)) if expansions else None,
        "peak_memory": peak_memory(records),
        "keys": {
            "cpu_seconds": sum(phases.get("keys", 0) for phases in totals.cpu_seconds.values()),
            "bytes": sum(record["key_bytes"] for record in records),
        },
    }


def _describe_encryption(federation: Federation, network: Network) -> str | None:
    if (terms := federation.terms(network)) is None:
        return None
    count, circuit = len(terms.holders), terms.circuit_keys
    holders = f"{count} {'verifying ' * terms.verify}key holder{'s' * (count > 1)}"
    circuits = f"; circuits at {circuit.describe()}" if circuit else ""
    return f"one-time keys, N={ring.N}, a modulus of {ring.Q.bit_length()} bits, {holders}{circuits}"
