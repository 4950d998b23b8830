"""What a person sees while a run goes on, and when it ends."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Column, Table

from fedveil._report import page, turns, units
from fedveil._report.run import overview
from fedveil._report.run.folder import read_run
from fedveil_core.config import Config
from fedveil_core.config.data import GIVEN
from fedveil_core.privacy import plan_privacy
from fedveil_core.storage.text import printable
from fedveil_server.progress import progress_to
from fedveil_server.records import Record

_NAMED = 3


def console(*, stderr: bool = True) -> Console:
    """Users' text is never read as markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def tell(line: str, screen: Console | None = None) -> None:
    """Print one line, by default to standard error. It is not wrapped, so that a path in it can be copied."""
    (screen or console()).print(printable(line), soft_wrap=True)


def print_blocks(blocks: Iterable[page.Block], screen: Console) -> None:
    """Print the text, facts and tables among a report's `blocks`."""
    for block in blocks:
        if isinstance(block, page.Text):
            screen.print(printable(block.text))
        elif isinstance(block, page.Facts):
            columns = [Column(style=style, overflow="fold") for style in ("none", "bold", "none")]
            rows = [(fact.label, fact.value, fact.detail) for fact in block.facts]
            screen.print("", _table(columns, rows), "", sep="\n")
        elif isinstance(block, page.Table):
            columns = [
                Column(
                    printable(heading), justify="right" if at in block.numeric else "left", overflow="fold"
                )
                for at, heading in enumerate(block.columns)
            ]
            parts = printable(block.title), _table(columns, block.rows), printable(block.caption)
            screen.print("", *filter(None, parts), sep="\n")


def _table(columns: list[Column], rows: Iterable[Iterable[str]]) -> Table:
    table = Table(*columns, show_header=bool(columns[0].header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    return table


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int, str], None]]:
    """Yield a function that takes how much is done and a line to print. The bar shows on a terminal only."""
    screen = console()
    columns = label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bar:
        task = bar.add_task(label, total=total)

        def advance(done: int, line: str) -> None:
            bar.update(task, completed=done)
            tell(line, screen)

        yield advance


@contextmanager
def showing_progress(config: Config, folder: Path, *, enabled: bool) -> Iterator[Callable[[Record], None]]:
    if not enabled:
        yield lambda _: None
        return
    attack = f" ({config.attackers} attacking by {config.attack.kind})" if config.attackers else ""
    encryption = "CKKS" if config.encrypted else "no encryption"
    data = "your data" if config.data.name == GIVEN else config.data.name
    tell(
        f"{data}, {config.clients} clients{attack}, {config.aggregation.rule}, {encryption}, "
        f"{config.transport} -> {folder}"
    )
    tell(f"Live report: {folder / page.REPORT}")
    for warning in plan.warnings if (plan := plan_privacy(config)) else []:
        tell(f"warning: {warning}")
    with (
        progress_bar("rounds", config.rounds) as advance,
        progress_to(lambda line: print(line, file=sys.stderr, flush=True)),
    ):
        yield lambda record: advance(record["round"], _round_line(record, config))


def print_summary(folder: Path) -> None:
    """Print the Overview of the run's report."""
    run, screen = read_run(folder), console(stderr=False)
    print_blocks([page.Facts(overview.facts(run)), *overview.remarks(run)], screen)
    screen.line()
    tell(f"Report: {folder / page.REPORT}", screen)


def round_score(record: Record, which: str) -> str:
    """A round's loss or accuracy on the "test" or "validation" rows, also balanced if a class is rare."""
    if f"{which}_loss" in record:
        return f"loss {units.metric(record[f'{which}_loss'])}"
    balanced = record.get(f"{which}_balanced_accuracy")
    return f"accuracy {record[f'{which}_accuracy']:.1%}" + (
        "" if balanced is None else f" (balanced {balanced:.1%})"
    )


def _round_line(record: Record, config: Config) -> str:
    parts = [f"round {record['round']:>{len(str(config.rounds))}}/{config.rounds}"]
    if record["test_accuracy"] is not None or "test_loss" in record:
        parts.append(round_score(record, "test"))
    elif record.keys() & {"validation_accuracy", "validation_loss"}:
        parts.append(f"validation {round_score(record, 'validation')}")
    clients = record["clients"]
    if config.attackers and (weight := turns.attackers_weight(record, config)) != turns.UNDEFINED:
        told = f": {weight}" if isinstance(weight, str) else f"' weight {units.percent(weight):>5}"
        parts.append(f"attackers{told}")
    parts.append(f"{record['wall_seconds']:.1f} s")
    if record.get("fallback"):
        parts.append(f"too few updates for the rule: used {record['fallback']}")
    if record["kept"]:
        parts.append(f"model kept: {record['kept']}")
    elif out := [name for name, e in clients.items() if e["weight"] == 0 and e["status"] != "not-sampled"]:
        parts.append(f"no weight: {', '.join(out) if len(out) <= _NAMED else f'{len(out)} clients'}")
    return "  ".join(parts)
