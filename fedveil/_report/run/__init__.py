"""The report of one run, finished or not."""

from collections.abc import Iterable
from pathlib import Path

from fedveil._report import units
from fedveil._report.page import Block, Listing, write_page
from fedveil._report.run import costs, disclosures, overview, planes, progress, weights
from fedveil._report.run.folder import read_run
from fedveil_core.config import dump_config


def write_run_report(folder: Path) -> Path:
    run = read_run(folder)
    config = run.config
    attack = f", {config.attackers} attacking by {config.attack.kind}" if config.attackers else ""
    subtitle = (
        f"{units.count(config.clients, 'client')}{attack} · {config.model.name} model · "
        f"{units.count(config.rounds, 'round')} · seed {config.seed}"
    )
    sections: dict[str, Iterable[Block]] = {"Overview": overview.blocks(run)}
    if run.rounds:
        sections["Planes"] = planes.blocks(run)
        sections["Weights"] = weights.blocks(run)
        sections["Progress"] = progress.blocks(run)
        sections["Counterfactuals"] = overview.counterfactuals(run.summary)
        sections["Costs"] = costs.blocks(run)
    sections |= {"Disclosures": disclosures.blocks(run), "Config": [Listing(dump_config(config))]}
    return write_page(folder, f"Run: {config.aggregation.rule} on {config.data.name}", subtitle, sections)
