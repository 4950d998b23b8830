"""One round of default `fbs` on a large model over gRPC: its memory and costs, beside its plaintext twin.

The rows are few and training is one step, so that the time and the memory are the protocol's.
"""

import math
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedveil_bench.experiment import Experiment
from fedveil_bench.speed.runs import Run, beside_twin
from fedveil_server.progress import progress_to

_CLASSES, _ROWS_PER_CLIENT, _SERVER_ROWS = 10, 40, 240
_SETTINGS = {
    "rounds": 1,
    "transport": "grpc",
    "data": {"name": "arrays", "features": "raw", "partition": "iid", "validation_rows": 64},
    "training": {"steps": 1, "batch_size": 16},
    # Each worker takes memory, so their number must not follow the machine's cores.
    "encryption": {"workers": 2},
    "network": {"deadline": 3600},
}


def measure(experiment: Experiment, parameters: int, clients: int, **settings: Any) -> dict[str, Any]:
    """The model is an `mlp` with about as many hidden units as inputs, and at least so many `parameters`."""
    hidden = min(math.isqrt(parameters), 16_384)
    inputs = max(1, math.ceil((parameters - _CLASSES) / hidden) - _CLASSES - 1)
    with tempfile.TemporaryDirectory(prefix="fedveil-") as folder:
        path = _generate_rows(Path(folder) / "rows.npz", _SERVER_ROWS + clients * _ROWS_PER_CLIENT, inputs)
        sizes = {"clients": clients, "data.path": str(path), "model": {"name": "mlp", "hidden": hidden}}
        with progress_to(partial(print, file=sys.stderr, flush=True)):
            return beside_twin(experiment, _SETTINGS, sizes, settings, costs=_costs)


def _costs(run: Run) -> dict[str, Any]:
    """Memory is each process's own peak, so a sum is at least what they took at one time."""
    (record,) = run.records
    peaks = {party: peak / 2**30 for party, peak in record["peak_memory"].items()}
    memory = {
        "server_and_workers": peaks["server"] + peaks.get("workers", 0),
        **{party: peaks[party] for party in ("server", "workers", "keyholder") if party in peaks},
        "one_client": max(peaks[name] for name in record["clients"]),
    }
    return {"peak_gib": memory, "wall_seconds": record["wall_seconds"], **run.costs()}


def _generate_rows(path: Path, rows: int, inputs: int) -> Path:
    """A noisy pattern for each class."""
    random, labels = np.random.default_rng(0), np.arange(rows) % _CLASSES
    x = random.normal(size=(_CLASSES, inputs))[labels] + random.normal(size=(rows, inputs))
    np.savez(path, x=x.astype(np.float32), y=labels)
    return path
