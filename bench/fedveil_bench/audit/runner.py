"""Runs every study under every protection, and writes audit.json."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from fedveil_bench.audit.settings import PROTECTIONS, check_protections
from fedveil_bench.audit.studies.key_holder import DISCLOSURES, KeyHolderStudy
from fedveil_bench.audit.studies.many_rounds import ManyRoundsStudy
from fedveil_bench.audit.studies.rule_inputs import RULE_INPUTS, RuleInputsStudy
from fedveil_bench.audit.studies.single_record import SingleRecordStudy
from fedveil_bench.audit.studies.statistic import STATISTICS, StatisticStudy
from fedveil_bench.experiment import Experiment
from fedveil_core.config import Config, flatten
from fedveil_core.errors import InputError
from fedveil_core.privacy import plan_privacy
from fedveil_core.storage.files import write_atomically
from fedveil_core.storage.folders import claim_folder

AUDIT = "audit.json"
FORMAT = 1
STEPS = 2 * len(PROTECTIONS) + len(RULE_INPUTS) + len(DISCLOSURES) + len(STATISTICS)

_ATTACKS = ("reconstruction", "membership", "update_estimation")

Progress = Callable[[int, str], None]
"""Is told how many of the `STEPS` are done, and the last one's result."""


class Audit:
    """Making one checks the config, so that nothing is refused after the work has begun."""

    def __init__(self, config: Config, experiment: Experiment, check: Callable[[Config], None]) -> None:
        check_protections(config, check)
        plan = plan_privacy(config)
        assert plan is not None
        self._experiment, self._plan = experiment, plan
        self._many_rounds = ManyRoundsStudy(config)
        self._single_record = SingleRecordStudy(config, plan.epsilon)
        self._rule_inputs = RuleInputsStudy(config, plan.epsilon)
        self._key_holder = KeyHolderStudy(config, plan.epsilon)
        self._statistic = StatisticStudy(config, plan.epsilon)

    def run(self, folder: Path, progress: Progress) -> dict[str, Any]:
        """Write audit.json into the new or empty `folder`, and return its contents."""
        with claim_folder(folder), threadpool_limits(1):
            if any(folder.iterdir()):
                raise InputError(
                    f"{folder} is not empty, and an audit never overwrites anything.\nChoose another folder."
                )
            result = self._measure(progress)
            write_atomically(folder / AUDIT, json.dumps(result, ensure_ascii=False, allow_nan=False) + "\n")
        return result

    def _measure(self, progress: Progress) -> dict[str, Any]:
        steps = iter(range(1, STEPS + 1))
        single, many, rule_inputs, keyholder, statistic = {}, {}, {}, {}, {}
        for name in PROTECTIONS:
            single[name] = self._single_record.measure(self._experiment, name)
            cosine = single[name]["reconstruction"]["server"]["value"]
            progress(next(steps), f"one record, {name}: reconstruction {cosine:z.2f}")
        for name in PROTECTIONS:
            many[name] = self._many_rounds.measure(self._experiment, name)
            area, cosine = (many[name][attack]["server"]["value"] for attack in _ATTACKS[1:])
            progress(
                next(steps), f"many rounds, {name}: membership {area:z.2f}, update estimation {cosine:z.2f}"
            )
        for name in RULE_INPUTS:
            rule_inputs[name] = self._rule_inputs.measure(self._experiment, name)
            cosine = rule_inputs[name]["class_shares"]["server"]["value"]
            progress(next(steps), f"rule's inputs, {name}: class shares {cosine:z.2f}")
        for name in DISCLOSURES:
            keyholder[name] = self._key_holder.measure(self._experiment, name)
            progress(
                next(steps), f"key holder, {name}: membership {keyholder[name]['membership']['value']:z.2f}"
            )
        for name in STATISTICS:
            statistic[name] = self._statistic.measure(self._experiment, name)
            share = statistic[name]["attribution"]["keyholder"]["value"]
            progress(next(steps), f"key holder, {name}: attribution {share:.2f}")

        runs = {name: single[name] | many[name] for name in PROTECTIONS}

        def figures(observer: str) -> dict[str, dict[str, float]]:
            return {
                attack: {name: runs[name][attack][observer]["value"] for name in runs} for attack in _ATTACKS
            }

        return {
            "format": FORMAT,
            **figures("server"),
            "baseline": figures("baseline"),
            "rule_inputs": rule_inputs,
            "keyholder": keyholder,
            "statistic": statistic,
            "test_accuracy": {name: runs[name]["test_accuracy"] for name in runs},
            "privacy": self._privacy(),
            "details": {attack: {name: runs[name][attack] for name in runs} for attack in _ATTACKS},
            "reconstruction_references": self._single_record.references(),
            "warnings": [f"{name}: {warning}" for name in runs for warning in runs[name]["warnings"]],
            "settings": self._settings(),
            "digits": {
                "original": runs["none"]["originals"],
                "reconstructed": {name: runs[name]["examples"] for name in runs},
                "among_batches": {name: runs[name]["among_batches_examples"] for name in runs},
            },
        }

    def _configs(self) -> dict[str, Config]:
        return {
            "many_rounds": self._many_rounds.config,
            "single_record": self._single_record.config,
            "rule_inputs": self._rule_inputs.config,
            "keyholder": self._key_holder.config,
            "statistic": self._statistic.config,
        }

    def _privacy(self) -> dict[str, Any]:
        sigmas = {
            name: plan.sigma for name, config in self._configs().items() if (plan := plan_privacy(config))
        }
        return {"epsilon": self._plan.epsilon, "delta": self._plan.delta, "sigma": sigmas}

    def _settings(self) -> dict[str, Any]:
        configs = {
            name: flatten(config.model_dump(exclude_none=True)) for name, config in self._configs().items()
        }
        return {"cohort": self._single_record.cohort, "batch": self._single_record.batch, **configs}
