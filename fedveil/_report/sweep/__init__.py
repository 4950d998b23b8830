"""The report of a sweep."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from fedveil._report import units
from fedveil._report.page import Block, Choice, Table, Text, write_page
from fedveil._report.sweep import network, setting, tables, tradeoffs
from fedveil._report.sweep.cost_table import CostTable, cost_table
from fedveil._report.sweep.folder import METRICS, Setup, read_sweep
from fedveil._report.sweep.typesetting import LATEX, MARKDOWN, write_tables
from fedveil_bench.sweep.summaries import write_summaries
from fedveil_core.storage.folders import is_claimed


def write_sweep_report(folder: Path, live: bool | None = None) -> Path:
    """Also writes summary.csv, which holds the numbers that the page shows, and the table for a paper.

    By default, the page is live while the sweep goes on.
    """
    rows, everything, plan = read_sweep(folder)
    live = is_claimed(folder) if live is None else live
    setups = [setup for setup in everything if setup.classifies]
    table = cost_table(setups, plan) if setups else None
    write_summaries(folder, [setup.group for setup in everything])
    write_tables(folder, table)
    sections: dict[str, Iterable[Block]] = {"Overview": tables.overview(rows, everything, live=live)}
    if table:
        sections["Costs"] = _costs(table)
        sections["Trade-offs"] = _by_metric(setups, tradeoffs.blocks)
        sections["Rules and attacks"] = _by_metric(setups, tables.rules_by_attacks)
    if everything:
        sections["All results"] = tables.summaries(everything)
        sections["Time on a network"] = network.blocks(everything)
    sections["Cells without a trained model"] = tables.unfinished(rows)
    sections["Config"] = setting.config(plan)
    varied = ", ".join(rows[0].settings) if rows else ""
    cells = units.count(len(rows), "cell") + (f" over {varied}" if varied else "")
    subtitle = " · ".join(filter(None, (setting.described(plan), cells)))
    return write_page(folder, f"Sweep: {folder.resolve().name}", subtitle, sections, live=live)


def _costs(table: CostTable) -> list[Block]:
    numeric = range(table.first_number, len(table.columns))
    return [
        Table("What privacy costs", table.columns, table.rows, " ".join(table.notes), numeric),
        Text(f"{MARKDOWN} and {LATEX}, beside this page, hold this table for a paper.", "aside"),
    ]


def _by_metric(setups: Sequence[Setup], blocks: Callable[[Sequence[Setup], str], list[Block]]) -> list[Block]:
    """A menu of the metrics, each with the `blocks` of the setups that have it."""
    options = {}
    for metric, title in METRICS.items():
        if (having := [setup for setup in setups if setup.has(metric)]) and (found := blocks(having, metric)):
            options[title] = found
    return [Choice("Metric", options)] if len(options) > 1 else next(iter(options.values()), [])
