"""The stopwatch, the profiler of SEAL and the answer check that all benchmarks use."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np
from tenseal import sealapi

from fedveil_core.arrays import Floats
from fedveil_core.errors import FedveilError

T = TypeVar("T")
# Only the key holder's package may touch decryption, so that, under 1% of the time, counts as outside SEAL.
_SEAL_CLASSES = sealapi.Evaluator, sealapi.CKKSEncoder, sealapi.Encryptor


def timed(work: Callable[..., T], *arguments: Any) -> tuple[T, float]:
    """Return the result and the CPU seconds, which other jobs on the machine disturb least."""
    start = time.process_time()
    result = work(*arguments)
    return result, time.process_time() - start


@contextmanager
def profiling_seal() -> Iterator[dict[str, Any]]:
    """Yield a dict that, at the end, has the count and share of the CPU time of each of SEAL's methods."""
    calls: dict[str, list[float]] = defaultdict(list)

    def counted(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any) -> Any:
            result, seconds = timed(call, *arguments)
            calls[name.removesuffix("_inplace")].append(seconds)
            return result

        return wrapper

    methods = [(kind, name) for kind in _SEAL_CLASSES for name in vars(kind) if not name.startswith("_")]
    profile: dict[str, Any] = {}
    with ExitStack() as patches:
        for kind, name in (*methods, (sealapi.Ciphertext, "save"), (sealapi.Ciphertext, "load")):
            patches.enter_context(patch.object(kind, name, counted(name, getattr(kind, name))))
        start = time.process_time()
        yield profile
        total = time.process_time() - start
    shares = {name: sum(calls[name]) / total for name in sorted(calls, key=lambda name: -sum(calls[name]))}
    profile["share_outside_seal"] = 1 - sum(shares.values())
    profile["operations"] = {name: {"count": len(calls[name]), "share": shares[name]} for name in shares}


def fastest_of_each(*sides: Callable[[], dict[str, Any]], turns: int = 3) -> list[dict[str, Any]]:
    """Single runs vary by a tenth, so the sides take turns, and each keeps its run of fewest `seconds`."""
    runs = [[side() for side in sides] for _ in range(turns)]
    return [min(own, key=lambda run: run["seconds"]) for own in zip(*runs, strict=True)]


def ratios(ours: dict[str, Any], peers: list[dict[str, Any]], **other_times: float) -> dict[str, float]:
    """The fastest peer's time over ours and over each of `other_times`, and the smallest upload over ours."""
    fastest, smallest = (min(peer[key] for peer in peers) for key in ("seconds", "upload_bytes"))
    found = {name: fastest / seconds for name, seconds in {"ratio": ours["seconds"], **other_times}.items()}
    return found | {"upload_ratio": smallest / ours["upload_bytes"]}


def checked_error(who: str, found: Floats, expected: Floats, tolerance: float) -> float:
    """Return the largest difference, or fail the benchmark if it is over the `tolerance`."""
    error = float(np.abs(found - expected).max())
    if not error <= tolerance:
        raise FedveilError(f"{who} is off by {error:.3g}, and the tolerance is {tolerance:g}.")
    return error
