"""Each client also holds some of the validation rows, and the key holder tries to say which."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedveil_bench.audit.attacks.overlap import overlap_scores
from fedveil_bench.audit.recording import record
from fedveil_bench.audit.scoring import membership_figures
from fedveil_bench.audit.settings import digits_config, protected
from fedveil_bench.experiment import Experiment
from fedveil_core.config import Config
from fedveil_core.data.rows import Rows
from fedveil_core.data.scenario import load_scenario

_ROWS, _SUMS = {"planes.disclosure": "rows"}, {"planes.disclosure": "sums"}
_VARIANTS = {"rows": ("ckks", _ROWS), "rows+dp-sgd": ("ckks+dp-sgd", _ROWS), "sums": ("ckks", _SUMS)}
_FEDERATION = {
    "clients": 3,
    "rounds": 2,
    "aggregation.rule": "fbs",
    "model.generator": False,
    "data.features": "pca",
    "data.validation_rows": 192,
    "data.max_rows": 192,
}


class KeyHolderStudy:
    variants = _VARIANTS
    progress_line = "key holder, {}: membership {membership[value]:z.2f}"

    def __init__(self, config: Config, epsilon: float) -> None:
        self.config = digits_config(config, epsilon, _FEDERATION)
        scenario = load_scenario(self.config)
        # The validation rows are in random order, so dealing them out shares them at random.
        owners = np.arange(len(scenario.validation)) % self.config.clients
        self._holds = {name: owners == index for index, name in enumerate(scenario.clients)}
        clients = {}
        for name, own in scenario.clients.items():
            shared = scenario.validation.take(np.flatnonzero(self._holds[name]))
            clients[name] = Rows(np.concatenate([own.x, shared.x]), np.concatenate([own.y, shared.y]))
        self._scenario = replace(scenario, clients=clients)

    def measure(self, experiment: Experiment, variant: str) -> dict[str, Any]:
        config = protected(self.config, *self.variants[variant])
        seen = record(experiment, config, self._scenario).plane_values
        rows = len(self._scenario.validation)
        scores = dict.fromkeys(self._holds, np.zeros(rows)) | overlap_scores(seen, rows)
        groups = [(scores[name][holds], scores[name][~holds]) for name, holds in self._holds.items()]
        return {
            "membership": membership_figures(groups),
            "numbers_per_client_and_round": max((each.values.size for each in seen), default=0),
        }
