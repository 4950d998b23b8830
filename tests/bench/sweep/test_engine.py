import csv
import os
from concurrent.futures import Executor, Future

import pytest

from fedveil._cli import sweep
from fedveil._cli.sweep import run_sweep
from fedveil._run.preflight import check_config
from fedveil._run.runner import experiment
from fedveil_bench.sweep.grid import PRESETS, read_cells
from fedveil_bench.sweep.summaries import read_results, summarise
from fedveil_core.config import parse_settings
from fedveil_core.data.sets.diabetes import COLUMNS, LABEL
from fedveil_core.errors import FedveilError, InputError
from fedveil_core.parallel import ClusterLost
from fedveil_core.storage.files import append_record, read_records
from support.report_folders import Parsed

BASE = '[base]\nrounds = 1\nclients = 3\nencryption.scheme = "none"\naggregation.rule = "fedavg"\n'
TABLE = 'data = { name = "table", path = "rows.csv", label = "y" }\n'


class Inline(Executor):
    """Runs a task only when its result is asked for, so that an interruption leaves the later ones."""

    def submit(self, fn, /, *args):
        future = Future()
        future.set_result(None)
        future.result = lambda: fn(*args)
        return future


class Bench:
    """Sweeps in this process. `ran` lists the seeds of the cells that the last sweep finished."""

    def __init__(self, folder):
        self.folder, self.ran, self.before_cell = folder, [], lambda config: None

    def experiment(self, config, folder):
        self.before_cell(config)
        summary = experiment(config, folder)
        self.ran.append(config.seed)
        return summary

    def sweep(self, text, overrides=None, **options):
        self.ran = []
        (self.folder / "sweep.toml").write_text(text)
        run_sweep(str(self.folder / "sweep.toml"), self.folder / "out", overrides or {}, **options)
        return self.rows()

    def rows(self):
        with open(self.folder / "out" / "results.csv", newline="") as file:
            return list(csv.DictReader(file))


@pytest.fixture
def bench(tmp_path, monkeypatch):
    made = Bench(tmp_path)
    monkeypatch.setattr(sweep, "open_executor", lambda *_, **__: Inline())
    monkeypatch.setattr(sweep, "experiment", made.experiment)
    return made


def write_table(folder, rows=60):
    lines = [f"{number},{number % 7},{'ab'[number >= rows // 2]}" for number in range(rows)]
    (folder / "rows.csv").write_text("\n".join(["u,v,y", *lines]))


def test_impossible_cells_are_listed_with_their_reasons_before_any_runs(bench, capsys):
    said = []
    bench.before_cell = lambda config: said.append(capsys.readouterr().err)
    cases = (
        '{ seed = 0 }, { aggregation.rule = "bulyan" }, { model.name = "groupnorm-cnn" }, { clients = 200 }'
    )
    rows = bench.sweep(f"{BASE}[grid]\ncase = [{cases}]")
    assert [row["status"] for row in rows] == ["ok", "impossible", "impossible", "impossible"]
    for row, reason in zip(rows[1:], ["at least 7", "needs images", "too few for 200"], strict=True):
        assert reason in row["error"]
        assert reason in said[0]


def test_a_sweep_is_live_names_its_setting_and_writes_its_table_again_from_stored_cells(bench, monkeypatch):
    monkeypatch.setattr("fedveil._report.live._LEAST_SECONDS", 0)
    monkeypatch.setattr("fedveil._report.live._PAUSE", 0)
    out, seen = bench.folder / "out", []
    bench.before_cell = lambda config: seen.append(Parsed(out / "report.html").text)
    text = f'{BASE}attack = {{ kind = "scale", start = 2 }}\n[grid]\nseed = [0, 1]'
    bench.sweep(text)
    assert "0 of 2" in seen[0] and "1 of 2" in seen[1] and "Live" in seen[1]
    final = Parsed(out / "report.html").text
    assert (
        "breast-cancer data, quadratic model, 3 clients, 1 attacker by scale from round 2, 1 round" in final
    )
    assert "Live" not in final and "Who must be honest: The server sees every update." in final

    (out / "table.md").unlink()
    bench.sweep(text, metric="macro_f1")
    assert bench.ran == [] and "| Test macro F1, % |" in (out / "table.md").read_text()
    with pytest.raises(InputError, match="one of accuracy, balanced_accuracy, macro_f1, auc"):
        bench.sweep(text, metric="f1")


def test_a_setting_is_written_in_one_way_whether_or_not_its_cell_can_run(bench, capsys):
    axes = '"training.class_weights" = [[1, 2.5]]\n"training.clip" = [5]\nclients = [3, 900]'
    rows = bench.sweep(f"{BASE}[grid]\n{axes}")
    assert [row["status"] for row in rows] == ["ok", "impossible"]
    assert {(row["training.class_weights"], row["training.clip"]) for row in rows} == {("[1, 2.5]", "5.0")}
    assert capsys.readouterr().err.count("training.class_weights=[1, 2.5]") == 2


def test_a_sweep_with_no_possible_cell_leaves_no_folder(bench):
    with pytest.raises(InputError, match="no cell"):
        bench.sweep(f'{BASE}[grid]\n"aggregation.rule" = ["bulyan"]')
    assert not (bench.folder / "out").exists()


def test_a_failing_cell_spares_the_others_and_is_tried_again_alone(bench):
    bench.before_cell = lambda config: 1 / (config.seed - 1)
    with pytest.raises(FedveilError, match="1 of 3 cells failed"):
        bench.sweep(f"{BASE}[grid]\nseed = [0, 1, 2]")
    assert [row["status"] for row in bench.rows()] == ["ok", "failed", "ok"]
    assert "ZeroDivisionError" in bench.rows()[1]["error"]
    bench.before_cell = lambda config: None
    bench.sweep(f"{BASE}[grid]\nseed = [0, 1, 2]")
    assert bench.ran == [1]


def test_a_cell_that_diverges_is_shown_as_untrained_and_is_not_run_again(bench, capsys):
    text = f'{BASE}training.clip = 1e9\n[grid]\n"training.learning_rate" = [0.01, 1000]'
    rows = bench.sweep(text)
    assert [row["status"] for row in rows] == ["ok", "untrained"]
    assert "lower training.learning_rate" in rows[1]["error"] and "UNTRAINED" in capsys.readouterr().err
    with open(bench.folder / "out" / "summary.csv", newline="") as file:
        assert [(row["runs"], row["untrained"]) for row in csv.DictReader(file)] == [("1", "0"), ("1", "1")]
    assert "1 (1 untrained)" in (bench.folder / "out" / "report.html").read_text()
    assert (bench.sweep(text), bench.ran) == (rows, [])


def test_a_lost_scheduler_is_named_once_and_leaves_the_cells_pending(bench):
    def cancel(config):
        raise ClusterLost("the scheduler was lost")

    bench.before_cell = cancel
    with pytest.raises(FedveilError, match="scheduler was lost"):
        bench.sweep(f"{BASE}[grid]\nseed = [0, 1]")
    assert [row["status"] for row in bench.rows()] == ["pending", "pending"]


def test_an_interrupted_sweep_repeats_no_finished_cell(bench, capsys):
    def interrupt_the_third(config):
        if len(bench.ran) == 2:
            raise KeyboardInterrupt

    text, bench.before_cell = f"{BASE}[grid]\nseed = [0, 1, 2, 3]", interrupt_the_third
    with pytest.raises(KeyboardInterrupt):
        bench.sweep(text)
    assert "the same command resumes the sweep" in capsys.readouterr().err
    assert "2 of 4" in Parsed(bench.folder / "out" / "report.html").text
    assert not (bench.folder / "out" / "report.live.js").exists()
    first, finished = bench.ran, [row for row in bench.rows() if row["status"] == "ok"]
    assert sorted(row["status"] for row in bench.rows()) == ["ok", "ok", "pending", "pending"]
    with open(bench.folder / "out" / "cells.jsonl", "a") as file:
        file.write('{"format": 1, "digest": "cut short by a cra')
    bench.before_cell = lambda config: None
    rows = bench.sweep(text)
    assert sorted(first + bench.ran) == [0, 1, 2, 3]
    assert all(row in rows for row in finished)


def test_a_changed_sweep_file_reuses_only_the_cells_that_it_left_alone(bench):
    before = bench.sweep(f"{BASE}[grid]\nseed = [0, 1]")
    assert bench.sweep(f"{BASE}[grid]\nseed = [1, 2]")[0] == before[1]
    assert bench.ran == [2]
    after = bench.sweep(f"{BASE}model.hidden = 4\n[grid]\nseed = [0, 1]")
    assert sorted(bench.ran) == [0, 1]
    assert int(after[0]["bytes"]) < int(before[0]["bytes"]) / 2


def test_a_changed_data_file_reuses_nothing(bench):
    write_table(bench.folder)
    bench.sweep(BASE + TABLE)
    bench.sweep(BASE + TABLE)
    assert bench.ran == []
    write_table(bench.folder, rows=70)
    bench.sweep(BASE + TABLE)
    assert bench.ran == [0]


def test_a_file_that_changes_deep_in_a_data_folder_is_noticed(tmp_path):
    (tmp_path / "mnist" / "raw").mkdir(parents=True)
    for name in ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"):
        (file := tmp_path / "mnist" / "raw" / name).write_bytes(b"0")
    (sweep := tmp_path / "sweep.toml").write_text('[base]\ndata = { name = "mnist", path = "mnist" }')
    [before] = read_cells(sweep, {}, check_config)
    os.utime(file, (1, 1))
    assert read_cells(sweep, {}, check_config)[0].digest not in ("", before.digest)


def test_an_empty_file_is_refused_and_does_not_run_the_defaults(tmp_path):
    (sweep := tmp_path / "sweep.toml").write_text("# nothing yet\n")
    with pytest.raises(InputError, match="nothing to run"):
        read_cells(sweep, {}, check_config)


def test_a_typed_list_of_rules_is_an_axis_and_a_list_of_columns_is_one_value(tmp_path):
    write_table(tmp_path)
    (sweep := tmp_path / "sweep.toml").write_text(BASE + TABLE)
    typed = parse_settings(['aggregation.rule=["fbs", "median"]', 'data.ignore=["u", "v"]'])
    configs = [cell.config for cell in read_cells(sweep, typed, check_config)]
    found = [(config.aggregation.rule, config.data.ignore) for config in configs]
    assert found == [("fbs", ("u", "v")), ("median", ("u", "v"))]


def test_csv_cells_stay_text_in_a_spreadsheet(bench):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", 'a,"b"\nc']
    listed = ", ".join(f"'''{name}'''" for name in [*names, "fedavg"])
    rows = bench.sweep(f'{BASE}[grid]\n"aggregation.rule" = [{listed}]')
    expected = ["'=1+1", "'+1", "'-1", "'@SUM(A1)", 'a,"b"\nc', "fedavg"]
    assert [row["aggregation.rule"] for row in rows] == expected


def test_an_override_shows_in_cells_whose_table_named_another_value(tmp_path):
    (sweep := tmp_path / "sweep.toml").write_text(f"{BASE}[grid]\ncase = [{{ seed = 1 }}, {{ seed = 2 }}]")
    [cell] = read_cells(sweep, {"seed": 7}, check_config)
    assert cell.settings == {"seed": 7} and cell.config.seed == 7


def test_folds_are_pooled_like_seeds(bench):
    rows = bench.sweep(f'{BASE}data.folds = 3\n[grid]\n"data.fold" = [0, 1, 2]')
    with open(bench.folder / "out" / "summary.csv", newline="") as file:
        [pooled] = csv.DictReader(file)
    assert float(pooled["test_accuracy_mean"]) == pytest.approx(
        sum(float(r["test_accuracy"]) for r in rows) / 3
    )


def test_a_folder_of_local_copies_stands_in_for_downloads(bench):
    (copies := bench.folder / "copies").mkdir()
    with pytest.raises(InputError, match="holds no data set"):
        bench.sweep(BASE, data=copies)
    lines = [",".join([str(row % 2), *(str(row * at % 11) for at in range(21))]) for row in range(80)]
    (copies / "Diabetes-2015.csv").write_text("\n".join([",".join([LABEL, *COLUMNS]), *lines]))
    rows = bench.sweep(f'{BASE}[grid]\n"data.name" = ["diabetes", "breast-cancer"]', data=copies)
    assert [row["status"] for row in rows] == ["ok", "ok"]
    (copies / "diabetes.csv").touch()
    with pytest.raises(InputError, match="Keep one copy"):
        bench.sweep(BASE, data=copies)


def test_jobs_and_a_scheduler_exclude_each_other(bench):
    with pytest.raises(InputError, match="--jobs counts local processes"):
        bench.sweep(BASE, jobs=2, scheduler="")


@pytest.mark.parametrize("preset", sorted(PRESETS.glob("*.toml")), ids=lambda path: path.stem)
def test_the_presets_have_no_impossible_cell(preset):
    assert [cell.refusal for cell in read_cells(preset, {}, check_config) if cell.refusal] == []


def test_data_files_are_named_by_their_shortest_distinct_endings(bench):
    lines = "".join(f"{row % 7},{row % 2}\n" for row in range(60))
    for name in ("even/n.csv", "even/s.csv", 'a "b"/n.csv'):
        (bench.folder / name).parent.mkdir(exist_ok=True)
        (bench.folder / name).write_text(f"x,y\n{lines}")
    axis = ", ".join(f"{{n = '{at}/n.csv', s = 'even/s.csv'}}" for at in ("even", 'a "b"', "absent"))
    base = BASE.replace("clients = 3\n", 'data = { name = "table", label = "y" }\n')
    rows = bench.sweep(f"{base}[grid]\ndata.sites = [{axis}]")
    assert rows[0]["data.sites"] == '[["n", "even/n.csv"], ["s", "s.csv"]]'
    assert rows[2]["error"] == "data.sites.n: absent/n.csv does not exist."
    assert '| n: a "b"/n.csv + s: s.csv |' in (bench.folder / "out/table.md").read_text()
    for name in ("report.html", "table.md", "table.tex", "summary.csv", "results.csv"):
        assert bench.folder.parent.name not in (bench.folder / "out" / name).read_text()


def as_an_earlier_release_stored(bench, digests):
    """Rewrite the cells that have finished. The `digests` are those that commit 531ea28 gave them."""
    path = bench.folder / "out/cells.jsonl"
    records = sorted(read_records(path), key=lambda record: record["settings"]["seed"])
    path.unlink()
    for record, digest in zip(records, digests, strict=True):
        del record["protocol"]
        append_record(path, record | {"digest": digest})


def test_an_earlier_releases_sweep_keeps_its_defaults_and_its_cells(bench):
    text, used = BASE.replace("fedavg", "fbs") + "[grid]\nseed = [0, 1]", []
    bench.sweep(text)
    as_an_earlier_release_stored(bench, ["cebd8253d3ce36ad92e4e", "c31411ea88c6656236154"])
    bench.before_cell = lambda config: used.append(config.planes.evaluation)
    rows = bench.sweep(text, {"seed": [0, 1, 2]})
    assert (bench.ran, used, [row["status"] for row in rows]) == ([2], ["exact"], ["ok"] * 3)
    assert bench.sweep(text, {"seed": [0, 1, 2], "planes.evaluation": "exact"}) == rows
    bench.sweep(text, {"planes.evaluation": "first-order"})
    assert sorted(bench.ran) == [0, 1]


def test_encrypted_cells_of_two_protocols_are_kept_and_not_pooled(bench):
    text = BASE.replace('"none"', '"ckks"') + "[grid]\nseed = [0]"
    bench.sweep(text)
    as_an_earlier_release_stored(bench, ["cabbd4edefe1ed4f1267f"])
    assert "encryption.protocol" not in bench.sweep(text)[0] and not bench.ran
    rows = bench.sweep(text, {"seed": [0, 1]})
    assert [row["encryption.protocol"] for row in rows] == ["1", "2"] and bench.ran == [1]
    assert [len(group.runs) for group in summarise(read_results(bench.folder / "out"))] == [1, 1]
