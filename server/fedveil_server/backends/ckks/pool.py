"""Spreads an evaluator's jobs over worker processes, since SEAL's calls hold the interpreter lock."""

import os
import platform
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

from fedveil_core.costs import CostMeter, peak_memory
from fedveil_core.parallel import open_executor
from fedveil_crypto.circuits.evaluator import Evaluator, EvaluatorSetup
from fedveil_crypto.ckks.scheme import Ckks, PublicKeys
from fedveil_server.upload_store import can_share_files

T = TypeVar("T")


@dataclass(frozen=True)
class _Usage:
    """A worker's CPU seconds since it started: until its keys were loaded, and until now."""

    worker: str
    setup_cpu: float
    cpu: float
    peak_memory: int


class EvaluatorPool:
    """With no workers, jobs run in this process. With a Dask `scheduler`, they run on its cluster, about
    `workers` at a time. The workers' CPU time is charged to `meter`."""

    def __init__(
        self, setup: EvaluatorSetup, workers: int, meter: CostMeter, scheduler: str | None = None
    ) -> None:
        self.setup, self._meter, self._ahead = setup, meter, 2 * workers
        self._peaks: dict[str, int] = {}
        self.workers = workers
        self.sends_bytes = scheduler is not None or (workers > 0 and not can_share_files())
        """Whether a job carries its ciphertexts, rather than their places in the upload store."""
        self._billed: dict[str, float] = {}
        self._executor: Executor | None = None
        if workers or scheduler is not None:
            self._executor = open_executor(workers, scheduler, initializer=partial(_load_keys, setup))
        self._evaluator = None if self._executor else Evaluator(setup)
        # Keys load while the clients train.
        self._warming = [
            self._executor.submit(_work, Evaluator.ready) for _ in range(workers) if self._executor
        ]

    @cached_property
    def ckks(self) -> Ckks:
        """For the little that this process does itself: adding up and unmasking the workers' results."""
        return Ckks(self.setup.plan.parameters, PublicKeys(self.setup.keys.public))

    @property
    def peak_memory(self) -> int:
        """Summed over the workers."""
        return sum(self._peaks.values())

    def map(
        self,
        phase: str,
        job: Callable[..., T],
        arguments: Iterable[tuple[Any, ...]],
        total: int | None = None,
    ) -> Iterator[T]:
        """Yield the results of an `Evaluator` method in order, keeping only a few in memory.

        `total` is the number of jobs, if it is known. The meter is then told how far they have come.
        """
        self._meter.advance(0, total)
        for done, result in enumerate(self._results(phase, job, arguments), 1):
            self._meter.advance(done, total)
            yield result

    def close(self) -> None:
        if self._executor is not None:
            self._executor.shutdown()

    def _results(
        self, phase: str, job: Callable[..., T], arguments: Iterable[tuple[Any, ...]]
    ) -> Iterator[T]:
        if self._executor is None:
            yield from (job(self._evaluator, *each) for each in arguments)
            return
        with self._meter.phase("keys"):
            while self._warming:
                self._collect("keys", self._warming.pop())
        pending: deque[Future[tuple[T, _Usage]]] = deque()
        for each in arguments:
            pending.append(self._executor.submit(_work, job, *each))
            if len(pending) > self._ahead:
                yield self._collect(phase, pending.popleft())
        while pending:
            yield self._collect(phase, pending.popleft())

    def _collect(self, phase: str, future: Future[tuple[T, _Usage]]) -> T:
        result, usage = future.result()
        if usage.worker not in self._billed:
            self._meter.add_cpu("keys", usage.setup_cpu)
            self._billed[usage.worker] = usage.setup_cpu
        # By the running total, so that receiving jobs and sending results count too.
        unpaid = max(usage.cpu - self._billed[usage.worker], 0.0)
        self._meter.add_cpu(phase, unpaid)
        self._billed[usage.worker] += unpaid
        self._peaks[usage.worker] = usage.peak_memory
        return result


_loaded: tuple[Evaluator, float] | None = None


def _load_keys(setup: EvaluatorSetup) -> None:
    global _loaded
    _loaded = Evaluator(setup), time.process_time()


def _work(job: Callable[..., T], *arguments: Any) -> tuple[T, _Usage]:
    assert _loaded is not None
    evaluator, setup_cpu = _loaded
    result = job(evaluator, *arguments)
    return result, _Usage(f"{platform.node()}/{os.getpid()}", setup_cpu, time.process_time(), peak_memory())
