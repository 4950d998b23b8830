"""Local worker processes behind the standard `Executor` interface.

`ProcessPoolExecutor` does not fit: forking is unsafe once gRPC has started, and spawning runs the user's
main script again and leaves a tracker process behind. These workers are fresh interpreters that talk to
their parent alone, over a private socket pair, and exit when it closes.
"""

import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from typing import Any, ParamSpec, TypeVar

from fedveil_core.errors import FedveilError

P = ParamSpec("P")
T = TypeVar("T")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def start_python(
    module: str, arguments: Sequence[str], *, keep: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Run `module` in a single-threaded interpreter that finds the same modules as this one.

    It gets a session of its own, so Ctrl-C reaches only the parent, which then stops it in good order.
    """
    environment = {
        **os.environ,
        **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    command = [sys.executable, "-P", "-m", module, *arguments]
    return subprocess.Popen(
        command, env=environment, pass_fds=keep, stdin=subprocess.DEVNULL, start_new_session=True
    )


class WorkerPool(Executor):
    """Each worker first calls `initializer`. One that dies fails its task and is replaced."""

    def __init__(self, count: int, initializer: Callable[[], object] | None = None) -> None:
        self._initializer = initializer
        self._threads = ThreadPoolExecutor(count)
        self._workers = [_Worker() for _ in range(count)]
        self._idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._closed = False
        for index in range(count):
            self._idle.put(index)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return self._threads.submit(self._call, fn, args, kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Stop at once, whatever the arguments: nobody is left to want an unfinished task's result."""
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown()
        for worker in self._workers:
            worker.kill()
            worker.connection.close()

    def _call(self, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        index = self._idle.get()
        worker = self._workers[index]
        try:
            if self._initializer is not None and not worker.ready:
                worker.call(self._initializer, (), {})
                worker.ready = True
            result: T = worker.call(function, args, kwargs)
            return result
        finally:
            if worker.process.poll() is not None and not self._closed:
                self._workers[index] = _Worker()
            self._idle.put(index)


class _Worker:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self.process = start_python(__name__, [str(theirs.fileno())], keep=[theirs.fileno()])
        self.ready = False

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            self.connection.send((function, args, kwargs))
            failed, value = self.connection.recv()
        except (EOFError, OSError):
            self.kill()
            raise FedveilError(
                f"a worker process ended with status {self.process.returncode}; is memory short?"
            ) from None
        if failed:
            raise value
        return value

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


def exit_with_parent() -> None:
    """End this process soon after its parent, even if the parent is killed while this one is busy."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _serve(connection: Connection) -> None:
    exit_with_parent()
    try:
        while True:
            function, args, kwargs = connection.recv()
            try:
                reply = False, function(*args, **kwargs)
            except Exception as error:
                reply = True, error
            connection.send(reply)
    except (EOFError, OSError):
        return


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
