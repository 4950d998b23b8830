"""What a whole round of default `fbs` costs, beside things that one might run instead.

Each side is a real run in this process, with every check on. Its time is the CPU time of all parties.
"""

from typing import Any

import numpy as np

from fedveil_bench.experiment import Experiment
from fedveil_bench.speed.runs import MILLION, Settings, beside_twin
from fedveil_bench.speed.tenseal_average import bare_averages


def measure(experiment: Experiment) -> dict[str, Any]:
    """`ratio` is TenSEAL's fastest average over our round."""
    mlp = against_bare_average(experiment, MILLION | {"rounds": 3})
    quadratic = {
        "first_order": beside_twin(experiment, {"rounds": 5}),
        "exact": beside_twin(experiment, {"planes.evaluation": "exact"}),
    }
    return {"ratio": 1 / max(mlp["cpu_over"].values()), "mlp": mlp, "quadratic": quadratic}


def against_bare_average(experiment: Experiment, settings: Settings) -> dict[str, Any]:
    """TenSEAL's time has no training in it, and ours has."""
    result = beside_twin(experiment, settings)
    peers = bare_averages(np.random.default_rng(0).normal(0, 0.01, (result["clients"], result["parameters"])))
    multiples = {name: result["encrypted"]["seconds"] / peer["seconds"] for name, peer in peers.items()}
    return {"cpu_over": multiples, **result, **peers}
