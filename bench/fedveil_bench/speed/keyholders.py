"""What verifying key holders cost, beside the one default holder that takes the server on trust.

Each side is a whole run in this process, keys included. Its time is the CPU time of all parties.
"""

import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedveil_bench.experiment import Experiment, Observer
from fedveil_bench.speed.measuring import checked_error
from fedveil_core.arrays import Floats
from fedveil_core.config import build_config
from fedveil_core.errors import FedveilError
from fedveil_core.storage.files import read_records
from fedveil_server.checkpoint import ROUNDS

Settings = Mapping[str, Any]

CNN = {
    "rounds": 10,
    "clients": 6,
    "data": {"name": "digits", "partition": "dirichlet", "alpha": 1.0, "validation_rows": 50},
    "model": {"name": "relu-cnn", "generator": True, "hidden": 128},
    "training": {"steps": 12},
    "planes": {"evaluation": "first-order"},
    "attack": {"kind": "label-flip", "clients": 1},
}
"""The preset `cnn`, for half of its rounds."""
_MLP = {
    "rounds": 2,
    "clients": 4,
    "data": {"name": "digits", "partition": "iid"},
    "model": {"name": "mlp", "hidden": 3333},
}
_QUADRATIC = {"rounds": 3, "aggregation.rule": "fedavg"}
_BASE = {
    "transport": "inprocess",
    "encryption": {"workers": 0},
    "evaluation": {"baselines": False, "local_accuracy": False, "every": 100},
}
_TOLERANCE = 1e-4


def measure(experiment: Experiment) -> dict[str, Any]:
    """`ratio` is the default holder's time over that of three verifying ones, for the CNN."""
    cnn = compare(experiment, CNN)
    return {
        "ratio": 1 / cnn["verifying_3"]["cpu_over_default"],
        "cnn": cnn,
        "mlp": compare(experiment, _MLP),
        "quadratic": compare(experiment, _QUADRATIC),
    }


def compare(
    experiment: Experiment, settings: Settings, counts: Sequence[int] = (1, 2, 3, 5)
) -> dict[str, Any]:
    """Run one federation, of two rounds or more, with the default holder and with each of `counts`.

    The models are compared after the first round, since a ReLU's kink can part any two runs later.
    """
    # Or the first side would pay for what torch loads on first use.
    _run(experiment, settings, {"rounds": 2, "encryption.scheme": "none"})
    default, expected = _run(experiment, settings)
    sides = {"default": default}
    for count in counts:
        side, model = _run(experiment, settings, {"encryption": {"keyholders": count, "verify": True}})
        sides[f"verifying_{count}"] = {
            "cpu_over_default": side["seconds"] / default["seconds"],
            "cpu_over_default_without_keys": _besides_keys(side) / _besides_keys(default),
            "traffic_over_default": side["megabytes"] / default["megabytes"],
            "error": checked_error(f"the model under {count} verifying holders", model, expected, _TOLERANCE),
        } | side
    return {"parameters": len(expected), **sides}


class _SecondModel(Observer):
    model: Floats

    def update(self, client: str, round_number: int, model: Floats, update: Floats) -> None:
        if round_number == 2:
            self.model = model


def _run(experiment: Experiment, *settings: Settings) -> tuple[dict[str, Any], Floats]:
    """The run's costs, and its model after one round."""
    config, seen = build_config(_BASE, *settings), _SecondModel()
    holders = f"{len(config.keyholder_names)} verifying" if config.verified else "the default holder"
    holders = holders if config.encrypted else "warming up"
    print(f"{config.model.name}, {config.aggregation.rule}, {holders}", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="fedveil-") as folder:
        costs = experiment(config, Path(folder), None, seen)["costs"]
        records = read_records(Path(folder) / ROUNDS)
    for record in records:
        if record["kept"] or any(entry["status"] != "ok" for entry in record["clients"].values()):
            raise FedveilError(
                "a client was missing or the model was kept, so this run's time means nothing."
            )
    return {
        "seconds": costs["total_cpu_seconds"],
        "key_seconds": costs["keys"]["cpu_seconds"],
        "party_seconds": {role: sum(phases.values()) for role, phases in costs["cpu_seconds"].items()},
        "megabytes": sum(costs["bytes"].values()) / 1e6,
        "key_megabytes": costs["keys"]["bytes"] / 1e6,
    }, seen.model


def _besides_keys(side: Mapping[str, Any]) -> float:
    return float(side["seconds"] - side["key_seconds"])
