"""The report of a sweep."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from fedveil._report import units
from fedveil._report.page import Block, Choice, write_page
from fedveil._report.sweep import projection, tables, tradeoffs
from fedveil._report.sweep.folder import METRICS, Setup, read_sweep
from fedveil_bench.sweep.summaries import write_summaries


def write_sweep_report(folder: Path) -> Path:
    """Also writes summary.csv, which holds the numbers that the page shows."""
    rows, setups = read_sweep(folder)
    write_summaries(folder, [setup.group for setup in setups])
    sections: dict[str, Iterable[Block]] = {"Overview": tables.overview(rows, setups)}
    if setups:
        sections["Trade-offs"] = _by_metric(setups, tradeoffs.blocks)
        sections["Rules and attacks"] = _by_metric(setups, tables.rules_by_attacks)
        sections["All results"] = tables.summaries(setups)
        sections["Scores"] = tables.scores(setups)
        sections["Baselines and generator"] = tables.models(setups)
        sections["Round time"] = projection.blocks(setups)
    sections["Cells without a trained model"] = tables.unfinished(rows)
    varied = ", ".join(rows[0].settings) if rows else ""
    subtitle = units.count(len(rows), "cell") + (f" over {varied}" if varied else "")
    return write_page(folder, f"Sweep: {folder.resolve().name}", subtitle, sections)


def _by_metric(setups: Sequence[Setup], blocks: Callable[[Sequence[Setup], str], list[Block]]) -> list[Block]:
    """A menu of the metrics, each with the `blocks` of the setups that have it."""
    options = {}
    for metric, title in METRICS.items():
        if (having := [setup for setup in setups if setup.has(metric)]) and (found := blocks(having, metric)):
            options[title] = found
    return [Choice("Metric", options)] if len(options) > 1 else next(iter(options.values()), [])
