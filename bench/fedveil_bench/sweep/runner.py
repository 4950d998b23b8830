"""Runs the cells that a folder does not hold yet."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, as_completed
from pathlib import Path
from typing import Any

from fedveil_bench.experiment import Experiment
from fedveil_bench.sweep.grid import Cell
from fedveil_core.config import Config
from fedveil_core.config.data import DataConfig
from fedveil_core.errors import FedveilError
from fedveil_core.storage.files import append_record, read_records, require_format
from fedveil_server.diagnosis import why_untrained

FORMAT = 1
CELLS = "cells.jsonl"

_GOLDEN = (5**0.5 - 1) / 2


def finished_cells(folder: Path) -> dict[str, dict[str, Any]]:
    """The summary of each finished cell, by digest."""
    records = read_records(folder / CELLS)
    for record in records:
        require_format(record.get("format"), FORMAT, folder / CELLS)
    return {record["digest"]: record["summary"] for record in records}


def run_cells(
    cells: Sequence[Cell],
    folder: Path,
    experiment: Experiment,
    executor: Executor,
    on_done: Callable[[Cell, str, str | None], None],
) -> None:
    """Store each result as it arrives. A cell that fails does not stop the others.

    `on_done` gets the cell, its error if it failed, and the reason if it ended with an untrained model.
    """
    futures = {executor.submit(_run_cell, experiment, config): cell for cell, config in _spread(cells)}
    for future in as_completed(futures):
        cell = futures[future]
        try:
            summary = future.result()
        except CancelledError:
            raise FedveilError(
                "the cluster's scheduler was lost, or cancelled the cells. The finished ones are kept; the "
                "same command runs the rest."
            ) from None
        except Exception as error:
            on_done(cell, str(error) if isinstance(error, FedveilError) else repr(error), None)
            continue
        append_record(
            folder / CELLS,
            {"format": FORMAT, "digest": cell.digest, "settings": cell.settings, "summary": summary},
        )
        on_done(cell, "", why_untrained(summary))


def _spread(cells: Sequence[Cell]) -> Iterator[tuple[Cell, Config]]:
    """Mix the cells evenly, so that the first tell how long the rest will take.

    Those with the same data and seed stay together, as a process keeps only its last few splits.
    """
    splits: dict[tuple[DataConfig, int], list[tuple[Cell, Config]]] = defaultdict(list)
    for cell in cells:
        if cell.config:
            splits[cell.config.data, cell.config.seed].append((cell, cell.config))
    for group in splits.values():
        yield from (group[place] for place in sorted(range(len(group)), key=lambda n: n * _GOLDEN % 1))


def _run_cell(experiment: Experiment, config: Config) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="fedveil-cell-") as folder:
        return experiment(config, Path(folder))
