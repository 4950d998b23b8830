"""What the plane numbers and distances that a robust rule needs tell about each client."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from fedveil_bench.audit.attacks.class_shares import class_shares, dissimilarity
from fedveil_bench.audit.attacks.likeness import holder_dissimilarity
from fedveil_bench.audit.attacks.shadows import ShadowClients
from fedveil_bench.audit.attacks.updates import denoised, mean_updates
from fedveil_bench.audit.recording import GroundTruth
from fedveil_bench.audit.scoring import ByClient, Estimate, compare_clients, correlation, mean_score
from fedveil_bench.audit.settings import FIRST_ORDER, ROWS, SUMS
from fedveil_bench.audit.studies import Study
from fedveil_bench.audit.views import Mixture, RuleInputs, View
from fedveil_core.arrays import Floats
from fedveil_core.data.scenario import load_scenario
from fedveil_core.planes.reduction import squared_distances

_VARIANTS = {
    "first-order": ("ckks", FIRST_ORDER),
    "first-order+dp-sgd": ("ckks+dp-sgd", FIRST_ORDER),
    "sums": ("ckks", SUMS),
    "rows": ("ckks", ROWS),
    "distances": ("ckks", {"aggregation.rule": "multi-krum"}),
    "distances+dp-sgd": ("ckks+dp-sgd", {"aggregation.rule": "multi-krum"}),
}
_FEDERATION = {
    "clients": 8,
    "rounds": 2,
    "aggregation.rule": "fbs",
    "data": {"partition": "dirichlet", "features": "pca", "components": 12, "validation_rows": 192},
}
_SHADOWS = 128


class RuleInputsStudy(Study):
    """Clients differ in their class shares. Each attack runs on three views of one run: the server's, a
    baseline without the rule's plane numbers and distances, and the updates in the clear. The key holder also
    tries to tell which clients are alike."""

    federation, variants = _FEDERATION, _VARIANTS

    def measure(self, variant: str) -> dict[str, Any]:
        scenario = load_scenario(self.config)
        run, clients, classes = self._record(variant, scenario), scenario.clients, scenario.task.classes
        shares = {name: np.bincount(rows.y, minlength=classes) / len(rows) for name, rows in clients.items()}
        updates = run.truth.noise_free_updates(run.server.setup, clients, self.config.seed)
        shadows = ShadowClients(run.server, _SHADOWS)
        views = {
            "server": run.server,
            "baseline": replace(run.server, rule_inputs={}),
            "plaintext": _in_the_clear(run.server, run.truth),
        }
        guesses = {who: class_shares(view, shadows) for who, view in views.items()}
        likeness = {who: _server_likeness(views[who], guesses[who], shares) for who in views}
        apart = holder_dissimilarity(run.holder.values(), list(shares))
        likeness["keyholder"] = _likeness(apart, np.array(list(shares.values())))
        estimates = {who: denoised(view, mean_updates(view)) for who, view in views.items()}
        return {
            "class_shares": {who: compare_clients(guesses[who], shares) for who in views},
            "likeness": likeness,
            "update_estimation": {who: compare_clients(estimates[who], updates) for who in views},
        }


def _server_likeness(view: View, guesses: ByClient, truths: ByClient) -> Estimate:
    if not guesses:
        return mean_score([])
    return _likeness(dissimilarity(view, guesses), np.array([truths[name] for name in guesses]))


def _likeness(apart: Floats, shares: Floats) -> Estimate:
    """For each client, how well `apart` ranks the others by how far their class `shares` are from its own."""
    rows = zip(apart, cdist(shares, shares), ~np.eye(len(shares), dtype=bool), strict=True)
    return mean_score([correlation(guess[other], true[other]) for guess, true, other in rows])


def _in_the_clear(server: View, truth: GroundTruth) -> View:
    """What the server of the same run would have had without encryption: each update as it was sent."""
    mixtures, inputs = [], {}
    for number, model in sorted(truth.models.items()):
        sent = {name: updates[number] for name, updates in truth.updates.items() if number in updates}
        mixtures += [Mixture.single(number, model, update, name) for name, update in sent.items()]
        matrix = np.array(list(sent.values()))
        norms, distances = np.linalg.norm(matrix, axis=1), squared_distances(matrix)
        inputs[number] = RuleInputs(list(sent), norms, squared_distances=distances)
    return replace(server, mixtures=mixtures, rule_inputs=inputs)
