"""Measures the seconds that each party spends in each phase, and its peak memory."""

import resource
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

_running = threading.local()
_SIMULATION = "simulation"


@dataclass
class Costs:
    """Seconds by phase, and bytes of memory."""

    wall: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    cpu: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    peak_memory: int = 0

    def add(self, other: "Costs") -> None:
        for own, more in ((self.wall, other.wall), (self.cpu, other.cpu)):
            for phase, seconds in more.items():
                own[phase] = own.get(phase, 0.0) + seconds
        self.peak_memory = max(self.peak_memory, other.peak_memory)


@dataclass(eq=False)
class OpenPhase:
    """A phase that is under way, and the share of it that is done, if that is known."""

    name: str
    share: float | None = None


class CostMeter:
    """One party's meter. Time in a nested phase, of any meter in the thread, counts for that phase alone,
    so parties that share a process are not charged for each other's work."""

    def __init__(
        self, wall: Callable[[], float] = time.perf_counter, cpu: Callable[[], float] = time.process_time
    ) -> None:
        self._wall, self._cpu = wall, cpu
        self._costs = Costs()
        self.open_phases: list[OpenPhase] = []
        """The outermost first."""

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        stack: list[list[float]] = _running.__dict__.setdefault("stack", [])
        nested = [0.0, 0.0]
        stack.append(nested)
        self.open_phases.append(phase := OpenPhase(name))
        wall, cpu = self._wall(), self._cpu()
        try:
            yield
        finally:
            wall, cpu = self._wall() - wall, self._cpu() - cpu
            stack.pop()
            self.open_phases.remove(phase)
            if stack:
                stack[-1][0] += wall
                stack[-1][1] += cpu
            self._costs.wall[name] += wall - nested[0]
            self._costs.cpu[name] += cpu - nested[1]

    def advance(self, done: int, total: int | None) -> None:
        """Note how far the innermost phase has come."""
        for phase in self.open_phases[-1:]:
            phase.share = done / total if total else None

    def add_cpu(self, phase: str, seconds: float) -> None:
        """Count work that another process did for this party."""
        self._costs.cpu[phase] += seconds

    def take(self) -> Costs:
        """Return the costs since the last call."""
        costs, self._costs = self._costs, Costs()
        return Costs(dict(costs.wall), dict(costs.cpu), peak_memory())


def unbilled() -> AbstractContextManager[None]:
    """Work that only a simulation does. No party pays for it, even in the middle of one of its phases."""
    return _simulator().phase(_SIMULATION)


def billed_clock() -> float:
    """A wall clock that stands still while this thread does unbilled work."""
    return time.perf_counter() - _simulator()._costs.wall[_SIMULATION]  # noqa: SLF001 - of this module


def _simulator() -> CostMeter:
    return _running.__dict__.setdefault("simulator", CostMeter())


def peak_memory() -> int:
    """The most resident memory, in bytes, that this process has had, shared libraries included."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux carries ru_maxrss over from the parent, even through exec.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
