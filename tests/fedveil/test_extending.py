"""The task, rule, model and attack of docs/how-to/extend.md, from a user's own module."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import fedveil
from fedveil_core.storage.files import read_records

PAGE = (Path(__file__).parents[2] / "docs/how-to/extend.md").read_text()
MINE = {
    "aggregation.rule": "mine:NearestHalf",
    "model.name": "mine:wide",
    "attack.kind": "mine:Backwards",
    "rounds": 2,
    "clients": 6,
}


@pytest.fixture(autouse=True)
def _users_folder(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(re.search(r"```python\n(# mine\.py.*?)```", PAGE, re.DOTALL)[1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("mine", None)


@pytest.mark.parametrize(("scheme", "transport"), [("none", "inprocess"), ("ckks", "grpc")])
def test_a_users_rule_model_and_attack_run(scheme, transport):
    result = fedveil.run(
        {**MINE, "encryption.scheme": scheme, "transport": transport, "encryption.workers": 0}
    )
    assert result.summary["parameters"] == 30 * 64 + 64 + 64 * 2 + 2
    for record in read_records(result.folder / "rounds.jsonl"):
        assert sorted(entry["weight"] for entry in record["clients"].values()) == pytest.approx(
            [0] * 3 + [1 / 3] * 3, abs=1e-5
        )
        assert record["clients"]["client-6"]["reason"] == "far from the others"


def test_a_users_task_learns_a_table():
    x = np.random.default_rng(0).normal(size=(400, 2))
    table = np.c_[x, x[:, 0] - x[:, 1]]
    np.savetxt("houses.csv", table, "%.4f", ",", header="size,age,price", comments="")
    data = {"name": "table", "path": "houses.csv", "label": "price"}
    plain = {"encryption.scheme": "none", "transport": "inprocess"}
    result = fedveil.run({"task": "mine:absolute_error", "data": data} | plain)
    assert result.summary["metrics"]["loss"] < np.abs(table[:, 2]).mean() / 3


def test_every_public_name_loads_and_is_documented():
    docs = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").rglob("*.md"))
    for name in fedveil.__all__:
        assert getattr(fedveil, name).__name__ == name
        assert f"fedveil.{name}" in docs
