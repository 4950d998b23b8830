"""What the plane numbers and distances that a robust rule needs tell the server about each client."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from fedveil_bench.audit.attacks.class_shares import class_shares, dissimilarity
from fedveil_bench.audit.attacks.shadows import ShadowClients
from fedveil_bench.audit.attacks.updates import mean_updates
from fedveil_bench.audit.recording import GroundTruth, record
from fedveil_bench.audit.scoring import Estimate, compare_clients, correlation, mean_cosine
from fedveil_bench.audit.settings import digits_config, protected
from fedveil_bench.audit.views import Mixture, RuleInputs, View
from fedveil_bench.experiment import Experiment
from fedveil_core.arrays import Floats
from fedveil_core.config import Config
from fedveil_core.data.scenario import load_scenario
from fedveil_core.planes.reduction import squared_distances

_VARIANTS = {
    "sums": ("ckks", {"planes.disclosure": "sums"}),
    "sums+dp-sgd": ("ckks+dp-sgd", {"planes.disclosure": "sums"}),
    "rows": ("ckks", {"planes.disclosure": "rows"}),
    "distances": ("ckks", {"aggregation.rule": "multi-krum"}),
    "distances+dp-sgd": ("ckks+dp-sgd", {"aggregation.rule": "multi-krum"}),
}
_FEDERATION = {
    "clients": 8,
    "rounds": 2,
    "aggregation.rule": "fbs",
    "data.partition": "dirichlet",
    "data.features": "pca",
    "data.components": 12,
    "data.validation_rows": 192,
}
_SHADOWS = 128


class RuleInputsStudy:
    """Clients differ in their class shares. Each attack runs on three views of one run: the server's, a
    baseline without the rule's plane numbers and distances, and the updates in the clear."""

    variants = _VARIANTS
    progress_line = "rule's inputs, {}: class shares {class_shares[server][value]:z.2f}"

    def __init__(self, config: Config, epsilon: float) -> None:
        self.config = digits_config(config, epsilon, _FEDERATION)
        self._scenario = load_scenario(self.config)
        self._shares = {
            name: np.bincount(rows.y, minlength=self._scenario.task.classes) / len(rows)
            for name, rows in self._scenario.clients.items()
        }

    def measure(self, experiment: Experiment, variant: str) -> dict[str, Any]:
        run = record(experiment, protected(self.config, *self.variants[variant]), self._scenario)
        updates = run.truth.noise_free_updates(run.server.setup, self._scenario.clients, self.config.seed)
        shadows = ShadowClients(run.server, _SHADOWS)
        views = {
            "server": run.server,
            "baseline": replace(run.server, rule_inputs={}),
            "plaintext": _in_the_clear(run.server, run.truth),
        }
        scores = {name: self._score(view, shadows, updates) for name, view in views.items()}
        return {attack: {name: scores[name][attack] for name in views} for attack in scores["server"]}

    def _score(
        self, view: View, shadows: ShadowClients, updates: Mapping[str, Floats]
    ) -> dict[str, Estimate]:
        shares = class_shares(view, shadows)
        return {
            "class_shares": compare_clients(shares, self._shares, centred=True),
            "likeness": self._likeness(dissimilarity(view, shares), list(shares))
            if shares
            else mean_cosine([]),
            "update_estimation": compare_clients(mean_updates(view), updates, centred=True),
        }

    def _likeness(self, guessed: Floats, names: Sequence[str]) -> Estimate:
        """For each client, how well the guess ranks the others by how far their class shares are from its."""
        shares, others = np.array([self._shares[name] for name in names]), ~np.eye(len(names), dtype=bool)
        rows = zip(guessed, cdist(shares, shares), others, strict=True)
        return mean_cosine([correlation(guess[other], true[other]) for guess, true, other in rows])


def _in_the_clear(server: View, truth: GroundTruth) -> View:
    """What the server of the same run would have had without encryption: each update as it was sent."""
    mixtures, inputs = [], {}
    for number, model in sorted(truth.models.items()):
        sent = {name: updates[number] for name, updates in truth.updates.items() if number in updates}
        mixtures += [Mixture(number, model, sent[name], {name: 1.0}, {name: 1.0}, 1) for name in sent]
        inputs[number] = RuleInputs(list(sent), None, squared_distances(np.array(list(sent.values()))), None)
    return replace(server, mixtures=mixtures, admissions={}, rule_inputs=inputs)
