"""Speed benchmarks. Each times fedveil and a peer in one run, and checks both answers."""

import pkgutil
import platform
from typing import Any

from threadpoolctl import threadpool_limits

from fedveil_bench.experiment import Experiment
from fedveil_core.config.section import nearest
from fedveil_core.errors import InputError
from fedveil_core.parallel.local import usable_cores

FORMAT = 2
_BENCHMARKS = {
    "encrypted-eval": "encrypted_eval:measure",
    "encrypted-sum": "encrypted_aggregation:measure_sum",
    "encrypted-bulyan": "encrypted_aggregation:measure_bulyan",
    "rules": "rules:measure",
    "scale": "scale:measure",
    "large-model": "large_model:measure",
    "cost-model": "cost_model:measure",
}


def run_benchmark(name: str, experiment: Experiment) -> dict[str, Any]:
    """Where there is a peer, `ratio` in the result is its time over ours."""
    if name not in (names := list(_BENCHMARKS)):
        listed = f"Benchmarks: {', '.join(names)}."
        raise InputError(f'there is no benchmark "{name}".{nearest(name, names)}\n{listed}')
    measure = pkgutil.resolve_name(f"{__name__}.{_BENCHMARKS[name]}")
    with threadpool_limits(1):
        result = measure(experiment) if name in ("scale", "large-model") else measure()
    machine = f"{platform.machine()}, {usable_cores()} cores"
    return {"name": name, **result, "machine": machine, "format": FORMAT}
