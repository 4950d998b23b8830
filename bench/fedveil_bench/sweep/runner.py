"""Runs the cells that a folder does not hold yet."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, as_completed
from pathlib import Path
from typing import Any

from fedveil_bench.experiment import Experiment
from fedveil_bench.sweep.grid import Cell
from fedveil_core.errors import FedveilError, without_cells
from fedveil_core.parallel import ClusterLost
from fedveil_core.storage.files import append_record, read_records, require_format
from fedveil_proto.transport.service import PROTOCOL
from fedveil_server.diagnosis import why_untrained

FORMAT = 1
CELLS = "cells.jsonl"


def finished_cells(folder: Path) -> dict[str, dict[str, Any]]:
    """The record of each finished cell, by digest, with its `summary` and the `protocol` that ran it."""
    records = read_records(folder / CELLS)
    for record in records:
        require_format(record.get("format"), FORMAT, folder / CELLS)
    return {record["digest"]: {"protocol": 1} | record for record in records}


def earlier_cells(folder: Path) -> set[str]:
    """The digests of all finished cells if the sweep began under protocol 1, whose defaults it then keeps."""
    finished = finished_cells(folder) if os.path.isfile(folder / CELLS) else {}
    return set(finished) if any(record["protocol"] == 1 for record in finished.values()) else set()


def run_cells(
    cells: Sequence[Cell], folder: Path, experiment: Experiment, executor: Executor
) -> Iterator[tuple[Cell, str, str | None]]:
    """Run possible `cells`, and store each result in `folder` as it arrives. A failure stops no other cell.

    Yields:
        Each cell as it ends, its error if it failed, and the reason if it left its model untrained.
    """
    futures = {executor.submit(_run_cell, experiment, cell): cell for cell in sorted(cells, key=_place)}
    for future in as_completed(futures):
        cell = futures[future]
        try:
            summary = future.result()
        except ClusterLost:
            raise
        except Exception as error:
            yield cell, without_cells(error) if isinstance(error, FedveilError) else repr(error), None
            continue
        record = {"format": FORMAT, "digest": cell.digest, "settings": cell.settings, "summary": summary}
        append_record(folder / CELLS, record | {"protocol": PROTOCOL})
        yield cell, "", why_untrained(summary)


def _place(cell: Cell) -> tuple[str, int, str]:
    """Cells with the same data and seed stay together, as a process keeps only its last few splits.

    Their digests mix them, so that the first tell how long the rest will take.
    """
    assert cell.config is not None
    return repr(cell.config.data), cell.config.seed, cell.digest


def _run_cell(experiment: Experiment, cell: Cell) -> dict[str, Any]:
    assert cell.config is not None
    with tempfile.TemporaryDirectory(prefix="fedveil-cell-") as folder:
        return experiment(cell.config, Path(folder))
