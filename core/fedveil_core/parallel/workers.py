"""Worker processes on this machine, run by loky."""

import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from loky import process_executor

from fedveil_core.errors import FedveilError
from fedveil_core.parallel.local import exit_with_parent
from fedveil_core.parallel.loky_context import SingleWorkerContext

T = TypeVar("T")
Initializer = Callable[[], object] | None


class LocalExecutor(ThreadPoolExecutor):
    """Each thread hands its tasks to a process of its own."""

    def __init__(self, count: int, initializer: Initializer) -> None:
        super().__init__(count)
        self._workers = Workers(initializer)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return super().submit(self._workers.call, partial(fn, *args, **kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Stop at once, whatever the arguments: nobody is left to want an unfinished task's result."""
        super().shutdown(wait=False, cancel_futures=True)
        self._workers.close()
        super().shutdown()


class Workers:
    """A process for each thread that calls. It first runs `initializer`, and is replaced if it dies.

    Each has an executor to itself, because a death fails all the tasks of a loky executor.
    """

    def __init__(self, initializer: Initializer, temporary: Path | None = None) -> None:
        self._initializer, self._temporary = initializer, temporary or Path(tempfile.gettempdir())
        self._workers: dict[int, _Worker] = {}
        self._lock, self._closed = threading.Lock(), False

    def call(self, task: Callable[[], T]) -> T:
        """Run `task` in this thread's process. Raises `CancelledError` if the workers are closed."""
        thread = threading.get_ident()
        with self._lock:
            if self._closed:
                raise CancelledError
            if thread not in self._workers:
                self._workers[thread] = _Worker(self._temporary / f"fedveil-{uuid.uuid4().hex}")
            worker = self._workers[thread]
        try:
            if not worker.ready:
                worker.submit(_prepare, worker.folder, self._initializer).result()
                worker.ready = True
            result: T = worker.submit(task).result()
            return result
        except (process_executor.BrokenProcessPool, process_executor.ShutdownExecutorError) as error:
            with self._lock:
                if self._closed:
                    raise CancelledError from None
                self._workers.pop(thread).close()
            status = worker.process.exitcode
            raise FedveilError(f"a worker process ended with status {status}; is memory short?") from error

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._workers:
                self._workers.popitem()[1].close()


class _Worker(process_executor.ProcessPoolExecutor):
    """One process. Its temporary files go in `folder`, which is removed however the process ends."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.ready = folder, False
        self._remove = partial(shutil.rmtree, folder, ignore_errors=True)
        context, arguments = SingleWorkerContext(), (os.getpid(), self._remove)
        super().__init__(1, context=context, initializer=exit_with_parent, initargs=arguments)
        self._adjust_process_count()
        [self.process] = self._processes.values()
        # While this side holds the worker's ends open, a death in the middle of a message hangs loky.
        self._call_queue._reader.close()
        self._result_queue._writer.close()

    def close(self) -> None:
        self.process.kill()
        self.shutdown()
        self.process.join()
        self._remove()


def _prepare(folder: Path, initializer: Initializer) -> None:
    # loky would restart a worker that has grown by 300 MB, as one does that loads a large data set.
    process_executor._USE_PSUTIL = False
    folder.mkdir(mode=0o700)
    tempfile.tempdir = str(folder)
    if initializer is not None:
        initializer()
