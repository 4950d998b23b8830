"""One encrypted round of `fbs` on ResNet-18 over gRPC: what it costs, and whether its plaintext twin agrees.

The rows are few and training is one step, so that the time and the memory are the protocol's.
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedveil_bench.experiment import Experiment
from fedveil_bench.speed.measuring import checked_error
from fedveil_core.arrays import Floats
from fedveil_core.config import Config, build_config
from fedveil_core.errors import FedveilError
from fedveil_core.storage.files import read_records
from fedveil_server.checkpoint import ROUNDS, read_checkpoint
from fedveil_server.progress import progress_to
from fedveil_server.records import Record

_SETTINGS = {
    "rounds": 1,
    "clients": 10,
    "transport": "grpc",
    "data": {"name": "digits", "features": "raw", "partition": "iid", "max_rows": 400, "validation_rows": 64},
    "model": {"name": "fedveil_bench.speed.resnet:resnet18"},
    "training": {"steps": 1, "batch_size": 16},
    "aggregation": {"rule": "fbs"},
    "planes": {"evaluation": "first-order"},
    # Each worker takes memory, so their number must not follow the machine's cores.
    "encryption": {"workers": 2},
    "network": {"deadline": 3600},
    "evaluation": {"baselines": False, "local_accuracy": False},
}


@dataclass(frozen=True)
class _Round:
    record: Record
    costs: dict[str, Any]
    step: Floats

    def of_clients(self, key: str) -> Floats:
        return np.array([(entry | entry["scores"])[key] for entry in self.record["clients"].values()])


def measure(experiment: Experiment, **settings: Any) -> dict[str, Any]:
    """Memory is in GiB, and is each process's own peak: so a sum is at least what they took at one time."""
    config = build_config(_SETTINGS, settings)
    encrypted = _play(experiment, config)
    twin = _play(experiment, build_config(_SETTINGS, settings, {"encryption.scheme": "none"}))
    memory = {party: peak / 2**30 for party, peak in encrypted.costs["peak_memory"].items()}
    return {
        "parameters": encrypted.step.size,
        "clients": config.clients,
        "workers": config.encryption.workers,
        "peak_gib": {
            "server_and_workers": memory["server"] + memory["workers"],
            **{party: memory[party] for party in ("server", "workers", "keyholder")},
            "one_client": memory["clients"],
        },
        "wall_seconds": encrypted.record["wall_seconds"],
        "cpu_seconds": {"total": encrypted.costs["total_cpu_seconds"], **encrypted.costs["cpu_seconds"]},
        "megabytes": {way: count / 1e6 for way, count in encrypted.costs["bytes"].items()},
        "step_norm": float(np.linalg.norm(encrypted.step)),
        "error": _errors(encrypted, twin),
        "plaintext": {
            "server_peak_gib": twin.costs["peak_memory"]["server"] / 2**30,
            "wall_seconds": twin.record["wall_seconds"],
            "cpu_seconds": twin.costs["total_cpu_seconds"],
        },
    }


def _play(experiment: Experiment, config: Config) -> _Round:
    _say(f"{config.clients} clients, {config.encryption.scheme}, {config.transport}")
    with tempfile.TemporaryDirectory(prefix="fedveil-") as folder, progress_to(_say):
        summary = experiment(config, Path(folder))
        (record,), state = read_records(Path(folder) / ROUNDS), read_checkpoint(Path(folder))
    for name, entry in record["clients"].items():
        if entry["status"] != "ok":
            raise FedveilError(f"{name} was not admitted: {entry['reason']}.")
    # After the first round, the velocity is that round's step.
    if state is None or not state.velocity.any():
        raise FedveilError(f"the round did not change the model: {record['kept']}.")
    return _Round(record, summary["costs"], state.velocity)


def _errors(encrypted: _Round, twin: _Round) -> dict[str, float]:
    errors = {
        key: checked_error(f"a client's {key}", encrypted.of_clients(key), twin.of_clients(key), 1e-3)
        for key in ("norm", "correction", "weight")
    }
    # Relative, since a step of zero would be near the twin's in each of so many parameters.
    largest = np.abs(twin.step).max()
    relative = checked_error("the step", encrypted.step / largest, twin.step / largest, 1e-2)
    return errors | {"step_relative_to_largest": relative}


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
