"""Runs every study under every protection, and writes audit.json."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from fedveil_bench.audit.settings import PROTECTIONS
from fedveil_bench.audit.studies import Study
from fedveil_bench.audit.studies.dishonest import DishonestHolderStudy, DishonestServerStudy
from fedveil_bench.audit.studies.keyholder import KeyHolderStudy
from fedveil_bench.audit.studies.many_rounds import ManyRoundsStudy
from fedveil_bench.audit.studies.rule_inputs import RuleInputsStudy
from fedveil_bench.audit.studies.single_record import SingleRecordStudy
from fedveil_bench.audit.studies.statistic import StatisticStudy
from fedveil_bench.experiment import Experiment
from fedveil_core.config import Config, flatten
from fedveil_core.errors import InputError
from fedveil_core.privacy import plan_privacy
from fedveil_core.storage.files import write_atomically
from fedveil_core.storage.folders import claim_folder

AUDIT = "audit.json"
FORMAT = 2
"""Format 1 is of the earlier protocols. It has other cheats, and scores them after centring."""

_ATTACKS = ("reconstruction", "membership", "update_estimation")
_STORED_WHOLE = ("rule_inputs", "keyholder", "statistic", "dishonest_server", "dishonest_holder")


class Audit:
    """The constructor applies `check` to every run's config, so nothing is refused once work began."""

    def __init__(self, config: Config, experiment: Experiment, check: Callable[[Config], None]) -> None:
        if config.data.synthetic_validation:
            raise InputError(
                'an audit uses real validation rows, and data.validation = "synthetic" has none.\n'
                'Audit the same config with data.validation = "rows".'
            )
        self._single_record = SingleRecordStudy(config, experiment)
        honest = {
            "many_rounds": ManyRoundsStudy(config, experiment),
            "single_record": self._single_record,
            "rule_inputs": RuleInputsStudy(config, experiment),
            "keyholder": KeyHolderStudy(config, experiment),
            "statistic": StatisticStudy(config, experiment),
        }
        for name, study in honest.items():
            _check_variants(name, study, check)
        self._studies: dict[str, Study | DishonestServerStudy] = {
            **honest,
            "dishonest_server": DishonestServerStudy(config),
            "dishonest_holder": DishonestHolderStudy(config),
        }
        self.steps = [(name, variant) for name, study in self._studies.items() for variant in study.variants]

    def run(self, folder: Path, progress: Callable[[int, str], None]) -> None:
        """Write audit.json into the new or empty `folder`.

        After each of `steps`, `progress` gets the number that are done and the last one's name.
        """
        results: dict[str, dict[str, Any]] = {name: {} for name in self._studies}
        with claim_folder(folder), threadpool_limits(1):
            if any(folder.iterdir()):
                raise InputError(
                    f"{folder} is not empty, and an audit never overwrites anything.\nChoose another folder."
                )
            for done, (name, variant) in enumerate(self.steps, 1):
                results[name][variant] = self._studies[name].measure(variant)
                progress(done, f"{name.replace('_', ' ')}, {variant}")
            stored = self._stored(results)
            write_atomically(folder / AUDIT, json.dumps(stored, ensure_ascii=False, allow_nan=False) + "\n")

    def _stored(self, results: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """Arrange `results[study][variant]` as audit.json has them."""
        runs = {name: results["single_record"][name] | results["many_rounds"][name] for name in PROTECTIONS}
        configs = {name: study.config for name, study in self._studies.items()}
        plans = {name: plan for name, config in configs.items() if (plan := plan_privacy(config))}
        own, sigmas = plans["many_rounds"], {name: plan.sigma for name, plan in plans.items()}
        settings = {name: flatten(config.model_dump(exclude_none=True)) for name, config in configs.items()}

        def by_protection(key: str) -> dict[str, Any]:
            return {name: run[key] for name, run in runs.items()}

        def values(view: str) -> dict[str, dict[str, float]]:
            return {attack: {name: runs[name][attack][view]["value"] for name in runs} for attack in _ATTACKS}

        return {
            "format": FORMAT,
            **values("server"),
            "baseline": values("baseline"),
            **{name: results[name] for name in _STORED_WHOLE},
            "test_accuracy": by_protection("test_accuracy"),
            "privacy": {"epsilon": own.epsilon, "delta": own.delta, "sigma": sigmas},
            "details": {attack: by_protection(attack) for attack in _ATTACKS},
            "reconstruction_references": self._single_record.references(),
            "warnings": [f"{name}: {warning}" for name in runs for warning in runs[name]["warnings"]],
            "settings": {"cohort": self._single_record.cohort, "batch": self._single_record.batch} | settings,
            "digits": {
                "original": runs["none"]["originals"],
                "reconstructed": by_protection("examples"),
                "among_batches": by_protection("among_batches_examples"),
            },
        }


def _check_variants(name: str, study: Study, check: Callable[[Config], None]) -> None:
    what = "this config" if study.federation is None else f"its study {name} with your width, training and ε"
    for variant in study.variants:
        try:
            check(study.config_of(variant))
        except InputError as error:
            raise InputError(f"the audit runs {what} under {variant}, where {error}") from None
