"""Fits the unit costs of an encrypted round on small rounds, checks them on larger ones, and projects.

It covers the rules without planes. There is no peer: the model takes its place, and `ratio` is
predicted over measured time in the check where they differ most.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import nnls

from fedveil_bench.speed.encrypted_aggregation import timed_round
from fedveil_bench.speed.measuring import fastest_of_each
from fedveil_crypto.ckks.parameters import ONE_PRODUCT
from fedveil_server.backends.ckks.cohort import DISTANCE_GROUP

Steps = dict[str, dict[str, float]]
"""Counts or costs, by a round's step and then by unit of work."""

_TIMERS = {
    "upload": "upload_seconds",
    "admission": "admission_seconds",
    "distances": "distance_seconds",
    "sum": "opening_seconds",
    "statistic": "opening_seconds",
}


@dataclass(frozen=True)
class Round:
    """A round of `fedavg`, or of `bulyan` with the largest tolerance that the clients allow."""

    rule: str
    clients: int
    parameters: int

    def __str__(self) -> str:
        return f"{self.rule}_{self.clients}x{self.parameters}"

    @property
    def tolerate(self) -> int:
        return (self.clients - 3) // 4

    @property
    def ciphertexts(self) -> int:
        return math.ceil(self.parameters / ONE_PRODUCT.degree)

    def work(self) -> Steps:
        n, each, total = self.clients, self.ciphertexts, self.clients * self.ciphertexts
        steps: Steps = {"upload": {"ciphertext": total}, "admission": {"ciphertext": total, "client": n}}
        if self.rule == "fedavg":
            return steps | {"sum": {"ciphertext": total, "output": each}}
        pairs, chosen = math.comb(n, 2), n - 2 * self.tolerate
        loads = n * math.ceil(n / DISTANCE_GROUP) * each
        return steps | {
            "distances": {"load": loads, "product": pairs * each, "pair": pairs},
            "statistic": {"output": chosen * each, "pick": (chosen - 1) ** 2 * each},
        }

    def run(self) -> dict[str, Any]:
        updates = np.random.default_rng(0).normal(0, 0.01, (self.clients, self.parameters))
        return timed_round(updates, self.rule, self.tolerate, [_TIMERS[step] for step in self.work()])


_RULES = ("fedavg", "bulyan")
_FITTED = [Round(*case) for case in itertools.product(_RULES, (3, 7, 15), (16_000, 80_000))]
_CHECKED = [
    Round("fedavg", 64, 100_000),
    Round("fedavg", 8, 1_000_000),
    Round("bulyan", 39, 40_000),
    Round("bulyan", 11, 400_000),
]
_LARGE = ((10, 10_000_000), (1000, 100_000), (1000, 10_000_000))
_PROJECTED = [Round(rule, clients, parameters) for rule in _RULES for clients, parameters in _LARGE]


def measure(fitted: Sequence[Round] = _FITTED, checked: Sequence[Round] = _CHECKED) -> dict[str, Any]:
    rounds = [*fitted, *checked]
    runs = dict(zip(rounds, fastest_of_each(*(each.run for each in rounds)), strict=True))
    costs = fit({each: runs[each] for each in fitted})
    size = float(np.mean([run["upload_bytes"] / each.ciphertexts for each, run in runs.items()]))
    checks = {}
    for each in checked:
        measured, predicted = runs[each]["seconds"], predict(each, costs)
        checks[str(each)] = {"seconds": measured, "predicted": predicted, "ratio": predicted / measured}
    projected = {
        str(each): {"seconds": predict(each, costs), "upload_bytes": each.clients * each.ciphertexts * size}
        for each in _PROJECTED
    }
    return {
        "ratio": max((check["ratio"] for check in checks.values()), key=lambda ratio: abs(math.log(ratio))),
        "unit_seconds": costs,
        "ciphertext_bytes": size,
        "checked": checks,
        "projected": projected,
    }


def fit(runs: dict[Round, dict[str, Any]]) -> Steps:
    """The unit costs, none negative, with the least squared relative error."""
    costs: Steps = {}
    for step, timer in _TIMERS.items():
        cases = [(each.work()[step], run[timer]) for each, run in runs.items() if step in each.work()]
        shares = np.array([np.array([*work.values()]) / seconds for work, seconds in cases])
        costs[step] = dict(zip(cases[0][0], nnls(shares, np.ones(len(cases)))[0].tolist(), strict=True))
    return costs


def predict(planned: Round, costs: Steps) -> float:
    """CPU seconds of all parties."""
    steps = planned.work()
    return sum(count * costs[step][unit] for step in steps for unit, count in steps[step].items())
