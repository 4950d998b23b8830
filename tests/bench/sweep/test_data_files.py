import numpy as np

from fedveil_bench.sweep.data_files import pack_data
from fedveil_bench.sweep.grid import Cell
from fedveil_core.config import build_config
from fedveil_core.data.scenario import load_scenario
from support.own_data import pictures


def test_a_worker_finds_the_same_rows_in_the_files_that_it_is_sent(tmp_path, monkeypatch):
    sites = {
        name: pictures(tmp_path / name / "scans", 3, seed=seed) for seed, name in enumerate(["a.b", "c"])
    }
    config = build_config({"data": {"name": "images", "sites": sites, "path": pictures(tmp_path / "v", 4)}})
    (cell,), files = pack_data([Cell({}, config)])
    for name, content in files.items():
        (tmp_path / "worker" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "worker" / name).write_bytes(content)
    monkeypatch.chdir(tmp_path / "worker")
    assert str(tmp_path) not in repr(cell.config)
    here, there = load_scenario(config), load_scenario(cell.config)
    for name in sites:
        np.testing.assert_array_equal(there.clients[name].x, here.clients[name].x)
