"""The processes that do fedveil's work on Dask workers. Enter through `clusters.cluster_pool`.

Calls travel as opaque bytes, so that neither the scheduler nor a Dask worker itself has to load torch.
"""

import os
import pickle
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from distributed import Client, Worker, WorkerPlugin, get_worker

from fedveil_core.errors import FedveilError, InputError
from fedveil_core.parallel.local import WorkerPool

P = ParamSpec("P")
T = TypeVar("T")


class ClusterPool(Executor):
    def __init__(
        self, client: Client, initializer: Callable[[], object] | None, files: Mapping[str, bytes]
    ) -> None:
        self._client, self._name = client, f"fedveil-{uuid.uuid4().hex}"
        self._executor = client.get_executor(pure=False)
        try:
            client.register_plugin(_Processes(pickle.dumps(initializer), dict(files)), name=self._name)
        except BaseException as error:
            self.shutdown()
            if isinstance(error, Exception):
                raise InputError(
                    f"a Dask worker could not be prepared: {error}\n"
                    "The scheduler and every worker need this fedveil installed, and room for the files sent."
                ) from error
            raise

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = self._executor.submit(
            _dispatch, self._name, pickle.dumps(partial(fn, *args, **kwargs))
        )
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Stop at once, and remove the processes and files from the workers."""
        # The scheduler may be gone, and an error from here would hide the one that says so.
        with suppress(Exception):
            self._executor.shutdown(wait=False)
        with suppress(Exception):
            self._client.unregister_worker_plugin(self._name)


class _Processes(WorkerPlugin):
    def __init__(self, initializer: bytes, files: dict[str, bytes]) -> None:
        self._initializer, self._files, self._version = initializer, files, version("fedveil")

    def setup(self, worker: Worker) -> None:
        self._pools: dict[int, WorkerPool] = {}
        self._lock, self._closed = threading.Lock(), False
        self._folder = Path(tempfile.mkdtemp(prefix="fedveil-", dir=worker.local_directory))
        while self._files:
            name, content = self._files.popitem()
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / name).write_bytes(content)

    def teardown(self, worker: Worker) -> None:
        with self._lock:
            self._closed = True
        for pool in self._pools.values():
            pool.shutdown()
        shutil.rmtree(self._folder, ignore_errors=True)

    def call(self, task: bytes) -> Any:
        if (installed := version("fedveil")) != self._version:
            raise InputError(f"a Dask worker has fedveil {installed}. Install {self._version} there.")
        thread = threading.get_ident()
        with self._lock:
            if self._closed:
                raise FedveilError("the Dask worker is closing.")
            if thread not in self._pools:
                self._pools[thread] = WorkerPool(1, partial(_start, self._folder, self._initializer))
        return self._pools[thread].submit(_call, task).result()


def _dispatch(name: str, task: bytes) -> Any:
    processes = get_worker().plugins[name]
    assert isinstance(processes, _Processes)
    return processes.call(task)


def _start(folder: Path, initializer: bytes) -> None:
    os.chdir(folder)
    # What a killed task leaves behind then goes with the folder.
    tempfile.tempdir = str(folder)
    if (function := pickle.loads(initializer)) is not None:
        function()


def _call(task: bytes) -> Any:
    return pickle.loads(task)()
