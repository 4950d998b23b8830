import itertools
from types import SimpleNamespace

import pytest

from fedveil._cli import sweep
from fedveil_bench.sweep.grid import read_cells
from fedveil_core.config import parse_settings
from fedveil_core.errors import InputError


@pytest.fixture
def cells(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        (tmp_path / f"{name}.csv").write_text("x,y\n")

    def read(text, *settings, check=lambda config: None):
        (path := tmp_path / "sweep.toml").write_text(text)
        return read_cells(path, parse_settings(settings), check, None, sweep._telling_progress)

    return read


def test_the_limit_holds_for_all_grids_together_before_any_cell_is_checked(cells):
    grid = f"[[grid]]\nseed = {list(range(300))}\nrounds = {list(range(1, 201))}\n"
    with pytest.raises(InputError, match="has 120,000 cells, and the limit is 100,000"):
        cells(grid * 2, check=pytest.fail)


def test_the_count_is_told_before_the_first_check_and_progress_as_time_passes(cells, capsys, monkeypatch):
    monkeypatch.setattr(sweep, "time", SimpleNamespace(monotonic=itertools.count(0, 2).__next__))
    told = []
    cells("[grid]\nseed = [0, 1, 2]", check=lambda config: told.append(capsys.readouterr().err))
    assert told == ["Checking 3 cells.\n", "", "Checked 2 of 3; about 2 s left.\n"]


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("training.class_weights", "[1, 19]", [(1, 19)]),
        ("training.class_weights", '["balanced", [1, 19]]', ["balanced", (1, 19)]),
        ("training.class_weights", '["none", "balanced"]', ["none", "balanced"]),
        ("names", '["a", "b"]', [("a", "b")]),
        ("names", '[["a", "b"], ["c"]]', [("a", "b"), ("c",)]),
    ],
)
def test_a_list_of_weights_or_names_is_one_value(cells, key, text, expected):
    for found in (cells("[base]", f"{key}={text}"), cells(f"[grid]\n{key} = {text}")):
        assert [cell.config.names or cell.config.training.class_weights for cell in found] == expected


def test_a_table_of_sites_is_one_value_and_its_files_count_in_the_digest(cells, tmp_path):
    base, two = '[base]\ndata = {name = "table", label = "y"}\n', '{a = "a.csv", b = "b.csv"}'
    [typed] = cells(base, "data.sites.a=a.csv", "data.sites.b=b.csv")
    assert dict(typed.config.data.sites) == {name: str(tmp_path / f"{name}.csv") for name in "ab"}
    first, second = cells(f'{base}[grid]\ndata.sites = [{two}, {{c = "c.csv"}}]')
    assert (first.digest, second.config.client_names) == (typed.digest, ["c"])
    assert [cell.digest for cell in cells(f"{base}[grid]\ndata.sites = {two}")] == [typed.digest]
    (tmp_path / "b.csv").write_text("x,y\n1,2\n")
    assert cells(base, f"data.sites={two}")[0].digest not in ("", typed.digest)
