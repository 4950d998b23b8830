"""The report of one run, finished or not."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from fedveil._report import units
from fedveil._report.page import Block, Listing, Text, write_page
from fedveil._report.run import costs, disclosures, overview, planes, progress, synthetic, weights
from fedveil._report.run.folder import read_run
from fedveil_core.config import Config, dump_config
from fedveil_core.config.data import GIVEN


def write_run_report(folder: Path) -> Path:
    run = read_run(folder)
    config = run.config
    attack = f", {config.attackers} attacking by {config.attack.kind}" if config.attackers else ""
    data = "your own data" if config.data.name == GIVEN else config.data.name
    model = "your own" if config.model.name == GIVEN else config.model.name
    subtitle = (
        f"{units.count(config.clients, 'client')}{attack} · {model} model · "
        f"{units.count(config.rounds, 'round')} · seed {config.seed}"
    )
    sections: dict[str, Iterable[Block]] = {"Overview": overview.blocks(run)}
    sections["Synthetic rows"] = synthetic.blocks(folder)
    if run.rounds:
        sections["Planes"] = planes.blocks(run)
        sections["Weights"] = weights.blocks(run)
        sections["Progress"] = progress.blocks(run)
        sections["Counterfactuals"] = overview.counterfactuals(run.summary)
        sections["Costs"] = costs.blocks(run)
    sections |= {"Disclosures": disclosures.blocks(run), "Config": _config(config)}
    return write_page(folder, f"Run: {config.aggregation.rule} on {data}", subtitle, sections)


def _config(config: Config) -> Iterator[Block]:
    if config.data.name == GIVEN:
        yield Text(
            "The model and each client's rows were given to fedveil.simulate, so the keys that would load "
            "and split data or build a predictor were not used. A train hook does not show here.",
            "aside",
        )
    yield Listing(dump_config(config))
