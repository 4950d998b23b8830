"""Dask clusters on 127.0.0.1 for tests."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest


@contextmanager
def loopback_cluster(folder, **options):
    """Two worker processes, each with a folder of its own; one that is killed is replaced."""
    distributed = pytest.importorskip("distributed", reason="dask is not installed")
    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
        # Even without a dashboard, the scheduler and the workers serve HTTP.
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        "worker_dashboard_address": None,
        "memory_limit": 0,
        "local_directory": str(folder),
    }
    with distributed.LocalCluster(**settings | options) as cluster:
        yield cluster


class ClusterProcess:
    """A scheduler and one worker in a process that a test can kill or freeze, and start again."""

    def __init__(self, folder):
        self._folder, self._process, self.address = folder, None, "tcp://127.0.0.1:0"

    def restore(self):
        """Undo whatever a test has done to it."""
        if self._process is not None and self._process.poll() is None and not self._frozen:
            self.scale(1)
            return
        self.kill()
        self._frozen = False
        command = [sys.executable, "-P", __file__, self._folder, self.address.rpartition(":")[2]]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.address = self._process.stdout.readline().strip()

    def kill(self):
        if self._process is not None:
            with self._process:
                self._process.kill()

    def freeze(self):
        self._frozen = True
        self._process.send_signal(signal.SIGSTOP)

    def scale(self, workers):
        print(workers, file=self._process.stdin, flush=True)
        self._process.stdout.readline()


@pytest.fixture(scope="module")
def shared_cluster_process(tmp_path_factory):
    pytest.importorskip("distributed", reason="dask is not installed")
    cluster = ClusterProcess(tmp_path_factory.mktemp("dask"))
    yield cluster
    cluster.kill()


@pytest.fixture
def cluster_process(shared_cluster_process):
    """Import `shared_cluster_process` with it."""
    shared_cluster_process.restore()
    return shared_cluster_process


if __name__ == "__main__":
    options = {"n_workers": 1, "processes": False, "protocol": "tcp://", "scheduler_port": int(sys.argv[2])}
    with loopback_cluster(sys.argv[1], **options) as cluster:
        print(cluster.scheduler_address, flush=True)
        for line in sys.stdin:
            cluster.scale(int(line))
            while len(cluster.scheduler.workers) != int(line):
                time.sleep(0.01)
            print(flush=True)
        os._exit(0)
