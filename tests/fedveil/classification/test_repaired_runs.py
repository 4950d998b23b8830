"""`repair.backdoor` in a run, a resumed run, `simulate` and a deployment."""

import csv
import re
import shutil

import pytest
import safetensors.numpy
import torch
from safetensors.torch import load_file
from torch import nn

import fedveil
from fedveil._report import write_report
from fedveil._run.predict import load_predictor
from fedveil._run.run_folder import MODEL, TRIGGER, UNREPAIRED
from fedveil_bench.sweep.grid import Cell
from fedveil_bench.sweep.results import write_results
from fedveil_bench.sweep.runner import CELLS
from fedveil_core.config import build_config
from fedveil_core.data.scenario import load_scenario
from fedveil_core.errors import InputError
from fedveil_core.storage.files import append_record
from support.own_models import mlp, simulate
from support.parties import make_kits, results, start
from support.sabotage import SMALL

ATTACKED = SMALL | {"transport": "inprocess", "rounds": 8, "model.name": "mlp", "attack.kind": "backdoor"}
REPAIR = {"repair.backdoor": True}


@pytest.fixture(scope="module")
def repaired(tmp_path_factory):
    return fedveil.run(ATTACKED | REPAIR, out=tmp_path_factory.mktemp("repaired"))


def test_the_model_of_the_same_run_without_repair_is_kept_and_measured(repaired, tmp_path):
    plain, repair = fedveil.run(ATTACKED, out=tmp_path), repaired.summary["repair"]
    assert (repaired.folder / UNREPAIRED).read_bytes() == (plain.folder / MODEL).read_bytes()
    assert repair["test_accuracy_before"] == plain.summary["test_accuracy"]
    assert repair["backdoor_success_before"] == plain.summary["backdoor_success"]
    assert repaired.summary["backdoor_success"] < repair["backdoor_success_before"]
    assert "repair" not in plain.summary and not (plain.folder / UNREPAIRED).exists()
    assert "proves nothing" not in (plain.folder / "report.html").read_text()


def test_predict_the_result_and_the_summary_have_the_repaired_model(repaired):
    network, summary = load_predictor(repaired.folder).network, repaired.summary
    torch.testing.assert_close(network.predictor.state_dict(), repaired.model.state_dict())
    assert not torch.equal(
        repaired.model[1].weight, load_file(repaired.folder / UNREPAIRED)["predictor.1.weight"]
    )
    accuracy = network.accuracy(load_scenario(build_config(ATTACKED)).test)
    assert accuracy == summary["test_accuracy"] == summary["metrics"]["accuracy"]
    assert accuracy == summary["repair"]["test_accuracy_after"]


def test_a_run_that_stopped_in_its_repair_resumes_to_the_same_model(repaired, tmp_path):
    folder = shutil.copytree(repaired.folder, tmp_path / "run")
    (folder / "summary.json").unlink()
    assert fedveil.resume(folder).summary["repair"] == repaired.summary["repair"]
    for name in (MODEL, UNREPAIRED):
        assert (folder / name).read_bytes() == (repaired.folder / name).read_bytes()


def test_the_report_names_the_triggers_features_and_refuses_a_newer_format(repaired, tmp_path):
    page = (repaired.folder / "report.html").read_text()
    trigger = safetensors.numpy.load_file(repaired.folder / TRIGGER)
    strongest = load_predictor(repaired.folder).schema.feature_names[trigger["mask"].argmax()]
    headline = page[page.index("Test accuracy") : page.index("rounds and the repair")]
    assert f"{repaired.summary['test_accuracy']:.1%}" in headline
    section = page[page.index("Finding nothing proves nothing") :]
    assert strongest in section[: section.index("Triggers that were found")]
    assert f"{repaired.summary['repair']['backdoor_success_before']:.1%} before" in section

    folder = shutil.copytree(repaired.folder, tmp_path / "run")
    safetensors.numpy.save_file(trigger, folder / TRIGGER, {"fedveil_format": "2"})
    with pytest.raises(InputError, match=TRIGGER):
        write_report(folder)


def test_simulate_without_test_rows_reports_the_repaired_models_accuracy(tmp_path):
    model = nn.Sequential(nn.Flatten(), mlp())
    x, y = torch.randn(60, 1, 2, 3, generator=torch.Generator().manual_seed(0)), torch.arange(60) % 3
    x[:, 0, 0] += 2 * torch.eye(3)[y]
    result = simulate(model, REPAIR | {"rounds": 4}, [(x, y)] * 2, (x, y), None, out=tmp_path)
    accuracy = (result.model(x).argmax(1) == y).double().mean().item()
    assert (
        accuracy
        == result.summary["validation_accuracy"]
        == result.summary["repair"]["validation_accuracy_after"]
    )
    assert "each pixel" in (tmp_path / "report.html").read_text()


def test_token_ids_are_refused_before_the_run_starts(tmp_path):
    rows = torch.randint(5, (20, 4)), torch.arange(20) % 2
    model = nn.Sequential(nn.Embedding(5, 2), nn.Flatten(), nn.Linear(8, 2))
    with pytest.raises(InputError, match=r"repair\.backdoor.*int64"):
        simulate(model, REPAIR, [rows] * 2, rows, None, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("keys", [REPAIR, {"attack.kind": "backdoor"}])
def test_rows_that_are_bare_numbers_are_refused_before_the_run_starts(tmp_path, keys):
    rows = torch.arange(20.0), torch.arange(20) % 2
    model = nn.Sequential(nn.Unflatten(0, (-1, 1)), nn.Linear(1, 2))
    with pytest.raises(InputError, match=r"shape \(n, 1\)"):
        simulate(model, keys, [rows] * 3, rows, None, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_untrained_model_is_not_repaired(tmp_path):
    with pytest.warns(RuntimeWarning, match="untrained"):
        result = simulate(mlp(), REPAIR, train=lambda *_: None, out=tmp_path)
    assert "repair" not in result.summary
    assert any("not repaired" in warning for warning in result.summary["warnings"])


def test_a_deployed_server_repairs(tmp_path):
    kits = make_kits(tmp_path, REPAIR | {"clients": 1, "model.name": "mlp"})
    # Each kit draws a seed of its own, and under some the search finds nothing to repair.
    for config in kits.glob("*/config.toml"):
        config.write_text(re.sub(r"(?m)^seed = \d+", "seed = 0", config.read_text()))
    summary, _ = results(start(kits, "server", "client-1"))
    assert (
        summary["test_accuracy"] == summary["metrics"]["accuracy"] == summary["repair"]["test_accuracy_after"]
    )
    assert (kits / "server/run" / UNREPAIRED).read_bytes() != (kits / "server/run" / MODEL).read_bytes()


def test_a_sweep_has_the_figures_before_and_after(repaired, tmp_path):
    append_record(tmp_path / CELLS, {"format": 1, "digest": "c1", "summary": repaired.summary})
    write_results(tmp_path, [Cell({}, build_config(ATTACKED | REPAIR), "c1")], {})
    [row] = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    repair = repaired.summary["repair"]
    assert float(row["backdoor_success_before_repair"]) == repair["backdoor_success_before"]
    assert float(row["test_accuracy_before_repair"]) == repair["test_accuracy_before"]
    assert float(row["backdoor_success"]) == repaired.summary["backdoor_success"]
