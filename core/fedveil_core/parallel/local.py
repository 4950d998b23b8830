"""Starts Python processes on this machine, and ends them with their parent."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def start_python(
    module: str, arguments: Sequence[str], *, keep: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Run `module` in a single-threaded interpreter that finds the same modules as this one.

    It inherits the file descriptors in `keep`. It gets a session of its own, so Ctrl-C reaches only the
    parent, which then stops it in good order.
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


def exit_with_parent(parent: int | None = None, clean_up: Callable[[], object] = lambda: None) -> None:
    """End this process soon after its parent, even if the parent is killed while this one is busy.

    Args:
        parent: The parent's process id, for a parent that may have died already.
        clean_up: Is called just before the end.
    """
    parent = parent or os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        clean_up()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
