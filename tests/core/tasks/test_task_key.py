"""The `task` key: tables and arrays without code, a user's task, `predict`, sweeps and deployments."""

import csv
import sys

import numpy as np
import pytest
import torch
from sklearn.metrics import r2_score, roc_auc_score
from typer.testing import CliRunner

import fedveil
from fedveil._cli.app import app
from fedveil._parties.private_files import load_rows, save_rows
from fedveil._run.predict import load_predictor
from fedveil_core.data.items import held_items
from support.parties import make_kits, results, start

QUICK = {"clients": 3, "rounds": 6, "transport": "inprocess", "encryption.scheme": "none"}
TASK = """
class Quantile:
    def loss(self, model, batch):
        error = batch[1] - model(batch[0])[:, 0]
        return (0.9 * error).maximum(-0.1 * error)

    def metrics(self, model, batches):
        below = [(y <= model(x)[:, 0]).float() for x, y in batches]
        return {"coverage": sum(map(sum, below)) / sum(map(len, below))}
"""


@pytest.fixture
def table(tmp_path):
    a, b = np.random.default_rng(0).normal(size=(2, 400))
    columns = {
        "a": a,
        "b": b,
        "price": 3e5 + 5e4 * (a - b),
        "wet": np.where(a > 0, "yes", "no"),
        "hot": 1 * (b > 0),
    }
    with open(path := tmp_path / "rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return {"data.name": "table", "data.path": str(path)}, columns


@pytest.fixture
def quantile(tmp_path, monkeypatch):
    (tmp_path / "quantile_task.py").write_text(TASK)
    monkeypatch.syspath_prepend(tmp_path)
    yield "quantile_task:Quantile"
    sys.modules.pop("quantile_task", None)


def predicted(folder, path, *, probabilities=False):
    predictor = load_predictor(folder)
    write = predictor.probability_table if probabilities else predictor.label_lines
    return write(predictor.read(path)).splitlines()


def test_a_numeric_target_is_learnt_and_predicted_in_its_own_units(table, tmp_path):
    keys, columns = table
    config = QUICK | keys | {"task": "regression", "data.label": "price"}

    result = fedveil.run(config, out=tmp_path / "run")

    found = np.array(predicted(result.folder, tmp_path / "rows.csv"), float)
    assert r2_score(columns["price"], found) > 0.9
    rmse = np.sqrt(np.mean((found - columns["price"]) ** 2))
    assert result.summary["metrics"]["rmse"] == pytest.approx(rmse, rel=0.5)


def test_several_label_columns_are_learnt_and_none_is_a_feature(table, tmp_path):
    keys, columns = table
    config = QUICK | keys | {"task": "multi-label", "data.label": ["wet", "hot"], "data.ignore": ["price"]}

    result = fedveil.run(config, out=tmp_path / "run")

    header, *lines = predicted(result.folder, tmp_path / "rows.csv", probabilities=True)
    truth = np.column_stack([columns["wet"] == "yes", columns["hot"]])
    assert header == "wet,hot"
    assert roc_auc_score(truth, np.loadtxt(lines, delimiter=",")) > 0.95
    assert result.summary["metrics"]["auc"] > 0.95
    assert load_predictor(result.folder).schema.columns == ["a", "b"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.label": "price"}, 'task = "regression"'),
        ({"data.label": ["wet", "hot"]}, 'task = "multi-label"'),
        ({"task": "multi-label", "data.label": ["wet", "price"]}, 'row 2, column "price"'),
        ({"task": "regression", "data.label": "price", "data.partition": "dirichlet"}, "classification only"),
    ],
)
def test_a_table_that_does_not_fit_its_task_is_refused(table, keys, message, tmp_path):
    with pytest.raises(fedveil.InputError, match=message):
        fedveil.run(QUICK | table[0] | keys, out=tmp_path / "run")


def test_a_sweep_reports_a_users_own_metrics(table, quantile, tmp_path):
    settings = QUICK | table[0] | {"task": quantile, "data.label": "a", "data.ignore": ["price"], "rounds": 2}
    base = "".join(f'"{key}" = {value!r}\n' for key, value in settings.items())
    (tmp_path / "sweep.toml").write_text(f'[base]\n{base}[grid]\n"aggregation.rule" = ["oracle", "fbs"]\n')

    done = CliRunner().invoke(
        app, ["sweep", str(tmp_path / "sweep.toml"), "--out", str(tmp_path / "out"), "--jobs", "1"]
    )

    assert done.exit_code == 0, done.output
    with open(tmp_path / "out/summary.csv") as file:
        oracle, shields = csv.DictReader(file)
    gap = float(shields["loss_mean"]) - float(oracle["loss_mean"])
    assert float(shields["loss_oracle_gap_mean"]) == pytest.approx(gap)
    assert 0 < float(shields["metric.coverage_mean"]) <= 1
    assert "coverage" in (tmp_path / "out/report.html").read_text()


def test_a_kit_stores_rows_of_any_form_without_pickling(tmp_path):
    items = [({"ids": [1, 2], "image": torch.ones(2, 3).bfloat16(), "tuple": "é"}, np.arange(3)), (None, 0.5)]
    save_rows(tmp_path / "rows", held_items(items))

    (inputs, targets), second = np.asarray(load_rows(tmp_path / "rows").x)

    assert (inputs["ids"], inputs["tuple"], targets.tolist(), second) == ([1, 2], "é", [0, 1, 2], (None, 0.5))
    torch.testing.assert_close(inputs["image"], items[0][0]["image"])


def test_a_deployed_site_trains_on_its_own_loss_and_logs_its_own_metrics(table, tmp_path, caplog):
    keys, columns = table
    data = keys | {"data.label": "price", "data.partition": "cluster"}
    settings = {"task": "regression", "clients": 1, "rounds": 3, "encryption.scheme": "none"}
    kits = make_kits(tmp_path / "kits", data | settings | {"aggregation.rule": "fedavg"})

    def too_high(model, batch):
        return (model(batch[0]) - (batch[1] + 1)) ** 2

    def metrics(model, batches):
        return {"own rows": sum(len(y) for _, y in batches)}

    server = start(kits, "server")
    with caplog.at_level("INFO"):
        fedveil.join(kits / "client-1", data=keys["data.path"], loss=too_high, metrics=metrics)
    results(server)

    found = np.array(predicted(kits / "server/run", keys["data.path"]), float)
    assert np.mean(found - columns["price"]) == pytest.approx(columns["price"].std(), rel=0.3)
    assert "'own rows': 400" in caplog.text
