# ruff: noqa: F811
import os
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest

from fedveil_core.errors import InputError
from fedveil_core.parallel import ClusterLost, open_executor
from fedveil_crypto.pki.certificates import Authority
from fedveil_proto.transport.service import SERVER
from support.dask_cluster import cluster_process, loopback_cluster, shared_cluster_process  # noqa: F401

dask = pytest.importorskip("dask", reason="dask is not installed")

IMPATIENT = {"distributed.comm.timeouts.connect": "2s"}


def begin_a_long_task(executor, folder):
    """The task ends at once if it is run a second time."""
    begun = folder / "begun"
    future = executor.submit(
        exec,
        f"import os, time\nif not os.path.exists({str(begun)!r}):\n"
        f"    os.mkdir({str(begun)!r})\n    time.sleep(600)",
    )
    while not begun.exists() and not future.done():
        time.sleep(0.01)
    return future


@pytest.mark.parametrize("busy", [True, False], ids=["during a task", "between tasks"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda cluster: cluster.kill(), "scheduler has stopped"),
        (lambda cluster: cluster.freeze(), "scheduler has not answered for 2 s"),
        (lambda cluster: cluster.scale(0), "no worker for 2 s"),
    ],
    ids=["killed", "frozen", "no workers"],
)
def test_a_lost_cluster_fails_every_task_with_the_cause(
    cluster_process, tmp_path, caplog, fault, cause, busy
):
    with dask.config.set(IMPATIENT), open_executor(0, cluster_process.address) as executor:
        futures = [begin_a_long_task(executor, tmp_path)] if busy else []
        fault(cluster_process)
        for future in [*futures, executor.submit(time.sleep, 600)]:
            with pytest.raises(ClusterLost, match=f"{cluster_process.address} is lost: .*{cause}"):
                future.result(60)
        with pytest.raises(ClusterLost, match=cause):
            executor.submit(int).result(60)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_scheduler_that_restarts_between_tasks_is_reported_as_lost(cluster_process):
    with open_executor(0, cluster_process.address) as executor:
        cluster_process.kill()
        cluster_process.restore()
        while executor._client.status == "connecting":
            time.sleep(0.01)
        with pytest.raises(ClusterLost, match="scheduler has stopped"):
            executor.submit(int).result(60)


def test_a_cluster_may_lack_workers_before_the_first_and_while_idle(cluster_process, caplog):
    cluster_process.scale(0)
    with (
        dask.config.set(IMPATIENT),
        open_executor(0, cluster_process.address) as executor,
    ):
        early = executor.submit(int, "1")
        time.sleep(2.5)
        cluster_process.scale(1)
        assert early.result(60) == 1 and "has no worker yet" in caplog.text
        cluster_process.scale(0)
        time.sleep(2.5)
        cluster_process.scale(1)
        assert executor.submit(int, "2").result(60) == 2


@pytest.fixture(scope="module")
def two_workers(tmp_path_factory):
    with loopback_cluster(tmp_path_factory.mktemp("dask"), processes=False, protocol="tcp://") as cluster:
        yield cluster


def test_a_worker_with_another_fedveil_is_refused(two_workers, monkeypatch):
    with open_executor(0, two_workers.scheduler_address) as executor:
        monkeypatch.setattr("fedveil_core.parallel.cluster_processes.version", lambda name: "0.0.1")
        with pytest.raises(InputError, match=r"has fedveil 0\.0\.1"):
            executor.submit(int).result(60)


@pytest.mark.filterwarnings("error:Sending large graph")
def test_a_job_with_many_ciphertexts_draws_no_warning_from_dask(two_workers):
    with open_executor(0, two_workers.scheduler_address) as executor:
        assert executor.submit(len, bytes(12_000_000)).result(120) == 12_000_000


def test_the_task_of_a_worker_that_closes_runs_again_on_another(two_workers, tmp_path):
    with open_executor(0, two_workers.scheduler_address) as executor:
        future = begin_a_long_task(executor, tmp_path)
        [busy] = [worker for worker in two_workers.workers.values() if worker.state.executing]
        two_workers.sync(busy.close)
        assert future.result(60) is None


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
        with open_executor(0, cluster.scheduler_address, files={"a/b.txt": b"sent"}) as pool:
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
            with pytest.raises(InputError, match=cause):
                open_executor(0, address)


@pytest.mark.parametrize("scheme", ["tcp", "tls", "nonsense"])
def test_a_client_that_fails_to_connect_is_not_left_for_the_garbage_collector_to_close(monkeypatch, scheme):
    from distributed import Client

    made, start = [], Client.start
    monkeypatch.setattr(Client, "start", lambda self, **options: (made.append(self), start(self, **options)))
    with socket.socket() as unanswered, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        unanswered.bind(("127.0.0.1", 0))
        with pytest.raises(InputError):
            open_executor(0, f"{scheme}://127.0.0.1:{unanswered.getsockname()[1]}")
    assert [client.status for client in made] == ["closed"]


def test_without_dask_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "fedveil_core.parallel.cluster", raising=False)
    with pytest.raises(InputError, match=r"dask\[distributed\]"):
        open_executor(0, "")
