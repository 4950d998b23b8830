"""The report of a sweep."""

from collections.abc import Iterable
from pathlib import Path

from fedveil._report import units
from fedveil._report.page import Block, write_page
from fedveil._report.sweep import projection, tables, tradeoffs
from fedveil._report.sweep.folder import read_sweep
from fedveil_bench.sweep.summaries import write_summaries


def write_sweep_report(folder: Path) -> Path:
    """Also writes summary.csv, which holds the numbers that the page shows."""
    rows, setups = read_sweep(folder)
    write_summaries(folder, [setup.group for setup in setups])
    sections: dict[str, Iterable[Block]] = {"Overview": tables.overview(rows, setups)}
    if setups:
        sections["Trade-offs"] = tradeoffs.blocks(setups)
        sections["Rules and attacks"] = tables.rules_by_attacks(setups)
        sections["All results"] = tables.summaries(setups)
        sections["Scores"] = tables.scores(setups)
        sections["Baselines and generator"] = tables.models(setups)
        sections["Round time"] = projection.blocks(setups)
    sections["Cells without a trained model"] = tables.unfinished(rows)
    varied = ", ".join(rows[0].settings) if rows else ""
    subtitle = units.count(len(rows), "cell") + (f" over {varied}" if varied else "")
    return write_page(folder, f"Sweep: {folder.resolve().name}", subtitle, sections)
