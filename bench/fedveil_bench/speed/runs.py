"""Plays whole runs for the benchmarks, reads their costs, and checks them against their plaintext twins."""

import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedveil_bench.experiment import Experiment, Observer
from fedveil_core.arrays import Floats
from fedveil_core.config import build_config
from fedveil_core.errors import FedveilError
from fedveil_core.storage.files import read_records
from fedveil_server.checkpoint import ROUNDS, read_checkpoint
from fedveil_server.records import Record

Settings = Mapping[str, Any]

PLAINTEXT = {"encryption.scheme": "none"}
MILLION = {"data": {"name": "digits", "partition": "iid"}, "model": {"name": "mlp", "hidden": 13_333}}
"""999,985 parameters, which train in little time."""
_BASE = {
    "rounds": 2,
    "clients": 10,
    "transport": "inprocess",
    "encryption": {"workers": 0},
    "evaluation": {"baselines": False, "local_accuracy": False, "every": 1000},
}


@dataclass(frozen=True)
class Run:
    """A run's lines of rounds.jsonl, and what its first round added to the model."""

    records: list[Record]
    first_step: Floats

    def costs(self) -> dict[str, Any]:
        """A round's mean costs for all parties. Of several rounds the first is left out, as it loads code."""
        rounds = self.records[1:] or self.records
        phases: Counter[str] = Counter()
        for record in rounds:
            for party in record["cpu_seconds"].values():
                phases.update(party)
        return {
            "seconds": phases.total() / len(rounds),
            "megabytes": sum(sum(record["bytes"].values()) for record in rounds) / 1e6 / len(rounds),
            "upload_over_model": rounds[-1]["expansion"],
            "phase_seconds": {phase: seconds / len(rounds) for phase, seconds in phases.items()},
        }

    def errors(self, twin: "Run") -> dict[str, float]:
        """Fail unless the first rounds agree. After that, a ReLU's kink can part any two runs."""
        score = checked_error("a norm, weight or score", self.scores(), twin.scores(), 1e-3)
        # Relative, since a step of zero would be near the twin's in each of a million parameters.
        largest = np.abs(twin.first_step).max()
        step = checked_error("the step", self.first_step / largest, twin.first_step / largest, 1e-3)
        return {"score_error": score, "step_error": step}

    def scores(self) -> Floats:
        clients = self.records[0]["clients"].values()
        return np.array([[each["norm"], each["weight"], *each["scores"].values()] for each in clients])


class _Models(Observer):
    def __init__(self) -> None:
        self.by_round: dict[int, Floats] = {}

    def update(self, client: str, round_number: int, model: Floats, update: Floats) -> None:
        if round_number <= 2:
            self.by_round[round_number] = model


def play(experiment: Experiment, *settings: Settings) -> Run:
    """Later `settings` override earlier ones. A run of several rounds must be in this process."""
    config = build_config(_BASE, *settings)
    holders = f"{len(config.keyholder_names)} {'verifying ' * config.verified}key holder(s)"
    protection = holders if config.encrypted else "plaintext"
    print(f"{config.model.name}, {config.clients} clients, {protection}", file=sys.stderr)
    seen = _Models() if config.rounds > 1 else None
    with tempfile.TemporaryDirectory(prefix="fedveil-") as folder:
        experiment(config, Path(folder), None, seen)
        records, state = read_records(Path(folder) / ROUNDS), read_checkpoint(Path(folder))
    for record in records:
        missing = [name for name, entry in record["clients"].items() if entry["status"] != "ok"]
        if cause := f"{missing[0]} was not admitted" if missing else record["kept"]:
            raise FedveilError(f"this run's costs mean nothing, as in round {record['round']} {cause}.")
    assert state is not None
    # After one round, the velocity is that round's step.
    return Run(records, seen.by_round[2] - seen.by_round[1] if seen else state.velocity)


def over(costs: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, float]:
    """The multiples of the `other` round's CPU time and traffic."""
    return {"cpu": costs["seconds"] / other["seconds"], "traffic": costs["megabytes"] / other["megabytes"]}


def beside_twin(
    experiment: Experiment, *settings: Settings, costs: Callable[[Run], Settings] = Run.costs
) -> dict[str, Any]:
    """An encrypted run's costs, and those of the same run in plaintext."""
    # The twin goes first, so that our side does not pay for what torch loads on first use.
    twin, ours = play(experiment, *settings, PLAINTEXT), play(experiment, *settings)
    return {
        "parameters": ours.first_step.size,
        "clients": len(ours.records[0]["clients"]),
        "over_plaintext": over(ours.costs(), twin.costs()),
        **ours.errors(twin),
        "encrypted": costs(ours),
        "plaintext": costs(twin),
    }


def checked_error(who: str, found: Floats, expected: Floats, tolerance: float) -> float:
    """Return the largest difference, or fail the benchmark if it is over the `tolerance`."""
    error = float(np.abs(found - expected).max())
    if not error <= tolerance:
        raise FedveilError(f"{who} is off by {error:.3g}, and the tolerance is {tolerance:g}.")
    return error
