import os

import psutil
import pytest

from fedveil_core.errors import FedveilError
from fedveil_core.parallel.local import WorkerPool


def test_work_runs_in_another_process_that_ends_with_the_pool():
    with WorkerPool(1) as pool:
        pid = pool.submit(os.getpid).result()
    assert pid != os.getpid()
    assert not psutil.pid_exists(pid)


def test_an_error_or_a_dead_worker_fails_its_own_task_alone():
    with WorkerPool(1) as pool:
        with pytest.raises(ZeroDivisionError):
            pool.submit(divmod, 1, 0).result()
        with pytest.raises(FedveilError, match="status 3"):
            pool.submit(os._exit, 3).result()
        assert pool.submit(divmod, 7, 2).result() == (3, 1)
