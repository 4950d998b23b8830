"""Makes a process fail at a chosen call. Python imports this at start-up, from a folder on PYTHONPATH.

$FEDVEIL_TEST_FAULTS/faults.json lists faults: `do` something `at` "module:function", on its `call`th use with
an argument that contains `match`. Uses are counted in files, so across processes and restarts.
"""

import functools
import importlib.machinery
import json
import os
import resource
import signal
import sys
import time
from pathlib import Path


def kill(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_after(proceed, _):
    proceed()
    kill()


def kill_mid_line(_, arguments):
    path, record = arguments
    with open(path, "a") as file:
        file.write(json.dumps(record)[:40])
    kill()


def kill_mid_upload(proceed, arguments):
    payload = arguments[2]
    first, _second, *_ = payload.chunks()

    def broken_off():
        yield first
        kill()

    payload.chunks = broken_off
    proceed()


def fill_disk(proceed, _):
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    return proceed()


def hang(*_):
    time.sleep(600)


def count(proceed, _):
    return proceed()


def _arm(module, fault, tally):
    *path, name = fault["at"].split(":")[1].split(".")
    owner = functools.reduce(getattr, path, module)
    original = getattr(owner, name)

    def wrapper(*arguments, **keywords):
        proceed = functools.partial(original, *arguments, **keywords)
        texts = [os.fspath(each) for each in arguments if isinstance(each, str | Path)]
        if fault["match"] not in " ".join(texts):
            return proceed()
        with open(tally, "ab", buffering=0) as file:
            file.write(b".")
            due = file.tell() == fault["call"]
        return globals()[fault["do"]](proceed, arguments) if due else proceed()

    setattr(owner, name, wrapper)


class _Saboteur:
    def __init__(self, folder):
        self._waiting = {}
        for number, fault in enumerate(json.loads((folder / "faults.json").read_text())):
            name, tally = fault["at"].split(":")[0], folder / str(number)
            if name in sys.modules:
                _arm(sys.modules[name], fault, tally)
            else:
                self._waiting.setdefault(name, []).append((fault, tally))

    def find_spec(self, name, path, target=None):
        if name not in self._waiting:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_arm(module):
            execute(module)
            for fault, tally in self._waiting[name]:
                _arm(module, fault, tally)

        spec.loader.exec_module = execute_and_arm
        return spec


if "FEDVEIL_TEST_FAULTS" in os.environ:
    sys.meta_path.insert(0, _Saboteur(Path(os.environ["FEDVEIL_TEST_FAULTS"])))
