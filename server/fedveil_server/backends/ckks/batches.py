"""Cuts work on whole uploads into jobs of a bounded size: a few clients, and one span of their chunks."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from fedveil_crypto.ckks.packing import Span
from fedveil_server.backends.ckks.pool import EvaluatorPool

T = TypeVar("T")

SENT_CIPHERTEXTS = 256
"""The most in one job for a worker that is sent their bytes, because it cannot read them from disk."""


def client_groups(pool: EvaluatorPool, clients: int, spans: Sequence[Span], most: int) -> list[range]:
    """The clients of a group share what a job encodes, so groups are as large as leaves no worker idle."""
    if pool.sends_bytes:
        most = min(most, max(1, SENT_CIPHERTEXTS // spans[0].layout.chunks))
    groups = max(1, math.ceil(clients / most), math.ceil(pool.workers / len(spans)))
    size = max(1, math.ceil(clients / groups))
    return [range(clients)[start : start + size] for start in range(0, clients, size)]


def sum_over_spans(
    pool: EvaluatorPool,
    phase: str,
    job: Callable[..., list[T]],
    arguments: Callable[[Any, Span], tuple[Any, ...]],
    groups: Sequence[Any],
    spans: Sequence[Span],
    add: Callable[[T, T], T],
) -> Iterator[T]:
    """Run `job` on each group and span, and yield each of its results, added up over the spans."""
    jobs = (arguments(group, span) for group in groups for span in spans)
    totals: list[T] = []
    for done, parts in enumerate(pool.map(phase, job, jobs, total=len(groups) * len(spans))):
        totals = parts if done % len(spans) == 0 else [add(*pair) for pair in zip(totals, parts, strict=True)]
        if (done + 1) % len(spans) == 0:
            yield from totals
