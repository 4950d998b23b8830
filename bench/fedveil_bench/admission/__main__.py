"""python -m fedveil_bench.admission soundness | cost"""

import functools
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from fedveil_bench.admission.cost import MOST_REPEATS, compare
from fedveil_bench.admission.forgeries import FAMILIES
from fedveil_bench.admission.soundness import ACCURACY, AdmissionTrials
from fedveil_core.storage.files import append_record, read_records, require_format

FORMAT = 1
_LAYOUT_BY_SEED = ("flat", "paired", "flat", "long", "packed")

app = typer.Typer(add_completion=False)


@app.command()
def soundness(log: Path, attempts: int = 1000) -> None:
    """Try this many forgeries and as many honest uploads. Those that LOG already holds are not repeated."""
    trials, records = functools.cache(AdmissionTrials), read_records(log)[:attempts]
    for record in records:
        require_format(record.get("format"), FORMAT, log)
    for seed in range(len(records), attempts):
        family, layout = list(FAMILIES)[seed % len(FAMILIES)], _LAYOUT_BY_SEED[seed % len(_LAYOUT_BY_SEED)]
        record = {"format": FORMAT, "seed": seed, "family": family, "layout": layout}
        record |= asdict(trials(layout).forge(family, seed))
        record["honest_refused"] += trials(layout).admit_honest(seed) is not None
        append_record(log, record)
        records.append(record)

    print("| Family | Attempts | Evicted | Admitted | Changed the result | Largest error |")
    for family in FAMILIES:
        _print_row(family, [record for record in records if record["family"] == family])
    _print_row("All", records)
    refused = sum(record["honest_refused"] for record in records)
    print(f"{refused} of {3 * len(records):,} honest uploads were refused.")
    raise typer.Exit(int(refused > 0 or not all(record["error"] <= ACCURACY for record in records)))


def _print_row(name: str, records: list[dict[str, Any]]) -> None:
    checks, errors = Counter(record["refused"] for record in records), [record["error"] for record in records]
    changed = sum(not error <= ACCURACY for error in errors)
    counts = f"{len(records)} | {len(records) - checks[None]} | {checks[None]} | {changed}"
    print(f"| {name} | {counts} | {max(errors, default=0):.0e} |")


@app.command()
def cost(checkout: Path, repeats: Annotated[int, typer.Option(min=1, max=MOST_REPEATS)] = 21) -> None:
    """Compare the CPU time of admitting one upload with that in another CHECKOUT of fedveil."""
    if not (checkout / "bench/fedveil_bench/bare_round.py").is_file():
        raise typer.BadParameter(f"{checkout} is not a checkout of fedveil.")
    print("| N | Parameters | There, ms | Here, ms | Ratio |")
    for degree, size, there, here in compare(checkout, repeats):
        times = f"{1000 * there:.0f} | {1000 * here:.0f} | {here / there:.2f}"
        print(f"| {degree} | {size:,} | {times} |", flush=True)


if __name__ == "__main__":
    app()
