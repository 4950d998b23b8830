"""Reconstruction: clients that hold one digit each take one step on it."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fedveil_bench.audit.attacks.reconstruction import Reconstructor
from fedveil_bench.audit.scoring import Estimate, cosine, mean_score
from fedveil_bench.audit.studies import Study
from fedveil_bench.audit.views import View
from fedveil_bench.experiment import Experiment
from fedveil_core.arrays import Floats
from fedveil_core.config import Config, build_config
from fedveil_core.data.encoder import Encoder
from fedveil_core.data.scenario import Scenario, load_scenario
from fedveil_core.seeds import seeded

_TRIALS = 48
_LARGEST_COHORT = 64
_EXAMPLES = 10
_ONE_GRADIENT = {
    "aggregation.rule": "fedavg",
    "dp.sample_rate": 1.0,
    "training": {"steps": 1, **dict.fromkeys(("optimizer", "momentum", "weight_decay", "schedule"))},
}
"""The attack solves for plain gradients. With the user's optimiser it would fail, and understate the leak."""


class SingleRecordStudy(Study):
    """Every client is asked exactly once, so that each is a trial."""

    def __init__(self, config: Config, experiment: Experiment) -> None:
        self.cohort = min(config.clients_per_round, _LARGEST_COHORT)
        rounds = math.ceil(_TRIALS / self.cohort)
        turns = {"clients": rounds * self.cohort, "rounds": rounds, "participation": 1 / rounds}
        holders = config.encryption.model_dump(include={"keyholders", "verify", "min_cohort"})
        self.federation = turns | _ONE_GRADIENT | {"encryption": holders}
        super().__init__(config, experiment)
        digits = load_scenario(build_config(self.config.model_dump(), {"clients": 1}))
        names = self.config.client_names
        own = {name: digits.train.take(np.array([row])) for row, name in enumerate(names)}
        self._scenario = replace(digits, clients=own, client_tests={})
        self._spare = digits.train.take(np.arange(len(names), len(digits.train)))
        self._records = {name: np.ravel(rows.x) for name, rows in own.items()}
        assert isinstance(digits.encoder, Encoder)
        self._feature_map = digits.encoder.feature_map
        self._known = np.asarray(digits.validation.x).reshape(len(digits.validation), -1)
        self._centre = self._known.mean(axis=0, dtype=np.float64)
        self.batch = min(config.training.batch_size, len(self._spare))

    def measure(self, variant: str) -> dict[str, Any]:
        run = self._record(variant, self._scenario)
        rounds = {name: min(updates) for name, updates in run.truth.updates.items()}
        server, baseline = self._guesses(run.server, rounds), self._guesses(run.baseline, rounds)
        unclipped = self._record(variant, self._scenario, {"training.clip": 1e6}).server

        last_in_round = {number: name for name, number in rounds.items()}
        alone = {name: number for number, name in last_in_round.items()}
        # Sampling follows the seed, so this run has the same cohorts.
        batched = self._record(variant, self._with_batches(set(alone)))
        among_batches, shown = self._guesses(batched.server, alone), list(alone)[:_EXAMPLES]
        return {
            "reconstruction": {
                "server": self._score(server),
                "baseline": self._score(baseline),
                "unclipped": self._score(self._guesses(unclipped, rounds)),
                "among_batches": self._score(among_batches),
                "among_batches_baseline": self._score(self._guesses(batched.baseline, alone)),
            },
            "originals": [self._pixels(self._records[name]) for name in shown],
            "examples": [self._picture(server[name]) for name in shown],
            "among_batches_examples": [self._picture(among_batches[name]) for name in shown],
        }

    def references(self) -> dict[str, Estimate]:
        """The scores of guesses that use no update at all."""
        records, labels = list(self._records.values()), self._scenario.validation.y
        means = [self._known[labels == own.y[0]].mean(axis=0) for own in self._scenario.clients.values()]
        mean_digit, *digits = self._feature_map.invert(np.array([self._centre, *records]))
        return {
            "another_digit": mean_score(list(map(self._cosine, self._known, records))),
            "mean_of_true_class": mean_score(list(map(self._cosine, means, records))),
            "mean_digit_uncentred": mean_score([cosine(mean_digit, digit) for digit in digits]),
        }

    def _with_batches(self, targets: set[str]) -> Scenario:
        """The same clients, but all except the `targets` hold a full batch."""
        random, clients = seeded(self.config.seed, "audit", "crowd"), dict(self._scenario.clients)
        for name in sorted(clients.keys() - targets):
            clients[name] = self._spare.take(random.permutation(len(self._spare))[: self.batch])
        return replace(self._scenario, clients=clients)

    def _guesses(self, view: View, rounds: dict[str, int]) -> dict[str, Floats]:
        """For each client, the guess from its round; or the mean digit, if the party saw nothing of it."""
        attack, guesses = Reconstructor(view), dict.fromkeys(rounds, self._centre)
        for mixture in view.mixtures:
            if targets := [name for name in mixture.weights if rounds.get(name) == mixture.round]:
                guesses |= {name: x for name, x in attack.guess(mixture).items() if name in targets}
        return guesses

    def _score(self, guesses: dict[str, Floats]) -> Estimate:
        return mean_score([self._cosine(guesses[name], self._records[name]) for name in guesses])

    def _cosine(self, guess: Floats, truth: Floats) -> float:
        return cosine(guess - self._centre, truth - self._centre)

    def _picture(self, guess: Floats) -> list[list[int]]:
        """The cosine ignores length, so a cautious guess is drawn as far from the mean as a real digit."""
        least, offset = float(np.linalg.norm(self._known - self._centre, axis=1).min()), guess - self._centre
        stretch = max(1.0, least / max(float(np.linalg.norm(offset)), 1e-12))
        return self._pixels(self._centre + offset * stretch)

    def _pixels(self, x: Floats) -> list[list[int]]:
        """Grey levels from 0 to 16."""
        levels = np.clip(self._feature_map.invert(x[None]), 0, 16).round()
        return levels.astype(int).reshape(self._scenario.task.input_shape[-2:]).tolist()
