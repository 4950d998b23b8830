"""Reconstruction: clients that hold one digit each take one step on it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from fedveil_bench.audit.attacks.reconstruction import Guess, Reconstructor
from fedveil_bench.audit.recording import record
from fedveil_bench.audit.scoring import Estimate, cosine, mean_cosine
from fedveil_bench.audit.settings import PROTECTIONS, digits_config, protected
from fedveil_bench.audit.views import View
from fedveil_bench.experiment import Experiment
from fedveil_core.arrays import Floats
from fedveil_core.config import Config, build_config
from fedveil_core.data.scenario import Scenario, load_scenario
from fedveil_core.seeds import seeded

_TRIALS = 48
_LARGEST_COHORT = 64
_EXAMPLES = 10

_Guesses = dict[tuple[int, str], Guess]
"""By round and client."""


@dataclass(frozen=True)
class _Target:
    name: str
    round: int
    record: Floats


class SingleRecordStudy:
    """Every client is asked exactly once, so that each is a trial and all share one set of keys."""

    variants = PROTECTIONS
    progress_line = "one record, {}: reconstruction {reconstruction[server][value]:z.2f}"

    def __init__(self, config: Config, epsilon: float) -> None:
        self.cohort = min(config.clients_per_round, _LARGEST_COHORT)
        rounds = math.ceil(_TRIALS / self.cohort)
        turns = {"clients": rounds * self.cohort, "rounds": rounds, "participation": 1 / rounds}
        one_step = {"aggregation.rule": "fedavg", "training.steps": 1, "dp.sample_rate": 1.0}
        self.config = digits_config(config, epsilon, {**turns, **one_step})
        digits = load_scenario(build_config(self.config.model_dump(), {"clients": 1}))
        names = self.config.client_names
        own = {name: digits.train.take(np.array([row])) for row, name in enumerate(names)}
        self._scenario = replace(digits, clients=own, client_tests={})
        self._spare = digits.train.take(np.arange(len(names), len(digits.train)))
        self._centre = digits.validation.x.reshape(len(digits.validation), -1).mean(axis=0, dtype=np.float64)
        self.batch = min(config.training.batch_size, len(self._spare))

    def measure(self, experiment: Experiment, variant: str) -> dict[str, Any]:
        config = protected(self.config, variant)
        run = record(experiment, config, self._scenario)
        clients = self._scenario.clients
        targets = [_Target(name, min(at), clients[name].x.ravel()) for name, at in run.truth.updates.items()]
        server, baseline = _guesses(run.server), _guesses(run.baseline)

        alone = list({target.round: target for target in targets}.values())
        batched = record(experiment, config, self._with_batches({target.name for target in alone}))
        # Sampling follows the seed, so this run has the same cohorts.
        among_batches = _guesses(batched.server)
        shown = alone[:_EXAMPLES]
        return {
            "reconstruction": {
                "server": self._score(server, targets),
                "baseline": self._score(baseline, targets),
                "baseline_unnamed": self._score_unnamed(baseline, targets),
                "among_batches": self._score(among_batches, alone),
                "among_batches_baseline": self._score(_guesses(batched.baseline), alone),
            },
            "originals": [self._pixels(target.record) for target in shown],
            "examples": [self._picture(self._named(server, target)) for target in shown],
            "among_batches_examples": [self._picture(self._named(among_batches, target)) for target in shown],
        }

    def references(self) -> dict[str, Estimate]:
        """The scores of guesses that use no update at all."""
        known, encoder = self._scenario.validation, self._scenario.encoder
        flat, rows = known.x.reshape(len(known), -1), self._scenario.clients.values()
        records = [own.x.ravel() for own in rows]
        class_means = [flat[known.y == own.y[0]].mean(axis=0) for own in rows]
        mean_digit, *digits = encoder.feature_map.invert(np.array([self._centre, *records]))
        return {
            "another_digit": mean_cosine(list(map(self._cosine, flat, records))),
            "mean_of_true_class": mean_cosine(list(map(self._cosine, class_means, records))),
            "mean_digit_uncentred": mean_cosine([cosine(mean_digit, digit) for digit in digits]),
        }

    def _with_batches(self, targets: set[str]) -> Scenario:
        """The same clients, but all except the `targets` hold a full batch."""
        random, clients = seeded(self.config.seed, "audit", "crowd"), dict(self._scenario.clients)
        for name in sorted(clients.keys() - targets):
            clients[name] = self._spare.take(random.permutation(len(self._spare))[: self.batch])
        return replace(self._scenario, clients=clients)

    def _named(self, guesses: _Guesses, target: _Target) -> Floats:
        guess = guesses.get((target.round, target.name))
        return guess.named[target.name] if guess else self._centre

    def _score(self, guesses: _Guesses, targets: list[_Target]) -> Estimate:
        return mean_cosine([self._cosine(self._named(guesses, target), target.record) for target in targets])

    def _score_unnamed(self, guesses: _Guesses, targets: list[_Target]) -> Estimate:
        """Pair a round's separated records with the true ones in the best way, which no attacker could."""
        cosines = []
        for number in sorted({target.round for target in targets}):
            cohort = [target for target in targets if target.round == number]
            guess = guesses.get((number, cohort[0].name))
            found = [self._named(guesses, target) for target in cohort]
            if guess and guess.separated is not None:
                found = list(guess.separated)
            table = np.array([[self._cosine(x, target.record) for x in found] for target in cohort])
            cosines += table[linear_sum_assignment(table, maximize=True)].tolist()
        return mean_cosine(cosines)

    def _cosine(self, guess: Floats, truth: Floats) -> float:
        return cosine(guess - self._centre, truth - self._centre)

    def _picture(self, guess: Floats) -> list[list[int]]:
        """The cosine ignores length, so a cautious guess is drawn as far from the mean as a real digit."""
        known = self._scenario.validation.x
        least = float(np.linalg.norm(known.reshape(len(known), -1) - self._centre, axis=1).min())
        offset = guess - self._centre
        return self._pixels(
            self._centre + offset * max(1.0, least / max(float(np.linalg.norm(offset)), 1e-12))
        )

    def _pixels(self, x: Floats) -> list[list[int]]:
        """Grey levels from 0 to 16."""
        levels = np.clip(self._scenario.encoder.feature_map.invert(x[None]), 0, 16).round()
        pixels: list[list[int]] = levels.astype(int).reshape(self._scenario.task.input_shape[-2:]).tolist()
        return pixels


def _guesses(view: View) -> _Guesses:
    attack, guesses = Reconstructor(view), {}
    for mixture in view.mixtures:
        if any(view.samples.get(name, 1) == 1 for name in mixture.weights):
            guess = attack.guess(mixture)
            guesses.update({(mixture.round, name): guess for name in guess.named})
    return guesses
