"""Tables of what only some setups measure: clients' scores, baselines, and the generator's quality."""

from collections.abc import Callable, Mapping, Sequence

from fedveil._report import units
from fedveil._report.page import Block, Table
from fedveil._report.sweep import naming
from fedveil._report.sweep.folder import Setup
from fedveil_bench.sweep.summaries import ACCURACY

Columns = Mapping[str, tuple[str, Callable[[Setup, str], str]]]
"""For each measure, its column's title and the function that formats a setup's value of it."""


def scores(setups: Sequence[Setup]) -> list[Block]:
    columns = {
        "honest_score": ("Honest clients", _decimals(3)),
        "lowest_honest_score": ("Lowest honest client", _decimals(3)),
        "uncovered_score": ("Uncovered client", _decimals(3)),
        "attacker_score": ("Attackers", _decimals(3)),
    }
    caption = (
        "Means over rounds. Under fbs a score is a reputation from −1 to 1; under fbs-paper the clients' "
        "scores sum to 1. A low score is not an accusation."
    )
    scored = [setup for setup in setups if any(map(setup.has, columns))]
    return _table("Scores by kind of client", scored, naming.differing(setups), columns, caption)


def models(setups: Sequence[Setup]) -> list[Block]:
    """Shown where the grid asks for baselines, or compares one setup with and without the generator."""
    keys = naming.differing(setups)
    alike = naming.split(setups, [key for key in keys if key != "model.generator"])
    asked = [
        setup
        for members in alike.values()
        for setup in members
        if len(members) > 1 or setup.has("centralised_accuracy")
    ]
    columns = {
        ACCURACY: ("Accuracy, %", Setup.formatted),
        "centralised_accuracy": ("Centralised, %", Setup.formatted),
        "client_alone_accuracy": ("A client alone, %", Setup.formatted),
        "validity": ("Validity, %", Setup.formatted),
        "proximity": ("Proximity", _decimals(2)),
        "sparsity": ("Sparsity", _decimals(1)),
        "training_flops": ("FLOPs to train", _whole),
        "inference_flops": ("FLOPs to apply", _whole),
    }
    caption = "FLOPs are for one row, and include the generator's where there is one."
    return _table("Accuracy, counterfactuals and FLOPs", asked, keys, columns, caption)


def _table(
    title: str, setups: Sequence[Setup], keys: list[str], columns: Columns, caption: str
) -> list[Block]:
    known = {name: each for name, each in columns.items() if any(s.has(name) for s in setups)}
    rows = [[naming.name(s, keys), *(show(s, name) for name, (_, show) in known.items())] for s in setups]
    header = ["Setup", *(heading for heading, _ in known.values())]
    return [Table(title, header, rows, caption)] if rows else []


def _decimals(places: int) -> Callable[[Setup, str], str]:
    return lambda setup, measure: setup.formatted(measure, places, scale=1)


def _whole(setup: Setup, measure: str) -> str:
    return f"{setup.mean(measure):,.0f}" if setup.has(measure) else units.MISSING
