import csv
import os
import shutil
import signal
import socket
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from fedveil_core.errors import InputError
from fedveil_core.parallel.cluster import cluster_pool, dask_client
from fedveil_crypto.pki.certificates import Authority
from fedveil_proto.transport.service import SERVER
from support.dask_cluster import dask_cluster, loopback_cluster  # noqa: F401

dask = pytest.importorskip("dask", reason="dask is not installed")

SWEEP = """
[base]
rounds = 3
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


def test_a_cluster_with_no_shared_disk_and_a_killed_worker_gives_the_local_results(
    dask_cluster,  # noqa: F811
    tmp_path,
    monkeypatch,
):
    (tmp_path / "site").mkdir()
    lines = [f"{row},{row * row % 13},{'ab'[row % 40 > 15]}" for row in range(200)]
    (tmp_path / "site" / "rows.csv").write_text("\n".join(["u,v,y", *lines]))
    (sweep := tmp_path / "sweep.toml").write_text(SWEEP)
    sweep.run_sweep(str(sweep), tmp_path / "local", {}, 1)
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
    sweep.run_sweep(str(sweep), tmp_path / "remote", {}, scheduler=dask_cluster.scheduler_address)
    assert killed
    assert [row["status"] for row in results(tmp_path / "remote")] == ["ok"] * 8
    assert results(tmp_path / "remote") == results(tmp_path / "local")


def test_the_test_cluster_listens_on_loopback_alone(dask_cluster):  # noqa: F811
    for pid in [os.getpid(), *(nanny.pid for nanny in dask_cluster.workers.values() if nanny.pid)]:
        listening = [c.laddr.ip for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"]
        assert set(listening) <= {"127.0.0.1", "::ffff:127.0.0.1"}


@pytest.fixture
def tls_settings(tmp_path):
    credentials = Authority().issue(SERVER, ["127.0.0.1"])
    for name in ("authority", "certificate", "key"):
        (tmp_path / name).write_bytes(getattr(credentials, name))
    own = {"cert": str(tmp_path / "certificate"), "key": str(tmp_path / "key")}
    tls = {"ca-file": str(tmp_path / "authority"), "client": own, "scheduler": own, "worker": own}
    return {f"distributed.comm.tls.{key}": value for key, value in tls.items()}


def test_over_tls_each_thread_of_a_worker_has_its_own_process_and_all_is_cleared_away(tmp_path, tls_settings):
    options = {"n_workers": 1, "threads_per_worker": 2, "processes": False, "protocol": "tls://"}
    with dask.config.set(tls_settings), loopback_cluster(tmp_path / "dask", **options) as cluster:
        assert cluster.scheduler_address.startswith("tls://127.0.0.1")
        os.mkfifo(pipe := tmp_path / "pipe")
        with cluster_pool(cluster.scheduler_address, files={"a/b.txt": b"sent"}) as pool:
            # Neither can end before the other has begun, so they run on both threads.
            tasks = ["open({!r}).read()", "open({!r}, 'w').close()"]
            meeting = [
                pool.submit(eval, f"({t.format(str(pipe))}, __import__('os').getpid())[1]") for t in tasks
            ]
            pids = {future.result(120) for future in meeting}
            assert pool.submit(Path("a/b.txt").read_bytes).result(120) == b"sent"
            folder = pool.submit(Path.cwd).result(120)
        assert len(pids - {os.getpid()}) == 2
        assert not folder.exists()
        assert not any(map(psutil.pid_exists, pids))


def test_an_address_without_a_scheduler_is_bad_input():
    with socket.socket() as unanswered, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        unanswered.bind(("127.0.0.1", 0))
        port = unanswered.getsockname()[1]
        for address, cause in [
            (f"tcp://127.0.0.1:{port}", "dask scheduler"),
            (f"tls://127.0.0.1:{port}", "certificates"),
            (f"nonsense://127.0.0.1:{port}", "cannot reach"),
            ("", "is empty"),
        ]:
            with pytest.raises(InputError, match=cause), dask_client(address):
                pass


@pytest.mark.parametrize("scheme", ["tcp", "tls", "nonsense"])
def test_a_client_that_fails_to_connect_is_not_left_for_the_garbage_collector_to_close(monkeypatch, scheme):
    from distributed import Client

    made, start = [], Client.start
    monkeypatch.setattr(Client, "start", lambda self, **options: (made.append(self), start(self, **options)))
    with socket.socket() as unanswered, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        unanswered.bind(("127.0.0.1", 0))
        with pytest.raises(InputError), dask_client(f"{scheme}://127.0.0.1:{unanswered.getsockname()[1]}"):
            pass
    assert [client.status for client in made] == ["closed"]


def test_without_dask_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match=r"dask\[distributed\]"), dask_client(""):
        pass
