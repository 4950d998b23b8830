"""Runs a federation, and sorts what happened into each party's view and the truth."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedveil_bench.audit.inbox import ServerInbox
from fedveil_bench.audit.views import BlindedValues, Mixture, Reading, RuleInputs, View
from fedveil_bench.experiment import Experiment, Observer
from fedveil_bench.networks import initial_network
from fedveil_client.training.local import LocalTrainer
from fedveil_core.arrays import Floats
from fedveil_core.config import Config
from fedveil_core.data.scenario import Scenario
from fedveil_core.storage.files import read_records
from fedveil_crypto.ckks.parameters import plan_keys
from fedveil_crypto.ckks.scheme import Values
from fedveil_crypto.keyholder.service import KeyHolder
from fedveil_crypto.protocol.masking import unpair
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.service import Peer
from fedveil_server.checkpoint import ROUNDS, read_checkpoint
from fedveil_server.rules import needs_of


@dataclass(frozen=True)
class Truth:
    """For scoring alone: the updates by client and round, and the model of each round."""

    updates: dict[str, dict[int, Floats]]
    models: dict[int, Floats]
    summary: dict[str, Any]

    def mean_updates(self) -> dict[str, Floats]:
        """Each client's mean update, as it was sent."""
        return {name: np.mean(list(updates.values()), axis=0) for name, updates in self.updates.items()}

    def noise_free_updates(self, config: Config, scenario: Scenario) -> dict[str, Floats]:
        """Each client's mean update, had it trained on the same global models without DP."""
        if config.dp.mechanism == "none":
            return self.mean_updates()
        network, means = initial_network(config, scenario.task), {}
        for name, rounds in self.updates.items():
            trainer = LocalTrainer(
                network, scenario.clients[name], config.training, seed=config.seed, name=name
            )
            means[name] = np.mean([trainer.update(self.models[number], number) for number in rounds], axis=0)
        return means


@dataclass(frozen=True)
class Recording:
    server: View
    baseline: View
    keyholder: list[Reading]
    statistics: list[BlindedValues]
    truth: Truth


def record(experiment: Experiment, config: Config, scenario: Scenario) -> Recording:
    tap = _Tap(config)
    with tempfile.TemporaryDirectory(prefix="fedveil-audit-") as scratch:
        folder = Path(scratch)
        summary = experiment(config, folder, scenario, tap)
        log, last = read_records(folder / ROUNDS), read_checkpoint(folder)
    assert last is not None
    inbox = tap.server
    models = [*(inbox.models[number] for number in sorted(inbox.models)), last.model]
    public = config, scenario.task, scenario.validation
    mixtures = _aggregates(config, models, log) if config.encrypted else inbox.plaintext_updates()
    admissions = inbox.admissions()
    inputs = {line["round"]: inbox.rule_inputs(line["round"], _admitted(line)) for line in log if admissions}
    return Recording(
        server=View(*public, list(mixtures), inbox.samples, admissions, inputs),
        baseline=View(*public, list(_global_steps(config, models)), {}, {}),
        keyholder=tap.readings,
        statistics=list(tap.statistics(inputs)),
        truth=Truth(tap.true_updates, tap.true_models, summary),
    )


class _Tap(Observer):
    def __init__(self, config: Config) -> None:
        self.server = ServerInbox()
        self.readings: list[Reading] = []
        self.true_updates: dict[str, dict[int, Floats]] = {}
        self.true_models: dict[int, Floats] = {}
        self._blinded: dict[int, list[Floats]] = {}
        self._width = plan_keys(needs_of(config), config.model).width

    def keyholder(self, keyholder: KeyHolder) -> None:
        self._keyholder = keyholder

    def update(self, client: str, round_number: int, model: Floats, update: Floats) -> None:
        self.true_updates.setdefault(client, {})[round_number] = update
        self.true_models.setdefault(round_number, model)

    def message(self, caller: Peer, method: str, request: bytes, reply: bytes) -> None:
        self.server.read(caller, method, request, reply)
        if method == "ReadRows":
            self.readings.append(self._read_rows(pb.RowValues.FromString(request)))
        elif method == "ReadSums":
            self.readings.append(self._read_sums(pb.Sums.FromString(request)))
        elif method == "OpenStatistic":
            blinded = pb.Blinded.FromString(request)
            slots = np.array([self._decrypt(content).ravel() for content in blinded.ciphertexts])
            chunk = slots.view(float) if blinded.paired else slots.real
            self._blinded.setdefault(self.server.round, []).append(chunk)

    def statistics(self, inputs: dict[int, RuleInputs]) -> Iterator[BlindedValues]:
        """The norms and distances that the server has, it has from the key holder."""
        admissions = self.server.admissions()
        for number, chunks in self._blinded.items():
            clients, distances = inputs[number].clients, inputs[number].squared_distances
            norms = np.array([admissions[number, name].norm for name in clients])
            yield BlindedValues(number, np.hstack(chunks), clients, norms, distances)

    def _read_rows(self, request: pb.RowValues) -> Reading:
        blocks = np.array([self._decrypt(content).sum(axis=1) for content in request.ciphertexts])
        pairs = blocks.reshape(math.ceil(request.readouts / 2), -1)[:, : len(request.labels)]
        values, labels = unpair(pairs, request.readouts), np.array(request.labels)
        return Reading(self.server.round, request.client, values, labels, request.classes)

    def _read_sums(self, request: pb.Sums) -> Reading:
        totals = unpair(np.array([self._decrypt(each).sum() for each in request.totals]), request.readouts)
        squares = [self._decrypt(each)[:, 0].real.sum() for each in request.block_totals]
        return Reading(self.server.round, request.client, np.append(totals, squares))

    def _decrypt(self, content: bytes) -> Values:
        # The key holder offers no general decryption, but a curious one has the key in its own memory.
        return self._keyholder.decryptor.decrypt(content).reshape(-1, self._width)


def _global_steps(config: Config, models: list[Floats]) -> Iterator[Mixture]:
    """Without knowing who took part, each client's expected share is the same."""
    shares = dict.fromkeys(config.client_names, 1 / config.clients)
    velocity = np.zeros_like(models[0])
    for number, (model, change) in enumerate(zip(models, np.diff(models, axis=0), strict=False), 1):
        if change.any():
            step, velocity = change - config.training.server_momentum * velocity, change
            yield Mixture(number, model, step, shares, shares, config.clients_per_round)


def _admitted(line: dict[str, Any]) -> list[str]:
    return [name for name, entry in line["clients"].items() if entry["status"] == "ok"]


def _aggregates(config: Config, models: list[Floats], log: list[dict[str, Any]]) -> Iterator[Mixture]:
    """Only the server's own decisions are read from the log, which also holds the simulator's notes."""
    for step in _global_steps(config, models):
        entries, size = log[step.round - 1]["clients"], log[step.round - 1]["step"].get("size") or 1.0
        weights = {name: entries[name]["weight"] for name in _admitted(log[step.round - 1])}
        generator = {name: entries[name].get("generator_weight", weights[name]) for name in weights}
        yield Mixture(step.round, step.model, step.value / size, weights, generator, len(weights))
