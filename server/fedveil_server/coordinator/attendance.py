"""Whom a round asks, and in what order, so that nobody trains for a round that cannot change the model."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from fedveil_core.config import Config
from fedveil_core.privacy import plan_privacy
from fedveil_core.seeds import seeded


class Attendance:
    """`fewest_clients` is the rule's. A round takes `needed` updates, which `need` explains."""

    def __init__(self, config: Config, fewest_clients: int) -> None:
        self._config = config
        self.needed = max(config.network.quorum, fewest_clients)
        self.need = f"network.quorum = {self.needed}"
        if self.needed > config.network.quorum:
            cohort = f" with encryption.min_cohort = {config.encryption.min_cohort:g}" * config.encrypted
            self.need = f"{self.needed} (the fewest for {config.aggregation.rule}{cohort})"
        self.spent: set[str] = set()
        """The clients that declined their last turn for want of privacy budget."""
        self._full_ledger = _least_epsilon_of_a_full_ledger(config) if self.needed > 1 else math.inf

    def queue(self, round_number: int, turns: Mapping[str, int], evicted: Collection[str]) -> list[str]:
        """Those asked least often come first, so that no client spends more privacy than its share."""
        names = [name for name in self._config.client_names if name not in evicted]
        shuffled = seeded(self._config.seed, "sample", round_number).permutation(names).tolist()
        return sorted(shuffled, key=lambda name: turns.get(name, 0))

    def sample(self, queue: Sequence[str], present: Collection[str]) -> list[str]:
        """The head of the queue. If too few of those can take part, the next who can stand in for them."""
        size = self._config.clients_per_round
        able = [name for name in queue if name in present and name not in self.spent][: self.needed]
        if not set(able) <= set(queue[:size]):
            queue = sorted(queue, key=lambda name: (name not in able, name not in present))
        return sorted(queue[:size])

    def ask_next(
        self, unasked: Sequence[str], present: Collection[str], short: int, epsilon: Mapping[str, float]
    ) -> list[str]:
        """Whom to ask now, for a round that is `short` of that many updates.

        Only a client knows whether its budget covers another update, and declining costs it nothing. So
        if the round depends on clients that may decline, they go first, the likeliest before the others.
        """
        reported = {
            name: math.inf if name in self.spent else epsilon.get(name, 0.0)
            for name in unasked
            if name in present
        }
        if short <= 0:
            return list(unasked)
        # Of the `short` clients that have spent least, the one that has spent most.
        decisive = sorted(reported.values())[short - 1]
        if decisive < self._full_ledger:
            return list(unasked)
        return [name for name, spent in reported.items() if spent >= decisive]


def _least_epsilon_of_a_full_ledger(config: Config) -> float:
    """A client that reports less has given fewer updates than the plan allows."""
    plan = plan_privacy(config)
    if plan is None:
        return math.inf
    return min(plan.epsilon, plan.epsilon_of(sigmas=np.full(plan.releases, plan.sigma))) * (1 - 1e-6)
