import csv
import json

from fedveil._report import write_report
from fedveil._report.sweep.folder import read_sweep
from fedveil._report.sweep.tables import for_the_terminal
from fedveil._run.display import console, print_blocks
from fedveil._run.runner import experiment
from fedveil_bench.sweep.grid import Cell
from fedveil_bench.sweep.results import write_results
from fedveil_core.config import build_config
from support.report_folders import write_lines

QUICK = {"rounds": 1, "transport": "inprocess", "encryption.scheme": "none", "evaluation.baselines": False}


def test_a_sweep_shows_the_metrics_of_new_cells_beside_an_old_one_without_any(tmp_path, capsys, monkeypatch):
    config, folder = build_config(QUICK), tmp_path / "sweep"
    new = json.loads(json.dumps(experiment(config, tmp_path / "run")))
    old, metrics = {key: value for key, value in new.items() if key != "metrics"}, new["metrics"]
    folder.mkdir()
    stored = [{"format": 1, "digest": f"c{seed}", "summary": each} for seed, each in enumerate([old, new])]
    write_lines(folder / "cells.jsonl", stored)
    write_results(folder, [Cell({"seed": seed}, config=config, digest=f"c{seed}") for seed in (0, 1)], {})
    write_report(folder)

    with open(folder / "results.csv", newline="") as file:
        before, after = csv.DictReader(file)
    expected = {name: metrics[name] for name in ("balanced_accuracy", "macro_f1", "auc")}
    for name, value in (expected | {"recall.benign": metrics["recall"]["benign"]}).items():
        assert (before[name], float(after[name])) == ("", value)
    monkeypatch.setenv("COLUMNS", "200")
    print_blocks([for_the_terminal(read_sweep(folder)[1])], console())
    assert f"{100 * metrics['auc']:.1f} (1 run)" in capsys.readouterr().err
