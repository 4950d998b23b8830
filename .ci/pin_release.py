"""Has a commit make the fixtures in tests/release/VERSION, and stores what it answers about them."""

import argparse
import csv
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from releases import PINNED, Failure, Installation, flags, full_hash, install, read_lines, script

STORED_AT = "/fixtures"
"""Stands for the folder in which the fixtures were made. The tests put their own in its place."""

TABLE = {
    "data.name": "table",
    "data.path": "visits.csv",
    "data.label": "outcome",
    "data.partition": "iid",
    "model.hidden": 8,
    "transport": "inprocess",
    "clients": 4,
}
# Reputations and momentum are state that only the checkpoint carries from round to round.
PLAIN = TABLE | {
    "rounds": 5,
    "encryption.scheme": "none",
    "attack.kind": "label-flip",
    "training.server_momentum": 0.5,
}
PRIVATE = TABLE | {
    "rounds": 4,
    "aggregation.rule": "median",
    "encryption.workers": 0,
    "dp.mechanism": "dp-sgd",
    "dp.epsilon": 3,
    "evaluation.baselines": False,
}
BRIEF = TABLE | {"rounds": 3, "encryption.workers": 0, "evaluation.baselines": False}
NOISE = {"dp.mechanism": "update", "dp.epsilon": 8, "dp.noise_at": "keyholder", "encryption.keyholders": 2}
KILLED = {
    "keyholder-noise": BRIEF | NOISE | {"clients": 6, "model.name": "mlp"},
    "synthetic": BRIEF | {"encryption.scheme": "none", "data.validation": "synthetic"},
    "quadratic": BRIEF | {"clients": 5, "attack.kind": "label-flip"},
}
"""Runs that are killed with round 2 logged, and not checkpointed."""
REPAIRED = BRIEF | {
    "encryption.scheme": "none",
    "model.name": "mlp",
    "attack.kind": "backdoor",
    "repair.backdoor": True,
}
REGRESSION = BRIEF | {
    "task": "regression",
    "data.label": "pulse",
    "encryption.scheme": "none",
    "model.name": "mlp",
    "training.server_optimizer": "adam",
}
SIMULATE = '''\
"""Trains a module of its own into the folder that it is given."""

import sys

import numpy as np
import torch
from torch import nn

import fedveil


def rows(seed):
    y = np.arange(30) % 3
    x = np.random.default_rng(seed).integers(-8, 9, (30, 6)) / 8 + np.eye(6)[y]
    return x.astype(np.float32), y


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
clients = {"north": rows(1), "east": rows(2), "south": rows(3)}
config = {"rounds": 3, "encryption.scheme": "none", "aggregation.rule": "fedavg"}
result = fedveil.simulate(model, clients, rows(4), rows(5), config=config, out=sys.argv[1])
'''
AUDIT = {"clients": 6, "rounds": 4, "model.hidden": 8}
SWEEP = """\
[base]
rounds = 2
clients = 4
model.hidden = 8
encryption.scheme = "none"
attack.kind = "label-flip"

[grid]
"aggregation.rule" = ["median", "oracle", "bulyan"]  # bulyan is impossible with four clients
seed = [0, 1]
protection = [{ dp.mechanism = "none" }, { dp.mechanism = "dp-sgd", dp.epsilon = 3 }]
"""


def write_tables(folder: Path) -> None:
    """Made-up rows with numbers, a category, empty cells and text beyond ASCII."""
    random = np.random.default_rng(0)
    rows = []
    for _ in range(340):
        age, pulse, dose, ward = *random.normal(size=3), random.integers(3)
        risk = age + pulse - dose / 2 + (ward - 1) + random.normal(scale=0.3)
        rows.append(
            [
                round(55 + 12 * age),
                round(75 + 9 * pulse, 1),
                "" if random.random() < 0.05 else round(2 + dose / 2, 2),
                ["east", "north", "süd"][ward],
                ["home", "follow-up", "überwiesen"][np.digitize(risk, [-0.7, 0.7])],
            ]
        )
    heading = ["age", "pulse", "dose", "ward", "outcome"]
    tables = {"visits.csv": [heading, *rows[:300]], "new.csv": [row[:-1] for row in [heading, *rows[300:]]]}
    for name, table in tables.items():
        with (folder / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(table)


def make_fixtures(release: Installation, folder: Path) -> None:
    write_tables(folder)
    (folder / "sweep.toml").write_text(SWEEP)
    release.run("run", *flags(PLAIN), "--out", "finished", work=folder)
    # Round 3 is logged, and not checkpointed.
    release.run(
        "run", *flags(PLAIN), "--out", "interrupted", work=folder, crash=("checkpoint.safetensors", 3)
    )
    # The first client has paid for round 3, and the others have not.
    release.run("run", *flags(PRIVATE), "--out", "private", work=folder, crash=("client-2/privacy.json", 3))
    release.run("sweep", "sweep.toml", "--jobs", 1, "--out", "sweep", work=folder)
    second_round = ("checkpoint.safetensors", 2)
    for name, settings in KILLED.items():
        release.run("run", *flags(settings), "--out", name, work=folder, crash=second_round)
    release.run("run", *flags(REPAIRED), "--out", "repaired", work=folder)
    release.run("run", *flags(REGRESSION), "--out", "regression", work=folder)
    release.run("run", *flags(REGRESSION), "--out", "regression-interrupted", work=folder, crash=second_round)
    (folder / "simulate.py").write_text(SIMULATE)
    release.run("simulate.py", "simulated", work=folder)
    release.run("simulate.py", "simulated-interrupted", work=folder, crash=second_round)


def record_answers(release: Installation, folder: Path) -> dict[str, Any]:
    """Predict and resume in `folder`, which this changes."""
    labels = release.run("predict", "finished", "new.csv", "--counterfactuals", "changes.csv", work=folder)
    release.run("resume", "interrupted", work=folder)
    models = {(folder / run / "model.safetensors").read_bytes() for run in ("finished", "interrupted")}
    if len(models) != 1:
        raise Failure(
            "the release does not resume to the model of its uninterrupted run, as the tests expect."
        )
    release.run("resume", "private", work=folder)
    # The noise is fresh in every run, but who takes part and what it costs them is not.
    spending = [
        {
            name: {key: entry[key] for key in ("status", "epsilon")}
            for name, entry in record["clients"].items()
        }
        for record in read_lines(folder / "private" / "rounds.jsonl")
    ]
    resumed = {}
    for name in KILLED:
        release.run("resume", name, work=folder)
        summary = json.loads((folder / name / "summary.json").read_text())
        resumed[name] = {key: summary[key] for key in ("epsilon", "test_accuracy")}
        resumed[name]["predictions"] = release.run("predict", name, "new.csv", work=folder).splitlines()
    return {
        "resumed": resumed,
        "repaired_predictions": release.run("predict", "repaired", "new.csv", work=folder).splitlines(),
        "regression_predictions": release.run(
            "predict", "regression", "visits.csv", work=folder
        ).splitlines(),
        "predictions": labels.splitlines(),
        "counterfactuals": (folder / "changes.csv").read_text(encoding="utf-8-sig").splitlines(),
        "private_rounds": spending,
        "private_epsilon": json.loads((folder / "private" / "summary.json").read_text())["epsilon"],
    }


def keep(made: Path, kept: Path) -> None:
    """Leave out the reports, which have megabytes of Plotly each, and the name of this machine's folder."""
    shutil.copytree(made, kept, ignore=shutil.ignore_patterns("report.html", "command.*"))
    for path in (path for path in kept.rglob("*") if path.is_file()):
        if path.suffix in (".toml", ".json", ".jsonl"):
            path.write_bytes(path.read_bytes().replace(bytes(made), STORED_AT.encode()))
        if bytes(made.parent) in path.read_bytes():
            raise Failure(f"{path.relative_to(kept)} names a folder of this machine. Have `keep` replace it.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="a commit or tag of this repository")
    parser.add_argument("--name", help="the fixtures' folder, if it is not to be the commit's version")
    arguments = parser.parse_args()
    with script() as work:
        commit = full_hash(arguments.commit)
        release = install(commit, work / "release")
        if (target := PINNED / (arguments.name or release.name)).exists():
            raise Failure(
                f"{release.name} is pinned already, in {target}, and a release's fixtures never change.\n"
                "Give a commit whose pyproject.toml has a new version."
            )
        made, kept = work / "made", work / "kept"
        made.mkdir()
        make_fixtures(release, made)
        keep(made, kept)
        expected = {"commit": commit, **record_answers(release, made)}
        (kept / "expected.json").write_text(json.dumps(expected, indent=1, ensure_ascii=False) + "\n")
        # Last, as it takes the longest by far.
        release.run("audit", *flags(AUDIT), "--out", "audit", work=made)
        keep(made / "audit", kept / "audit")
        shutil.copytree(kept, target)
        print(target)


if __name__ == "__main__":
    main()
