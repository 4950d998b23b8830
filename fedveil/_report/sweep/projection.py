"""What a round would take on a real network, from its measured work and bytes."""

from collections.abc import Sequence
from statistics import fmean

from fedveil._report import units
from fedveil._report.page import Block, Text, Widget
from fedveil._report.sweep import naming
from fedveil._report.sweep.folder import Setup, Summary

_MEGABITS, _MILLISECONDS = 100, 20


def blocks(setups: Sequence[Setup]) -> list[Block]:
    # What attackers do hardly changes the costs, so setups that differ only in that share a row.
    keys = naming.differing(setups, lambda key: not key.startswith("attack."))
    rows = []
    for members in naming.split(setups, keys).values():
        needs = [round_needs(summary) for setup in members for summary in setup.summaries]
        compute, traffic, trips = map(fmean, zip(*needs, strict=True))
        name = naming.name(members[0], keys)
        size = units.size(traffic)
        rows.append({"name": name, "compute": compute, "bytes": traffic, "size": size, "trips": round(trips)})
    return [
        Text(
            "A projection, not a measurement. The clients compute at the same time; the server and the key "
            "holder then follow each other, on one core each. All bytes pass through the server's link, and "
            "nothing overlaps. The one-off cost of keys is left out, and attacks are pooled."
        ),
        Widget("projection", {"rows": rows, "megabits": _MEGABITS, "milliseconds": _MILLISECONDS}),
    ]


def round_needs(summary: Summary) -> tuple[float, float, int]:
    """An average round's seconds of computing, bytes, and round trips that follow one another."""
    costs, rounds = summary.costs, summary.rounds_completed
    # A summary does not say how many clients took part in a round, but the size of one upload does.
    upload = 4 * summary.parameters * (costs.expansion or 1)
    clients = max(1, round(costs.bytes.get("client->server", 0) / upload / rounds))
    compute = sum(
        seconds / (clients if role == "clients" else 1)
        for role, phases in costs.cpu_seconds.items()
        for phase, seconds in phases.items()
        if phase != "keys"
    )
    # A client fetches the model and uploads. Under encryption it also answers a challenge, and the key holder
    # is called to begin, open and end the round, and for each client's admission and planes.
    trips = 2
    if summary.encryption:
        trips += 1 + 3 + clients * (2 if "planes" in costs.cpu_seconds.get("keyholder", {}) else 1)
    return compute / rounds, (summary.bytes - costs.keys.bytes) / rounds, trips
