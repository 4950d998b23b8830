"""What a round of encrypted `fbs` to first order costs, beside things that one might run instead.

Each side is a real run in this process, with every check on. Its time is the CPU time of all parties.
"""

import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from fedveil_bench.experiment import Experiment
from fedveil_bench.speed.first_release import as_first_release
from fedveil_bench.speed.measuring import checked_error, fastest_of_each
from fedveil_core.arrays import Floats
from fedveil_core.config import Config, build_config
from fedveil_core.errors import FedveilError
from fedveil_core.storage.files import read_records
from fedveil_server.checkpoint import ROUNDS
from fedveil_server.rules.shields import Shields

Settings = Mapping[str, Any]

# The second round is measured. The first makes the keys, which then serve 50 rounds, and warms the caches.
_BASE = {
    "rounds": 2,
    "clients": 10,
    "transport": "inprocess",
    "encryption": {"workers": 0},
    "planes": {"evaluation": "first-order"},
    "evaluation": {"baselines": False, "local_accuracy": False, "every": 2},
}
_FEDAVG, _PLAIN = {"aggregation.rule": "fedavg"}, {"encryption.scheme": "none"}
_IMAGES_PER_CLIENT, _BATCH = 5000, 32


class WithoutAgreement(Shields):
    """`fbs` without its defence against informed attackers, to show what that costs."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._compares_clients = False


_UNDEFENDED = {"aggregation.rule": f"{__name__}:WithoutAgreement"}


def measure(experiment: Experiment, cifar: Path | None = None) -> dict[str, Any]:
    """`ratio` is the first release's average over our `fbs`. Without `cifar`, images are generated."""
    large = against_encrypted_average(experiment)
    return {
        "ratio": 1 / large["fbs_over_first_release_fedavg"],
        "mlp": large,
        "cifar_cnn": against_plaintext(experiment, cifar),
        "quadratic": against_exact(experiment),
    }


def against_encrypted_average(experiment: Experiment, turns: int = 3, **settings: Any) -> dict[str, Any]:
    """An MLP of 249,985 parameters. It trains in little time, so the protocol decides the ratio."""
    model = {
        "data": {"name": "digits", "partition": "iid"},
        "model": {"name": "mlp", "hidden": 3333},
    } | settings

    def first_release() -> dict[str, Any]:
        with as_first_release():
            return _round(experiment, model, _FEDAVG)

    ours, theirs, average, undefended = fastest_of_each(
        lambda: _checked_round(experiment, model),
        first_release,
        lambda: _round(experiment, model, _FEDAVG),
        lambda: _round(experiment, model, _UNDEFENDED),
        turns=turns,
    )
    return {
        "fbs_over_first_release_fedavg": ours["seconds"] / theirs["seconds"],
        "fbs_over_fedavg": ours["seconds"] / average["seconds"],
        "fbs_over_without_agreement": ours["seconds"] / undefended["seconds"],
        **_sides(fbs=ours, first_release_fedavg=theirs, fedavg=average, without_agreement=undefended),
    }


def against_plaintext(
    experiment: Experiment, cifar: Path | None, images: int = _IMAGES_PER_CLIENT, **settings: Any
) -> dict[str, Any]:
    """The model of the preset `cifar-cnn`, and one epoch. Here the first round is measured, keys and all."""
    with ExitStack() as stack:
        path = cifar or _generate_cifar(Path(stack.enter_context(tempfile.TemporaryDirectory())), images)
        model = {
            "rounds": 1,
            "data": {"name": "cifar10", "path": str(path), "partition": "iid", "validation_rows": 300},
            "model": {"name": "relu-cnn"},
            "training": {"steps": -(-images // _BATCH), "batch_size": _BATCH},
        } | settings
        ours, plain = _checked_round(experiment, model), _round(experiment, model, _FEDAVG, _PLAIN)
    return {
        "images": "CIFAR-10" if cifar else "generated, in the shape of CIFAR-10",
        "fbs_over_plaintext_fedavg": ours["seconds"] / plain["seconds"],
        "traffic_over_plaintext": ours["megabytes"] / plain["megabytes"],
        **_sides(fbs=ours, plaintext_fedavg=plain),
    }


def against_exact(experiment: Experiment, **settings: Any) -> dict[str, Any]:
    """The default `quadratic` model with its generator."""
    ours = _checked_round(experiment, settings)
    exact = _checked_round(experiment, settings | {"planes.evaluation": "exact"})
    return {
        "first_order_over_exact": ours["seconds"] / exact["seconds"],
        "traffic_over_exact": ours["megabytes"] / exact["megabytes"],
        **_sides(first_order=ours, exact=exact),
    }


def _checked_round(experiment: Experiment, settings: Settings) -> dict[str, Any]:
    """The twin is compared in the first round, after which a ReLU's kink can part the two runs."""
    ours, twin = _round(experiment, settings), _round(experiment, settings, _PLAIN, {"rounds": 1})
    return ours | {
        "error": checked_error("an encrypted weight or score", ours["scores"], twin["scores"], 1e-2)
    }


def _round(experiment: Experiment, *settings: Settings) -> dict[str, Any]:
    config = build_config(_BASE, *settings)
    print(f"{config.model.name}, {config.aggregation.rule}, {config.encryption.scheme}", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="fedveil-") as folder:
        parameters = experiment(config, Path(folder))["parameters"]
        records = read_records(Path(folder) / ROUNDS)
    for record in records:
        if record["kept"] or any(entry["status"] != "ok" for entry in record["clients"].values()):
            raise FedveilError(
                "a client was missing or the model was kept, so this run's time means nothing."
            )
    phases: Counter[str] = Counter()
    for party in records[-1]["cpu_seconds"].values():
        phases.update(party)
    return {
        "parameters": parameters,
        "seconds": sum(phases.values()),
        "phase_seconds": dict(phases),
        "megabytes": sum(records[-1]["bytes"].values()) / 1e6,
        "key_megabytes": records[0]["key_bytes"] / 1e6,
        "scores": _scores(records[0]["clients"]),
    }


def _scores(clients: Mapping[str, Any]) -> Floats:
    return np.array([[entry["weight"], *entry["scores"].values()] for entry in clients.values()])


def _sides(**rounds: Mapping[str, Any]) -> dict[str, Any]:
    return {name: {key: each[key] for key in each if key != "scores"} for name, each in rounds.items()}


def _generate_cifar(folder: Path, images: int) -> Path:
    """Files in CIFAR-10's binary format: a noisy pattern for each class. Time does not depend on pixels."""
    random = np.random.default_rng(0)
    patterns = (
        random.integers(128, size=(10, 3, 4, 4), dtype=np.uint8).repeat(8, 2).repeat(8, 3).reshape(10, -1)
    )
    counts = {f"data_batch_{number}": 2 * images for number in range(1, 6)} | {"test_batch": 200}
    for name, count in counts.items():
        labels = random.integers(10, size=count, dtype=np.uint8)
        pixels = patterns[labels] + random.integers(128, size=(count, patterns.shape[1]), dtype=np.uint8)
        np.column_stack([labels, pixels]).tofile(folder / f"{name}.bin")
    return folder
