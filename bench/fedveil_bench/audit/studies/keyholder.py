"""Each client also holds some of the validation rows, and the key holder tries to say which."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedveil_bench.audit.attacks.overlap import overlap_scores
from fedveil_bench.audit.scoring import membership_figures
from fedveil_bench.audit.settings import FIRST_ORDER, ROWS, SUMS
from fedveil_bench.audit.studies import Study
from fedveil_core.data.rows import Rows
from fedveil_core.data.scenario import load_scenario

_VARIANTS = {
    "rows": ("ckks", ROWS),
    "rows+dp-sgd": ("ckks+dp-sgd", ROWS),
    "sums": ("ckks", SUMS),
    "first-order": ("ckks", FIRST_ORDER),
}
_FEDERATION = {
    "clients": 3,
    "rounds": 2,
    "aggregation.rule": "fbs",
    "model.generator": False,
    "data": {"features": "pca", "validation_rows": 192, "max_rows": 192},
}


class KeyHolderStudy(Study):
    federation, variants = _FEDERATION, _VARIANTS

    def measure(self, variant: str) -> dict[str, Any]:
        scenario = load_scenario(self.config)
        shared, rows = scenario.validation, len(scenario.validation)
        # The validation rows are in random order, so dealing them out shares them at random.
        holds, clients = {}, {}
        for index, (name, own) in enumerate(scenario.clients.items()):
            holds[name] = held = np.arange(rows) % self.config.clients == index
            clients[name] = Rows(np.concatenate([own.x, shared.x[held]]), np.append(own.y, shared.y[held]))
        seen = self._record(variant, replace(scenario, clients=clients)).holder.values()
        scores = dict.fromkeys(holds, np.zeros(rows)) | overlap_scores(seen, rows)
        numbers = max((values.size for view in seen for values in view.planes.values()), default=0)
        return {"membership": membership_figures(scores, holds), "numbers_per_client_and_round": numbers}
