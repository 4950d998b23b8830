"""The CPU time of admission in this checkout and in another, measured in turns.

This file is also the worker that runs under each checkout, so it imports only what the first release has.
"""

import functools
import os
import pkgutil
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

import numpy as np

from fedveil_bench.bare_round import BareRound
from fedveil_bench.speed.measuring import timed
from fedveil_core.arrays import Floats
from fedveil_core.config import Config, build_config
from fedveil_core.costs import CostMeter
from fedveil_proto import fedveil_pb2 as pb

CASES = [(8192, 3104), (8192, 32_768), (8192, 250_000), (16384, 3104), (16384, 65_536)]
"""Ring degrees and numbers of parameters."""
MOST_REPEATS = 100
_PACKAGES = ("", "bench", "client", "core", "crypto", "proto", "server")


def compare(other: Path, repeats: int) -> Iterator[tuple[int, int, float, float]]:
    """Yield each case with the median CPU seconds for one upload, there and here."""
    paths = os.pathsep.join(str(other.resolve() / package) for package in _PACKAGES)
    with _start(PYTHONPATH=paths) as theirs, _start() as ours:
        for degree, size in CASES:
            turns = [[_ask(side, degree, size) for side in (theirs, ours)] for _ in range(repeats)]
            there, here = map(statistics.median, zip(*turns, strict=True))
            yield degree, size, there, here


def _start(**variables: str) -> Popen[str]:
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    return Popen([sys.executable, "-P", __file__], env=environment, stdin=PIPE, stdout=PIPE, text=True)


def _ask(worker: Popen[str], degree: int, size: int) -> float:
    assert worker.stdout is not None
    print(degree, size, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


@functools.lru_cache(maxsize=1)
def _admissions(degree: int, size: int) -> Iterator[Callable[[], Any]]:
    """Each item admits the same upload from a new client, as the key holder judges a client only once."""
    rounds = {"rounds": MOST_REPEATS + 1, "encryption": {"workers": 0, "rotate_every": MOST_REPEATS + 1}}
    rule = "fedavg" if degree == 8192 else "fbs"
    config = build_config(rounds, {"clients": MOST_REPEATS, "aggregation.rule": rule})
    update = np.random.default_rng(0).normal(size=size) / np.sqrt(size)
    if not hasattr(BareRound, "next_round"):
        yield from _admissions_in_first_release(config, update)
        return
    bare = BareRound(config, size)
    upload = bare.upload(update)
    for name in config.client_names:
        bare.next_round([name])
        yield functools.partial(bare.admit, update[None], [upload])


def _admissions_in_first_release(config: Config, update: Floats) -> Iterator[Callable[[], Any]]:
    """Its `BareRound` cannot change clients, so this builds the same parties from its own modules."""

    def old(name: str) -> Any:
        return pkgutil.resolve_name(f"fedveil_{name}")

    parameters, service = old("crypto.parameters:plan_keys")(config).parameters, old("proto.service")
    layout, uploads = old("crypto.layout:Layout").flat(parameters.slots, len(update)), old("crypto.uploads")
    credentials = old("crypto.certificates:Authority")().issue(service.KEYHOLDER)
    keyholder = old("crypto.keyholder.service:KeyHolder")(config, credentials, ledger=None)
    link = service.LocalLink(keyholder.service, service.SERVER)
    backend = old("server.encrypted_backend:EncryptedBackend")(config, layout, {}, link, CostMeter())
    ckks = old("crypto.ckks:Ckks")(parameters, old("crypto.ckks:PublicKeys")(backend.begin(1).public_key))
    upload = pb.Upload(samples=1, ciphertexts=uploads.encrypt_update(ckks, layout, update))
    submission = old("server.admission:Submission")

    def admit(name: str) -> Any:
        seed = os.urandom(32)
        return backend.admit({name: submission(upload, seed, uploads.answer_challenge(seed, update))}, None)

    return (functools.partial(admit, name) for name in config.client_names)


def _measure(degree: int, size: int) -> float:
    """The server's and the key holder's work, and the client's answer to its challenge."""
    (_, drops), seconds = timed(next(_admissions(degree, size)))
    assert not drops
    return seconds


if __name__ == "__main__":
    for line in sys.stdin:
        print(_measure(*map(int, line.split())), flush=True)
