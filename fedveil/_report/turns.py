"""Tells a weight of zero from a round that a client sat out, for the report, the terminal and the summary."""

from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

from fedveil._report import units

JUDGED = ("ok", "dropped", "evicted")
"""The statuses of a client whose weight is a verdict on it. Any other sent no update."""

Entries = Iterable[Mapping[str, Any]]
"""The values of `clients` in a round's record."""


def attackers_weight(entries: Entries) -> float | None:
    """Their total weight in a round, or None if none of them took part."""
    weights = [entry["weight"] for entry in entries if entry["attacker"] and entry["status"] in JUDGED]
    return sum(weights) if weights else None


def mean_attackers_weight(rounds: Iterable[Entries]) -> float | None:
    """Over the rounds in which an attacker took part."""
    weights = [weight for entries in rounds if (weight := attackers_weight(entries)) is not None]
    return fmean(weights) if weights else None


def attackers_weight_text(entries: Entries) -> str:
    attackers = [entry for entry in entries if entry["attacker"]]
    if (weight := attackers_weight(attackers)) is not None:
        return units.percent(weight)
    return "not sampled" if all(entry["status"] == "not-sampled" for entry in attackers) else "no update"
