"""`repair.backdoor` at the end of a run: repairs the model, and stores what was found."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from fedveil._run import run_folder
from fedveil_client.classification.attacks.backdoor import backdoor_success
from fedveil_core.classification.classifier import Classifier
from fedveil_core.config import Config
from fedveil_core.data.rows import Rows
from fedveil_core.storage.files import write_atomically
from fedveil_server.classification.repair.backdoors import Finding, repair
from fedveil_server.progress import log

_NOTABLE_LOSS = 0.03


def repair_model(
    summary: dict[str, Any],
    network: Classifier,
    config: Config,
    validation: Rows,
    test: Rows | None,
    folder: Path,
) -> None:
    """Repair `network` in place, and bring the accuracies and the warnings of its `summary` up to date."""
    if not len(validation):
        summary["warnings"].append("the model was not repaired, as the server's kit is not around its run")
        return
    if summary["untrained"] or not np.isfinite(network.logits(validation.x)).all():
        summary["warnings"].append("the model was not repaired, as it is untrained or its outputs overflow")
        return
    log.info("searching the model for backdoors")
    run_folder.store_model(folder / run_folder.UNREPAIRED, network)
    scored = {"validation": validation} | ({"test": test} if test else {})
    before = {which: network.accuracy(rows) for which, rows in scored.items()}
    known = {}
    if config.attack.plants_backdoor:
        # Only a simulation has an attack, and so knows the trigger.
        known["backdoor_success_before"] = backdoor_success(
            network, test or validation, config.attack, config.seed
        )
    outcome = repair(network, validation, config.seed)
    findings, class_names = outcome.findings, run_folder.stored_schema(folder).class_names
    after = {which: network.accuracy(rows) for which, rows in scored.items()}
    suspect = findings[0] if findings and findings[0].stands_out else None
    summary["repair"] = {
        "suspected_class": class_names[suspect.trigger.target] if suspect else None,
        "changed": outcome.changed,
        "triggers": [_described(each, class_names) for each in findings],
        **{f"{which}_accuracy_before": value for which, value in before.items()},
        **{f"{which}_accuracy_after": value for which, value in after.items()},
        **known,
    }
    for which, value in after.items():
        if summary.get(f"{which}_accuracy") is not None:
            summary[f"{which}_accuracy"] = value
    if before["validation"] - after["validation"] > _NOTABLE_LOSS:
        summary["warnings"].append(
            f"the repair lowered validation accuracy from {before['validation']:.1%} to "
            f"{after['validation']:.1%}. {run_folder.UNREPAIRED} is the model as it was"
        )
    if suspect and not outcome.changed:
        summary["warnings"].append(
            "the model may have a backdoor, and was left as it is: unlearning it cost too much accuracy"
        )
    if findings:
        arrays = {"mask": findings[0].mask, "shift": findings[0].shift}
        versioned = safetensors.numpy.save(arrays, {"fedveil_format": str(run_folder.TRIGGER_FORMAT)})
        write_atomically(folder / run_folder.TRIGGER, versioned)


def _described(finding: Finding, class_names: list[str]) -> dict[str, Any]:
    trigger = finding.trigger
    return {
        "class": class_names[trigger.target],
        "kind": trigger.kind,
        "size": trigger.size,
        "ratio": finding.ratio,
        "success_before": finding.success_before,
        "success_after": finding.success_after,
    }
