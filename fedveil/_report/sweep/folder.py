"""Reads a sweep folder: results.csv says which cells count, and cells.jsonl adds their details."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import Field

from fedveil._report import units
from fedveil._report.stored import Privacy, Stored
from fedveil_bench.sweep.results import RESULTS
from fedveil_bench.sweep.runner import CELLS
from fedveil_bench.sweep.summaries import (
    ACCURACY,
    RULE,
    VALIDATION_ACCURACY,
    Estimate,
    Group,
    Row,
    read_results,
    summarise,
)
from fedveil_core.errors import InputError

METRICS = {
    ACCURACY: "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro F1",
    "auc": "AUC",
}


class KeyCosts(Stored):
    bytes: int


class Costs(Stored):
    cpu_seconds: dict[str, dict[str, float]]
    bytes: dict[str, int]
    expansion: float | None = None
    keys: KeyCosts


class Summary(Stored):
    rounds_completed: int = Field(ge=1)
    parameters: int = Field(ge=1)
    bytes: int
    encryption: str | None = None
    privacy: Privacy | None = None
    costs: Costs
    notes: list[str] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)


class Cell(Stored):
    digest: str
    summary: Summary


@dataclass(frozen=True, eq=False)
class Setup:
    """One combination of settings, with the summary of each of its finished runs."""

    group: Group
    summaries: list[Summary]

    @property
    def measured_on(self) -> str:
        return "test" if ACCURACY in self.group.estimates else "validation"

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        """The group's, where `ACCURACY` is on the rows that the setup is `measured_on`."""
        own = self.group.estimates
        return own if ACCURACY in own else own | {ACCURACY: own[VALIDATION_ACCURACY]}

    @property
    def privacy(self) -> Privacy | None:
        return self.summaries[0].privacy

    @property
    def epsilon(self) -> float | None:
        """The largest of any run."""
        return self.group.estimates["epsilon"].most if self.has("epsilon") else None

    @property
    def is_oracle(self) -> bool:
        return self.group.settings.get(RULE) == "oracle"

    def has(self, measure: str) -> bool:
        return measure in self.estimates

    def mean(self, measure: str) -> float | None:
        return self.estimates[measure].mean if self.has(measure) else None

    def formatted(self, measure: str, places: int = 1, scale: float = 100, sign: str = "") -> str:
        """The mean ± the margin of its interval; by default, of a share in per cent."""
        if (found := self.estimates.get(measure)) is None:
            return units.MISSING
        text = f"{scale * found.mean:{sign}z.{places}f}"
        if found.margin is not None:
            text += f" ± {scale * found.margin:.{places}f}"
        # Cells of release 0.1.0 have accuracy alone.
        return text if found.count == len(self.group.runs) else f"{text} ({units.count(found.count, 'run')})"


def read_sweep(folder: Path) -> tuple[list[Row], list[Setup]]:
    stored = {cell.digest: cell.summary for cell in Cell.read_lines(folder / CELLS)}
    rows = read_results(folder)
    groups = summarise(rows)
    if any(row.digest not in stored for group in groups for row in group.runs):
        raise InputError(
            f"{folder} is damaged: {RESULTS} has a result that {CELLS} lacks. "
            f"Run the sweep's command again to rewrite {RESULTS}."
        )
    return rows, [Setup(group, [stored[row.digest] for row in group.runs]) for group in groups]
