"""A Dask cluster on 127.0.0.1 for tests: `from dask_cluster import dask_cluster  # noqa: F401`."""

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


@pytest.fixture(scope="module")
def dask_cluster(tmp_path_factory):
    """Its address is `dask_cluster.scheduler_address`."""
    with loopback_cluster(tmp_path_factory.mktemp("dask")) as cluster:
        yield cluster
