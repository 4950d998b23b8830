"""The stopwatch and the answer check that all benchmarks use."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_core.errors import FedveilError

T = TypeVar("T")


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """Return the result and the CPU seconds, which other jobs on the machine disturb least."""
    start = time.process_time()
    result = work()
    return result, time.process_time() - start


def fastest_of_each(*rivals: Callable[[], dict[str, Any]], turns: int = 3) -> list[dict[str, Any]]:
    """Single runs vary by a tenth, so the rivals take turns, and each keeps its fewest `seconds`."""
    runs = [[rival() for rival in rivals] for _ in range(turns)]
    return [min(own, key=lambda run: run["seconds"]) for own in zip(*runs, strict=True)]


def checked_error(who: str, found: Floats, expected: Floats, tolerance: float) -> float:
    """A time counts for nothing if the answer is wrong."""
    error = float(np.abs(found - expected).max())
    if not error <= tolerance:
        raise FedveilError(f"{who} is off by {error:.3g}, and the tolerance is {tolerance:g}.")
    return error
