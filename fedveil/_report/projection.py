"""What a run would take on a real network, from its measured work and bytes."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

from fedveil._report import units
from fedveil._report.page import Block, Text, Widget

_MEGABITS, _MILLISECONDS = 100, 20


@dataclass(frozen=True)
class Workload:
    """An average round's seconds of computing, bytes and round trips, and the whole run's cost of keys."""

    rounds: float
    compute: float
    bytes: float
    trips: float
    key_compute: float
    key_bytes: float


def workload(
    cpu_seconds: Mapping[str, Mapping[str, float]],
    traffic: float,
    key_bytes: float,
    *,
    rounds: int,
    clients: int,
    keyholders: int,
) -> Workload:
    """From a run's totals. `cpu_seconds` is by role and phase, and `keyholders` is 0 without encryption."""
    at_once = {"clients": clients, "keyholder": max(keyholders, 1)}
    compute = {True: 0.0, False: 0.0}
    for role, phases in cpu_seconds.items():
        for phase, seconds in phases.items():
            compute[phase == "keys"] += seconds / at_once.get(role, 1)
    # A client fetches the model and uploads. Under encryption it also answers a challenge, and the key holder
    # is called to begin, open and end the round, and for each client's admission and planes.
    trips = 2
    if keyholders:
        trips += 1 + 3 + clients * (2 if "planes" in cpu_seconds.get("keyholder", {}) else 1)
    per_round = compute[False] / rounds, (traffic - key_bytes) / rounds
    return Workload(rounds, *per_round, trips, compute[True], key_bytes)


def blocks(workloads: Mapping[str, Workload], remark: str = "") -> list[Block]:
    rows = [
        {"name": name, "size": units.size(each.bytes), **asdict(each)} for name, each in workloads.items()
    ]
    return [
        Text(
            "The wall time on a network of your choice, as a projection and not a measurement. Each party "
            "has one core. The clients compute at the same time, and so do several key holders; the server "
            "and the key holder follow each other. All bytes pass through the server's link, and nothing "
            f"overlaps. {remark}".strip()
        ),
        Widget("projection", {"rows": rows, "megabits": _MEGABITS, "milliseconds": _MILLISECONDS}),
    ]
