import csv
import os
import shutil
import signal
from contextlib import contextmanager

import psutil
import pytest

from fedveil._cli import sweep
from support.dask_cluster import loopback_cluster

SWEEP = """
[base]
rounds = 2
clients = 5
encryption.scheme = "none"
attack.kind = "noise"

[grid]
source = [{ data.name = "digits" }, { data.name = "table", data.path = "site/rows.csv", data.label = "y" }]
"aggregation.rule" = ["fbs", "median"]
seed = [0, 1]
"""


def results(folder):
    with open(folder / "results.csv", newline="") as file:
        return [{k: v for k, v in row.items() if "seconds" not in k} for row in csv.DictReader(file)]


def busiest_worker(cluster):
    """The process id of the worker with the most tasks."""
    tasks = {address: len(state.processing) for address, state in list(cluster.scheduler.workers.items())}
    return max(cluster.workers.values(), key=lambda nanny: tasks.get(nanny.worker_address, -1)).pid


@pytest.fixture(scope="module")
def dask_cluster(tmp_path_factory):
    with loopback_cluster(tmp_path_factory.mktemp("dask")) as cluster:
        yield cluster


def test_a_cluster_with_no_shared_disk_and_a_killed_worker_gives_the_local_results(
    dask_cluster, tmp_path, monkeypatch
):
    (tmp_path / "site").mkdir()
    lines = [f"{row},{row * row % 13},{'ab'[row % 40 > 15]}" for row in range(200)]
    (tmp_path / "site" / "rows.csv").write_text("\n".join(["u,v,y", *lines]))
    (source := tmp_path / "sweep.toml").write_text(SWEEP)
    sweep.run_sweep(str(source), tmp_path / "local", {}, 1)
    killed = []

    @contextmanager
    def progress_bar(label, total):
        shutil.rmtree(tmp_path / "site")

        def advance(done, line):
            if not killed:
                killed.append(busiest_worker(dask_cluster))
                os.kill(killed[0], signal.SIGKILL)

        yield advance

    monkeypatch.setattr(sweep, "progress_bar", progress_bar)
    sweep.run_sweep(str(source), tmp_path / "remote", {}, scheduler=dask_cluster.scheduler_address)
    assert killed
    assert [row["status"] for row in results(tmp_path / "remote")] == ["ok"] * 8
    assert results(tmp_path / "remote") == results(tmp_path / "local")


def test_the_test_cluster_listens_on_loopback_alone(dask_cluster):
    for pid in [os.getpid(), *(nanny.pid for nanny in dask_cluster.workers.values() if nanny.pid)]:
        listening = [c.laddr.ip for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"]
        assert set(listening) <= {"127.0.0.1", "::ffff:127.0.0.1"}
