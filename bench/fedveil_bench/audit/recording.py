"""Runs a federation, and returns each party's view of it and the ground truth."""

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from fedveil_bench.audit.transcript import CuriousCohort, Transcript
from fedveil_bench.audit.views import HolderView, Mixture, Setup, View
from fedveil_bench.experiment import Experiment
from fedveil_bench.networks import initial_network
from fedveil_client.classification.trainer import ClassTrainer
from fedveil_core.arrays import Floats
from fedveil_core.classification.class_weights import with_class_weights
from fedveil_core.config import Config
from fedveil_core.data.rows import Rows
from fedveil_core.data.scenario import Scenario
from fedveil_core.privacy import plan_privacy
from fedveil_crypto.ckks.parameters import plan_keys
from fedveil_server.backends.encrypted import backend
from fedveil_server.checkpoint import read_checkpoint
from fedveil_server.classification.validation import ClassValidation
from fedveil_server.round_context import RoundContext
from fedveil_server.rules import make_rule, needs_of


@dataclass(frozen=True)
class GroundTruth:
    """For scoring alone: the updates by client and round, the model of each round, and the run's summary."""

    updates: dict[str, dict[int, Floats]]
    models: dict[int, Floats]
    summary: dict[str, Any]

    def mean_updates(self) -> dict[str, Floats]:
        """Each client's mean update, as it was sent."""
        return {name: np.mean(list(updates.values()), axis=0) for name, updates in self.updates.items()}

    def noise_free_updates(self, setup: Setup, clients: Mapping[str, Rows], seed: int) -> dict[str, Floats]:
        """Each client's mean update, had it trained on the same global models without DP."""
        if setup.plan is None:
            return self.mean_updates()
        means = {}
        for name, rounds in self.updates.items():
            trainer = setup.trainer(clients[name], name, seed)
            means[name] = np.mean([trainer.update(self.models[number], number) for number in rounds], axis=0)
        return means


@dataclass(frozen=True)
class Recording:
    """The `baseline` sees only the global models. The key `holder`'s views are by round."""

    server: View
    baseline: View
    holder: dict[int, HolderView]
    truth: GroundTruth


def setup_of(config: Config, scenario: Scenario) -> Setup:
    rows, network, rounds = scenario.validation, initial_network(config, scenario.task), config.rounds
    training = with_class_weights(config, rows.y, scenario.task.classes)[0].training
    own = ClassTrainer(network, rows, training, seed=config.seed, name="server", rounds=rounds)
    validation, needs = ClassValidation(network, rows, own.update), needs_of(config)
    context_for = partial(RoundContext.of_round, validation=validation, needs=needs, seed=config.seed)
    plan, rule = plan_privacy(config), partial(make_rule, config)
    return Setup(network, rows, training, rounds, config.dp, plan, context_for, rule)


def record(experiment: Experiment, config: Config, scenario: Scenario) -> Recording:
    server = View(setup_of(config, scenario), [])
    seen = Transcript(server, config.encrypted, plan_keys(needs_of(config), config.model))
    with (
        tempfile.TemporaryDirectory(prefix="fedveil-audit-") as folder,
        patch.object(backend, "EncryptedCohort", partial(CuriousCohort, server)),
    ):
        summary, last = experiment(config, Path(folder), scenario, seen), read_checkpoint(Path(folder))
    assert last is not None
    baseline = View(server.setup, list(_steps(config, [*seen.models.values(), last.model])))
    return Recording(server, baseline, seen.holder, GroundTruth(seen.updates, seen.models, summary))


def _steps(config: Config, models: list[Floats]) -> Iterator[Mixture]:
    """Each change of the global model, without the server's momentum."""
    # Without knowing who took part, each client's expected share is the same.
    shares, velocity = dict.fromkeys(config.client_names, 1 / config.clients), np.zeros_like(models[0])
    for number, change in enumerate(np.diff(models, axis=0), 1):
        if change.any():
            step = change - config.training.server_momentum * velocity
            yield Mixture(number, models[number - 1], step, shares, shares, config.clients_per_round)
            velocity = change
