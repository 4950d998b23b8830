"""Membership and update estimation, on the user's own federation with some rows held out."""

from dataclasses import replace
from typing import Any

from fedveil_bench.audit.attacks.membership import membership_scores
from fedveil_bench.audit.attacks.updates import SHADOWS, denoised, mean_updates
from fedveil_bench.audit.scoring import compare_clients, membership_figures
from fedveil_bench.audit.studies import Study
from fedveil_bench.experiment import Experiment
from fedveil_bench.networks import initial_network
from fedveil_core.config import Config
from fedveil_core.config.needs import MOST_PLANE_PRODUCTS
from fedveil_core.data.scenario import load_scenario
from fedveil_core.errors import InputError
from fedveil_core.seeds import seeded
from fedveil_server.rules import needs_of

_MOST_CANDIDATES = 1200
_MOST_NUMBERS = 2 * 10**8
"""The limit for all updates of a run together. The recording and the attacks hold a few copies of them."""
_UNUSED_VALUES = (
    "with several key holders, a statistic shows the server the members' values in a secret order. The "
    "attacks on membership and updates do not use those, so they understate what it learns."
)


class ManyRoundsStudy(Study):
    """Non-members are drawn from the client's own rows, so that nothing but training tells them apart."""

    def __init__(self, config: Config, experiment: Experiment) -> None:
        super().__init__(config, experiment)
        scenario = load_scenario(config)
        size = initial_network(config, scenario.task).size
        # The server's view also has the vectors that the rule asked about.
        needs = needs_of(config)
        vectors = MOST_PLANE_PRODUCTS * needs.planes + needs.inner_products
        numbers = max(config.rounds * (config.clients + vectors), SHADOWS) * size
        if numbers > _MOST_NUMBERS:
            raise InputError(
                f"the audit keeps every update in memory, and {config.rounds:,} rounds of {config.clients:,} "
                f"clients and {size:,} parameters are {numbers:,} numbers, over the limit of "
                f"{_MOST_NUMBERS:,}.\nLower rounds or clients, or train fewer parameters."
            )
        self._candidates, self._is_member, kept = {}, {}, {}
        for name, rows in scenario.clients.items():
            random = seeded(config.seed, "audit", "members", name)
            order = random.permutation(len(rows))
            pairs = min(len(rows) // 2, max(1, _MOST_CANDIDATES // (2 * config.clients)))
            kept[name] = rows.take(order[pairs:])
            # Shuffled, so that a candidate's position says nothing.
            places = random.permutation(2 * pairs)
            self._candidates[name], self._is_member[name] = rows.take(order[places]), places >= pairs
        self._scenario = replace(scenario, clients=kept)

    def measure(self, variant: str) -> dict[str, Any]:
        run = self._record(variant, self._scenario)
        truth, views = run.truth, {"server": run.server, "baseline": run.baseline}
        scores = {party: membership_scores(view, self._candidates) for party, view in views.items()}
        is_member = {name: self._is_member[name] for name in truth.updates}
        clean = truth.noise_free_updates(run.server.setup, self._scenario.clients, self.config.seed)
        server, baseline = map(mean_updates, views.values())
        return {
            "membership": {party: membership_figures(scores[party], is_member) for party in views},
            "update_estimation": {
                "server": compare_clients(denoised(run.server, server), clean),
                "baseline": compare_clients(baseline, clean),
                "server_as_sent": compare_clients(server, truth.mean_updates()),
                "server_uncentred": compare_clients(server, clean, centred=False),
                "baseline_uncentred": compare_clients(baseline, clean, centred=False),
            },
            "test_accuracy": truth.summary["test_accuracy"],
            "warnings": truth.summary["warnings"] + [_UNUSED_VALUES] * self._shows_values(variant),
        }

    def _shows_values(self, variant: str) -> bool:
        config = self.config_of(variant)
        return config.encrypted and len(config.keyholder_names) > 1 and needs_of(config).statistic
