"""Reads a sweep folder: results.csv says which cells count, and cells.jsonl and sweep.json add details."""

import ast
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from fedveil._report import units
from fedveil._report.spending import Seconds
from fedveil._report.stored import Privacy, Stored
from fedveil_bench.sweep.grid import spelled
from fedveil_bench.sweep.paths import path_shortener
from fedveil_bench.sweep.plan import PLAN
from fedveil_bench.sweep.results import LOSS, METRIC, RECALL, RESULTS
from fedveil_bench.sweep.runner import CELLS
from fedveil_bench.sweep.summaries import (
    ACCURACY,
    GAP,
    RULE,
    VALIDATION_ACCURACY,
    Estimate,
    Group,
    Row,
    read_results,
    summarise,
)
from fedveil_core.errors import InputError
from fedveil_core.storage.files import read_json

METRICS = {
    ACCURACY: "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro F1",
    "auc": "AUC",
}


class Costs(Stored):
    cpu_seconds: Seconds
    bytes: dict[str, int]
    expansion: float | None = None


class Metrics(Stored):
    measured_on: str


class Summary(Stored):
    rounds_completed: int = Field(ge=1)
    parameters: int = Field(ge=1)
    encryption: str | None = None
    trust: str | None = None
    privacy: Privacy | None = None
    costs: Costs
    metrics: Metrics | None = None
    notes: list[str] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)
    attacker_statistic_rounds: int | None = None


class Cell(Stored):
    digest: str
    summary: Summary


class Plan(Stored):
    """Each key's `values` over all cells. In a folder of release 0.1.0, they are not `complete`."""

    metric: str = Field(default=ACCURACY, pattern=f"^({'|'.join(METRICS)})$")
    values: dict[str, list[str]]
    first_order: set[str] = Field(default_factory=set)
    complete: bool = True


@dataclass(frozen=True, eq=False)
class Setup:
    """One combination of settings, with the summary of each of its finished runs."""

    group: Group
    summaries: list[Summary]
    plan: Plan

    @property
    def classifies(self) -> bool:
        return not self.group.estimates.keys().isdisjoint((ACCURACY, VALIDATION_ACCURACY))

    @property
    def measured_on(self) -> str:
        if not self.classifies and (metrics := self.summaries[0].metrics):
            return metrics.measured_on
        return "test" if ACCURACY in self.group.estimates else "validation"

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        """The group's, where `ACCURACY` is on the rows that the setup is `measured_on`."""
        own = self.group.estimates
        return own if ACCURACY in own or not self.classifies else own | {ACCURACY: own[VALIDATION_ACCURACY]}

    @property
    def privacy(self) -> Privacy | None:
        return self.summaries[0].privacy

    @property
    def epsilon(self) -> float | None:
        """The largest of any run."""
        return self.group.estimates["epsilon"].most if self.has("epsilon") else None

    @property
    def protected(self) -> bool:
        return bool(self.privacy or self.summaries[0].encryption)

    @property
    def keyholders(self) -> int:
        count = self.setting("encryption.keyholders")
        return int(count) if count.isdecimal() else 1

    @property
    def first_order(self) -> bool:
        return self.group.runs[0].digest in self.plan.first_order

    @property
    def is_oracle(self) -> bool:
        return self.group.settings.get(RULE) == "oracle"

    def setting(self, key: str) -> str:
        """Its value of a config key, varied or not; empty if that is unset or not known."""
        return self.group.settings.get(key, next(iter(self.plan.values.get(key, [])), ""))

    def has(self, measure: str) -> bool:
        return measure in self.estimates

    def mean(self, measure: str) -> float | None:
        return self.estimates[measure].mean if self.has(measure) else None

    def formatted(self, measure: str) -> str:
        """The mean ± the margin of its interval, with a share in per cent.

        An interval that passes what the measure can be is cut there, and given by its ends.
        """
        if (found := self.estimates.get(measure)) is None:
            return units.MISSING
        shown = scale(measure).shown
        text = shown(found.mean)
        if found.margin is not None:
            low, high = interval(found, measure)
            whole = (low, high) == (found.mean - found.margin, found.mean + found.margin)
            text += f" ± {shown(found.margin).lstrip('+')}" if whole else f" [{shown(low)}, {shown(high)}]"
        # Cells of release 0.1.0 have accuracy alone, and a run whose model overflowed has no loss.
        return text if found.count == len(self.group.runs) else f"{text} ({units.count(found.count, 'run')})"


class Scale(NamedTuple):
    """The values that a measure can take, and how one is written."""

    least: float
    most: float
    shown: Callable[[float], str]


def scale(measure: str) -> Scale:
    if measure.startswith((LOSS, METRIC)):
        return Scale(-math.inf, math.inf, units.number)
    if measure.startswith(RECALL) or not measure.endswith((GAP, "_score", "proximity", "sparsity", "_flops")):
        return Scale(0, 1, lambda share: f"{100 * share:z.1f}")
    if measure.endswith(GAP):
        return Scale(-1, 1, lambda gap: f"{100 * gap:+z.1f}")
    return Scale(-1, 1, "{:z.3f}".format) if measure.endswith("_score") else Scale(0, math.inf, units.number)


def interval(estimate: Estimate, measure: str) -> tuple[float, float]:
    """The ends of the 95% interval, within the values that `measure` can take."""
    (least, most, _), margin = scale(measure), estimate.margin or 0
    return max(estimate.mean - margin, least), min(estimate.mean + margin, most)


def as_typed(cell: str) -> str:
    """A cell of results.csv without the apostrophe that keeps a spreadsheet from running it."""
    if cell.startswith(("('", "['", "((")):
        # Release 0.1.0 wrote a list as Python writes it.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return spelled(ast.literal_eval(cell))
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@", "'\t", "'\r")) else cell


def read_sweep(folder: Path) -> tuple[list[Row], list[Setup], Plan]:
    # In this order, since a sweep that goes on adds a cell to the second file before the first.
    rows = read_results(folder)
    stored = {cell.digest: cell.summary for cell in Cell.read_lines(folder / CELLS)}
    plan = _read_plan(folder, rows)
    rows = _shorten_paths(rows, stored.values(), plan)
    groups = summarise(rows)
    if any(row.digest not in stored for group in groups for row in group.runs):
        raise InputError(
            f"{folder} is damaged: {RESULTS} has a result that {CELLS} lacks. "
            f"Run the sweep's command again to rewrite {RESULTS}."
        )
    return rows, [Setup(group, [stored[row.digest] for row in group.runs], plan) for group in groups], plan


def _shorten_paths(rows: list[Row], summaries: Iterable[Summary], plan: Plan) -> list[Row]:
    """Return the rows without absolute paths, and take those out of `summaries` and `plan`."""
    named = [(key, value) for key, values in plan.values.items() for value in values]
    shorten = path_shortener([*named, *(item for row in rows for item in row.settings.items())])
    plan.values = {key: list(map(shorten, values)) for key, values in plan.values.items()}
    for each in summaries:
        each.notes, each.warnings = list(map(shorten, each.notes)), list(map(shorten, each.warnings))
    settings = ({key: shorten(cell) for key, cell in row.settings.items()} for row in rows)
    return [
        replace(row, settings=own, error=shorten(row.error)) for row, own in zip(rows, settings, strict=True)
    ]


def _read_plan(folder: Path, rows: list[Row]) -> Plan:
    if (folder / PLAN).exists():
        return Plan.parse(read_json(folder / PLAN), folder / PLAN)
    keys = rows[0].settings if rows else ()
    values = {key: dict.fromkeys(as_typed(row.settings[key]) for row in rows) for key in keys}
    return Plan(values={key: list(filter(None, each)) for key, each in values.items()}, complete=False)
