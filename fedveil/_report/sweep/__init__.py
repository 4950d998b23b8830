"""The report of a sweep."""

from pathlib import Path

from fedveil._report import units
from fedveil._report.page import Section, write_page
from fedveil._report.sweep import measures, projection, tables, tradeoffs
from fedveil._report.sweep.folder import read_sweep
from fedveil_bench.sweep.summaries import write_summaries


def write_sweep_report(folder: Path) -> Path:
    """Also writes summary.csv, which holds the numbers that the page shows."""
    sweep = read_sweep(folder)
    write_summaries(folder, [setup.group for setup in sweep.setups])
    varied = ", ".join(sweep.rows[0].settings) if sweep.rows else ""
    sections = [Section("Overview", tables.overview(sweep))]
    if sweep.setups:
        sections += [
            Section("Trade-offs", tradeoffs.blocks(sweep.setups)),
            Section("Rules and attacks", tables.rules_by_attacks(sweep.setups)),
            Section("All results", tables.summaries(sweep.setups)),
            Section("Scores", measures.scores(sweep.setups)),
            Section("Baselines and generator", measures.models(sweep.setups)),
            Section("Round time", projection.blocks(sweep.setups)),
        ]
    sections.append(Section("Cells without a trained model", tables.unfinished(sweep.rows)))
    subtitle = units.count(len(sweep.rows), "cell") + (f" over {varied}" if varied else "")
    return write_page(folder, f"Sweep: {folder.resolve().name}", subtitle, sections)
