"""Prints the tables of "A rare class at one site" in docs/reference/robustness.md."""

import tempfile
from typing import Any

import numpy as np
import torch
from torch import nn

import fedveil
from fedveil_core.arrays import Floats
from fedveil_core.storage.files import read_records

SEEDS, SITES, ROWS, FEATURES = range(10, 13), 8, 400, 16
SHARES = {"95:5": [0.95, 0.05], "40:30:26:4": [0.4, 0.3, 0.26, 0.04]}
ATTACKS = ("label-flip", "inverted-loss", "noise", "inverted-gradient", "scale", "ipm", "alie")
EVALUATIONS = {
    "exact, generator": {"planes.evaluation": "exact", "model.generator": True},
    "first-order": {"planes.evaluation": "first-order"},
}


def run(shares: list[float], seed: int, keys: dict[str, Any], *, one_holder: bool = True) -> Floats:
    """The last class's recall, the AUC, the first site's weight over its fair share, and the attackers'."""
    random = np.random.default_rng(seed)
    centres = random.normal(size=(len(shares), FEATURES)) / 2
    centres -= shares @ centres

    def table(count: int) -> tuple[Any, Any]:
        y = random.permutation(np.repeat(range(len(shares)), np.rint(np.multiply(shares, count)).astype(int)))
        return (centres[y] + random.normal(size=(len(y), FEATURES))).astype(np.float32), y

    (x, y), validation, test = table(SITES * ROWS), table(300), table(4000)
    rare = np.flatnonzero(y == len(shares) - 1)
    first = np.isin(np.arange(len(y)), rare[: int(0.95 * len(rare) * one_holder)])
    sites = [(x[at], y[at]) for at in np.split(np.argsort(~first, kind="stable"), SITES)]
    sites += [table(ROWS) for _ in range(2 * ("attack.kind" in keys))]
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, len(shares)))
    config = {"seed": seed, "rounds": 20, "encryption.scheme": "none", "attack.clients": 2} | keys
    with tempfile.TemporaryDirectory() as folder:
        result = fedveil.simulate(model, sites, validation, test, config=config, out=folder)
        records = read_records(result.folder / "rounds.jsonl")
    weights = np.mean([[entry["weight"] for entry in each["clients"].values()] for each in records], axis=0)
    metrics = result.summary["metrics"]
    recall = metrics["recall"][str(len(shares) - 1)]
    return np.array([recall, metrics["auc"], weights[0] * SITES, weights[SITES:].sum()])


def show(title: str, shares: list[float], keys: dict[str, Any], *, one_holder: bool = True) -> None:
    runs = np.array([run(shares, seed, keys, one_holder=one_holder) for seed in SEEDS])
    recall, auc, weight, attackers = runs.mean(axis=0)
    print(
        f"{title}: recall {recall:.0%}, AUC {auc:.3f}, site's weight {weight:.2f}, "
        f"attackers' weight {attackers:.0%} (at most {runs[:, -1].max():.0%})",
        flush=True,
    )


if __name__ == "__main__":
    for name, shares in SHARES.items():
        for weights in ("none", "balanced"):
            title, keys = f"{name}, class weights {weights}", {"training.class_weights": weights}
            show(f"{title}, fedavg", shares, keys | {"aggregation.rule": "fedavg"})
            for evaluation, planes in EVALUATIONS.items():
                show(f"{title}, fbs, {evaluation}", shares, keys | planes)
    weighted = EVALUATIONS["first-order"] | {"training.class_weights": "balanced"}
    for one_holder in (True, False):
        for attack in ("", *ATTACKS):
            attacked = weighted | ({"attack.kind": attack} if attack else {})
            title = f"{'one holder' if one_holder else 'spread evenly'}, {attack or 'no attack'}"
            show(title, SHARES["95:5"], attacked, one_holder=one_holder)
