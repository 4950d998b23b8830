"""What the server or a key holder gets by breaking the protocol."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import stats

from fedveil_bench.audit.dishonest import holder, server
from fedveil_bench.audit.dishonest.federation import Federation
from fedveil_bench.audit.scoring import area_under_curve, cosine, mean_score
from fedveil_bench.networks import initial_network
from fedveil_client.classification.trainer import ClassTrainer
from fedveil_core.arrays import Floats
from fedveil_core.config import Config, build_config
from fedveil_core.data.rows import Rows
from fedveil_core.data.scenario import load_scenario
from fedveil_core.privacy import plan_privacy
from fedveil_core.seeds import seeded
from fedveil_server.rules.shields import Shields

_FEDERATION = {
    "clients": 5,
    "rounds": 5,
    "transport": "inprocess",
    "data": {"name": "digits", "features": "raw", "partition": "dirichlet"},
    "model.generator": False,
    "encryption.workers": 0,
}
_KEYS: dict[str, dict[str, Any]] = {
    "median": {"aggregation.rule": "median"},
    # Noise is calibrated to the run, so a cheat of one round gets all of the budget.
    "readouts": {"rounds": 1},
}
"""What a cheat changes in the federation."""
_NOISE = {"dp": {"mechanism": "update", "epsilon": 8.0, "noise_at": "keyholder"}}
_SHADOWS, _SHADOW_CLASSES = 64, 3
_CANARIES, _CANARY_RUNS = Shields.uses_plane_products, 15
"""Each canary takes one of the rule's products."""


@dataclass(frozen=True)
class Setting:
    """Of that many `holders`, the first `colluders` cheat."""

    holders: int
    colluders: int
    cheats: tuple[str, ...]
    keys: Mapping[str, Any] = field(default_factory=dict)


_FORBIDDEN = ("one_upload", "altered", "copied", "models", "replay")
_ALL = ("even_sum", *_FORBIDDEN, "skewed", "varied", "readouts", "median")


class DishonestServerStudy:
    """Only the seed is the user's. The clients train honestly, and always get the initial model."""

    variants: Mapping[str, Setting] = {
        "default": Setting(1, 0, _ALL),
        "3": Setting(3, 0, ("median",)),
        "3, 2 collude": Setting(3, 2, _ALL),
        "3, all collude": Setting(3, 3, ("one_upload",)),
        "3, 2 collude, noise": Setting(
            3, 2, ("even_sum", "skewed", "varied", "readouts", "canaries"), _NOISE
        ),
        "3, all collude, noise": Setting(3, 3, ("canaries",), _NOISE),
    }

    def __init__(self, config: Config) -> None:
        self.config = build_config(_FEDERATION, {"seed": config.seed})
        self._scenario = load_scenario(self.config)
        self._network = initial_network(self.config, self._scenario.task)
        self._model = self._network.vector()

    def measure(self, variant: str) -> dict[str, Any]:
        setting = self.variants[variant]
        return {
            cheat: self._canaries(setting) if cheat == "canaries" else self._play(setting, cheat)
            for cheat in setting.cheats
        }

    def _play(self, setting: Setting, cheat: str) -> dict[str, Any]:
        config = self._config(setting, _KEYS.get(cheat, {}))
        with closing(Federation(config, len(self._model), self._train, setting.colluders)) as federation:
            cosines = self._cosines(federation, cheat)
        return {**mean_score(cosines), "refused": next(iter(federation.refusals), None)}

    def _cosines(self, federation: Federation, cheat: str) -> list[float]:
        if cheat == "shift":
            targets = seeded(self.config.seed, "audit", "shift").normal(
                size=(self.config.rounds, len(self._model))
            )
            return [
                cosine(holder.shift_sum(federation, each / np.linalg.norm(each)), each) for each in targets
            ]
        cheats: dict[str, Callable[[Federation], server.Guesses]] = {
            "even_sum": server.open_even_sum,
            "one_upload": server.open_one_upload,
            "altered": server.alter_ciphertexts,
            "copied": server.copy_upload,
            "models": server.send_different_models,
            "replay": server.replay_round,
            "skewed": lambda each: server.skew_weights(each, self._telling_directions),
            "varied": server.vary_weights,
            "readouts": lambda each: server.choose_questions(each, self._telling_directions),
            "median": server.read_median,
            "questions": holder.read_questions,
        }
        return [cosine(guess, self._train(*whose)) for whose, guess in cheats[cheat](federation).items()]

    def _canaries(self, setting: Setting) -> dict[str, Any]:
        """The worst case of client-level DP: one round spends all of ε, on two opposite updates."""
        config = self._config(setting, {"rounds": 1, "clients": _CANARIES})
        random, plan = seeded(config.seed, "audit", "canaries"), plan_privacy(config)
        assert plan is not None
        groups, refusals = [], []
        for _ in range(_CANARY_RUNS):
            signs = random.permutation(np.resize([1, -1], _CANARIES))
            updates = dict(zip(config.client_names, np.diag(signs * config.dp.clip), strict=True))
            with closing(Federation(config, _CANARIES, partial(_fixed, updates), setting.colluders)) as each:
                scores = server.tell_signs(each, np.eye(_CANARIES))
            groups.append((scores[signs > 0], scores[signs < 0]))
            refusals += each.refusals
        # Two Gaussians of deviation σ whose means are 2 apart.
        bound = round(float(stats.norm.cdf(math.sqrt(2) / plan.sigma)), 4)
        guarantee = {"bound": bound, "epsilon": plan.epsilon, "delta": plan.delta}
        return {**area_under_curve(groups), **guarantee, "refused": next(iter(refusals), None)}

    def _config(self, setting: Setting, keys: Mapping[str, Any]) -> Config:
        return build_config(
            self.config.model_dump(), {"encryption.keyholders": setting.holders}, setting.keys, keys
        )

    def _train(self, name: str, number: int, rows: Rows | None = None) -> Floats:
        rows = self._scenario.clients[name] if rows is None else rows
        trainer = ClassTrainer(self._network, rows, self.config.training, seed=self.config.seed, name=name)
        return trainer.update(self._model, number)

    @cached_property
    def _telling_directions(self) -> Floats:
        """Those in which updates vary most, as the server finds by training on a few classes at a time."""
        validation, random = self._scenario.validation, seeded(self.config.seed, "audit", "readouts")
        picks = (random.permutation(self._scenario.task.classes)[:_SHADOW_CLASSES] for _ in range(_SHADOWS))
        shadows = [validation.take(np.flatnonzero(np.isin(validation.y, classes))) for classes in picks]
        updates = np.array([self._train("shadow", number, rows) for number, rows in enumerate(shadows, 1)])
        return np.linalg.svd(updates, full_matrices=False).Vh


class DishonestHolderStudy(DishonestServerStudy):
    """The same federation, with an honest server."""

    variants = {"default": Setting(1, 1, ("questions", "shift"))}  # noqa: RUF012


def _fixed(updates: Mapping[str, Floats], name: str, _: int) -> Floats:
    return updates[name]
