"""Speed benchmarks. Each times fedveil and a peer in one run, and checks both answers."""

import importlib
import platform
from typing import Any

from threadpoolctl import threadpool_limits

from fedveil_bench.experiment import Experiment
from fedveil_core.config.section import nearest
from fedveil_core.errors import InputError
from fedveil_core.parallel.local import usable_cores

FORMAT = 2
NAMES = ("encrypted-eval", "encrypted-sum", "encrypted-bulyan", "rules", "scale", "cost-model")


def run_benchmark(name: str, experiment: Experiment) -> dict[str, Any]:
    """Where there is a peer, `ratio` in the result is its time over ours."""
    if name not in NAMES:
        raise InputError(
            f'there is no benchmark "{name}".{nearest(name, NAMES)}\nBenchmarks: {", ".join(NAMES)}.'
        )
    measure = importlib.import_module(f"{__name__}.{name.replace('-', '_')}").measure
    with threadpool_limits(1):
        result = measure(experiment) if name == "scale" else measure()
    return {
        "name": name,
        **result,
        "machine": f"{platform.machine()}, {usable_cores()} cores",
        "format": FORMAT,
    }
