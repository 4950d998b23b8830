"""The CPU time of admission in this checkout and in another, measured in turns.

This file is also the worker that runs under each checkout, so it uses only what the first release has.
"""

import functools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from fedveil_bench.bare_round import BareRound
from fedveil_core.arrays import Floats
from fedveil_core.config import build_config
from fedveil_proto import fedveil_pb2 as pb

CASES = [(8192, 3104), (8192, 32_768), (8192, 250_000), (16384, 3104), (16384, 65_536)]
"""Ring degrees and numbers of parameters."""
MOST_REPEATS = 100
_PACKAGES = ("", "bench", "client", "core", "crypto", "proto", "server")


def compare(other: Path, repeats: int) -> Iterator[tuple[int, int, float, float]]:
    """Yield each case with the median CPU seconds for one upload, there and here."""
    with ExitStack() as workers:
        paths = os.pathsep.join(str(other.resolve() / package) for package in _PACKAGES), None
        sides = [workers.enter_context(_start(path)) for path in paths]
        for degree, size in CASES:
            turns = [[_ask(side, degree, size) for side in sides] for _ in range(repeats)]
            there, here = map(statistics.median, zip(*turns, strict=True))
            yield degree, size, there, here


def _start(path: str | None) -> subprocess.Popen[str]:
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | ({"PYTHONPATH": path} if path else {})
    command = [sys.executable, "-P", __file__]
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def _ask(worker: subprocess.Popen[str], degree: int, size: int) -> float:
    assert worker.stdout is not None
    print(degree, size, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


@functools.lru_cache(maxsize=1)
def _prepare(degree: int, size: int) -> tuple[BareRound, Floats, pb.Upload, Iterator[str]]:
    rule = "fedavg" if degree == 8192 else "fbs"
    config = build_config(
        {"clients": MOST_REPEATS, "aggregation": {"rule": rule}, "encryption": {"workers": 0}}
    )
    bare, update = BareRound(config, size), np.random.default_rng(0).normal(size=size) / np.sqrt(size)
    return bare, update, bare.upload(update), iter(config.client_names)


def _measure(degree: int, size: int) -> float:
    """The server's and the key holder's work, and the client's answer to its challenge."""
    bare, update, upload, names = _prepare(degree, size)
    # The key holder judges each client once in a round.
    bare._names = [next(names)]
    start = time.process_time()
    _, drops = bare.admit(update[None], [upload])
    assert not drops
    return time.process_time() - start


if __name__ == "__main__":
    for line in sys.stdin:
        print(_measure(*map(int, line.split())), flush=True)
