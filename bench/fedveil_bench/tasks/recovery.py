"""Runs each problem under `fedavg`, `fbs` and the oracle."""

import json
import math
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from fedveil_bench.tasks.problems import PROBLEMS
from fedveil_core.errors import InputError
from fedveil_core.storage.files import append_record, read_records, require_format
from fedveil_core.storage.folders import claim_folder

FORMAT = 1
RUNS = "runs.jsonl"
_ATTACKS = ("shuffled-targets", "inverted-gradient")
_PLAIN = {"encryption.scheme": "none"}
_FEDAVG, _ORACLE = (_PLAIN | {"aggregation.rule": rule} for rule in ("fedavg", "oracle"))

Simulate = Callable[..., Any]
Keys = dict[str, Any]


def measure(
    simulate: Simulate, out: Path, seeds: Sequence[int], only: Sequence[str] | None, *, plaintext: bool
) -> dict[str, Any]:
    """Two of seven clients attack. `fbs` is encrypted unless `plaintext`, and the other rules never are."""
    if not set(only or ()) <= PROBLEMS.keys():
        raise InputError(f"--only takes {', '.join(PROBLEMS)}.")
    shields = {"aggregation.rule": "fbs"} | (_PLAIN if plaintext else {})
    with claim_folder(out):
        runs = _Runs(simulate, out / RUNS, seeds)
        return {name: _recovery(runs, name, shields) for name in only or PROBLEMS}


class _Runs:
    """Keeps each run's outcome in a file, so that the command resumes."""

    def __init__(self, simulate: Simulate, path: Path, seeds: Sequence[int]) -> None:
        self._simulate, self._path, self._seeds = simulate, path, seeds
        self._done = {}
        for record in read_records(path):
            require_format(record.get("format"), FORMAT, path)
            self._done[record["run"]] = record["outcome"]

    def mean(self, name: str, rule: Keys, attack: str, measure: str) -> float:
        """Over the seeds. It is NaN if a run diverged."""
        keys = rule | ({} if attack == "none" else {"attack.kind": attack, "attack.clients": 2})
        found = [self._outcome(name, seed, keys)[measure] for seed in self._seeds]
        return math.nan if None in found else fmean(found)

    def _outcome(self, name: str, seed: int, keys: Keys) -> dict[str, Any]:
        if (run := json.dumps([name, seed, keys], sort_keys=True)) not in self._done:
            print(f"running {run}", file=sys.stderr)
            torch.set_num_threads(1)
            torch.manual_seed(seed)
            problem = PROBLEMS[name][0](seed)
            problem["config"] |= keys | {"seed": seed}
            with tempfile.TemporaryDirectory() as folder:
                summary = self._simulate(**problem, out=folder).summary
            self._done[run] = summary["metrics"] | {"attacker_weight": summary["attacker_weight_share"]}
            append_record(self._path, {"format": FORMAT, "run": run, "outcome": self._done[run]})
        return self._done[run]


def _recovery(runs: _Runs, name: str, shields: Keys) -> dict[str, Any]:
    def under(attack: str, measure: str) -> dict[str, float]:
        plain, own = (runs.mean(name, rule, attack, measure) for rule in (_FEDAVG, shields))
        if attack == "none":
            return {"fedavg": plain, "fbs": own, "difference": own / plain - 1}
        # The oracle leaves the attackers out, so one run serves for both attacks.
        oracle = runs.mean(name, _ORACLE, _ATTACKS[-1], measure)
        recovered = (plain - own) / (plain - oracle or math.nan)
        return {"oracle": oracle, "fedavg": plain, "fbs": own, "recovered": recovered}

    result: dict[str, Any] = {
        attack: {measure: under(attack, measure) for measure in ("loss", PROBLEMS[name][1])}
        for attack in ("none", *_ATTACKS)
    }
    for attack in _ATTACKS:
        result[attack]["attacker_weight"] = runs.mean(name, shields, attack, "attacker_weight")
    return result
