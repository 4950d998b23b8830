"""Formats an audit's estimates, each of which is a value with its 95% interval."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedveil._report import units
from fedveil._report.page import Table

Audit = Mapping[str, Any]
"""The contents of audit.json."""

VIEWS = {"server": "The server", "baseline": "Global models alone"}
INTERVALS = "Brackets hold 95% intervals."
TPR = "True positives at 1% false positives"
NOT_MEASURED = "An earlier fedveil made this audit, and did not measure this. Run the audit again to get it."


def interval(estimate: Mapping[str, Any]) -> str:
    return "{:z.2f} [{:z.2f}, {:z.2f}]".format(estimate["value"], *estimate["interval"])


def rate(membership: Mapping[str, Any]) -> str:
    if not (found := membership.get("tpr_at_1_percent")):
        return units.MISSING
    return "{:.1%} [{:.1%}, {:.1%}]".format(found["value"], *found["interval"])


def rate_caption(membership: Mapping[str, Any]) -> str:
    if "tpr_at_1_percent" not in membership:
        return f"{TPR}: {NOT_MEASURED}"
    if (found := membership["tpr_at_1_percent"]) is None:
        return "There are under 100 non-members, too few to resolve 1% false positives."
    return f"{INTERVALS} The threshold is set on {found['non_members']:,} non-members."


def study_tables(
    runs: Mapping[str, Any], heading: str, titles: Mapping[str, str], views: Mapping[str, str]
) -> Iterator[Table]:
    """A table for each attack in `titles`, with a row for each run and a column for each of `views`."""
    for attack, title in titles.items():
        rows = [[name, *(interval(run[attack][view]) for view in views)] for name, run in runs.items()]
        yield Table(title, [heading, *views.values()], rows, INTERVALS)
