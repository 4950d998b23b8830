"""How loky starts a worker here: without semaphores, tracker processes or the terminal's Ctrl-C.

Measured with loky 3.7's own context: two tracker processes outlive the executor; a parent that is killed,
or ends with `os._exit`, prints a warning of leaked semaphores; Ctrl-C gives a traceback in each worker that
is starting; and a Dask worker, being a daemon, may start none. One worker with one task needs no semaphore.
"""

import os
import weakref
from contextlib import nullcontext
from multiprocessing.context import set_spawning_popen
from types import SimpleNamespace

from loky.backend import popen_loky_posix
from loky.backend.context import LokyContext
from loky.backend.process import LokyProcess
from loky.backend.reduction import dumps

from fedveil_core.parallel.local import start_python


class _Popen(popen_loky_posix.Popen):
    def _launch(self, process: LokyProcess) -> None:
        # While this is set, pickling a queue adds its file descriptors to `self._fds`.
        set_spawning_popen(self)
        try:
            instructions = b"".join([dumps({}), dumps(process)])
        finally:
            set_spawning_popen(None)
        (self.sentinel, alive), (theirs, ours) = os.pipe(), os.pipe()
        weakref.finalize(self, os.close, self.sentinel)
        with open(alive, "wb"), open(theirs, "rb"), open(ours, "wb") as pipe:
            pipe.write(instructions)
            pipe.flush()
            keep = [*self._fds, alive, theirs]
            self.child = start_python(popen_loky_posix.__name__, ["--pipe", str(theirs)], keep=keep)
        self.pid = self.child.pid

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        return self.child.poll() if flag else self.child.wait()


class _Process(LokyProcess):
    def start(self) -> None:
        self._popen = _Popen(self)
        self._sentinel = self._popen.sentinel

    def kill(self) -> None:
        self._popen.child.kill()


class _NoLock(nullcontext[None]):
    """A lock or semaphore that is always free."""

    _semlock = SimpleNamespace(_is_zero=lambda: False)

    def acquire(self, *arguments: object, **options: object) -> bool:
        return True

    release = acquire


class SingleWorkerContext(LokyContext):
    """Only for an executor that has one worker, and is given one task at a time."""

    Process = _Process
    Lock = BoundedSemaphore = _NoLock
