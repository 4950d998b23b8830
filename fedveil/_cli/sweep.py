"""`fedveil sweep`: checks the cells, runs those that are left, and tells how it goes."""

import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedveil._cli.sweep_checks import CellCheck
from fedveil._report import units, write_report
from fedveil._report.sweep.terminal import terminal_table
from fedveil._run.display import console, progress_bar
from fedveil._run.runner import experiment
from fedveil_bench.sweep.data_files import pack_data
from fedveil_bench.sweep.grid import PRESETS, Cell, read_cells
from fedveil_bench.sweep.results import RESULTS, write_results
from fedveil_bench.sweep.runner import CELLS, finished_cells, run_cells
from fedveil_core.config.loading import find_toml
from fedveil_core.data.sources import local_copies
from fedveil_core.errors import FedveilError, InputError
from fedveil_core.parallel import open_executor
from fedveil_core.parallel.local import usable_cores
from fedveil_core.storage.files import writing
from fedveil_core.storage.folders import claim_folder


def run_sweep(
    source: str,
    folder: Path,
    overrides: Mapping[str, Any],
    jobs: int | None = None,
    *,
    scheduler: str | None = None,
    data: Path | None = None,
) -> None:
    """`scheduler` is a Dask cluster's address, and `data` a folder of local copies of the data sets."""
    if jobs is not None and scheduler is not None:
        raise InputError(
            "--jobs counts local processes; a cluster runs a cell on each of its threads. Drop it."
        )
    copies = None if data is None else local_copies(data)
    cells = read_cells(find_toml(source, PRESETS), overrides, CellCheck(), copies)
    for reason, count in Counter(cell.refusal for cell in cells if cell.refusal).items():
        example = next(cell for cell in cells if cell.refusal == reason)
        console().print(f"impossible: {count} like {_describe(example)}: {reason}", soft_wrap=True)
    possible = [cell for cell in cells if cell.config]
    if not possible:
        raise InputError("no cell of this sweep can run.")

    errors: dict[str, str] = {}
    with claim_folder(folder):
        if any(folder.iterdir()) and not (folder / CELLS).exists():
            raise InputError(f"{folder} holds something other than a sweep. Choose a new or empty folder.")
        with writing(folder / CELLS):
            (folder / CELLS).touch()
        finished = finished_cells(folder)
        left = [cell for cell in possible if cell.digest not in finished]
        console().print(f"{len(possible)} cells, {len(left)} still to run -> {folder}", soft_wrap=True)
        try:
            if left:
                _run(left, folder, errors, jobs or usable_cores(), scheduler)
        finally:
            write_results(folder, cells, errors)
        console().print(terminal_table(folder))
        console().print(f"Report: {write_report(folder)}", soft_wrap=True)
    print(folder / RESULTS)
    if errors:
        raise FedveilError(
            f"{len(errors)} of {len(possible)} cells failed; the same command tries them again."
        )


def _run(cells: list[Cell], folder: Path, errors: dict[str, str], jobs: int, scheduler: str | None) -> None:
    """Run the cells, and add to `errors`, by digest, why one failed."""
    cells, files = (cells, {}) if scheduler is None else pack_data(cells)
    with (
        open_executor(jobs, scheduler, files=files) as executor,
        progress_bar("cells", len(cells)) as advance,
    ):
        if scheduler is not None:
            sent = f", with {units.size(sum(map(len, files.values())))} of data" if files else ""
            console().print(f"Sent to {scheduler}{sent}; cells start as workers are free.", soft_wrap=True)
        start = time.monotonic()
        for done, (cell, error, untrained) in enumerate(run_cells(cells, folder, experiment, executor), 1):
            minutes = (time.monotonic() - start) / done * (len(cells) - done) / 60
            outcome = f"UNTRAINED: {untrained}" if untrained else f"{minutes:.1f} min left"
            if error:
                errors[cell.digest], outcome = error, f"FAILED: {error}"
            advance(done, f"{done}/{len(cells)}  {_describe(cell)}  {outcome}")


def _describe(cell: Cell) -> str:
    return " ".join(f"{key}={value}" for key, value in cell.settings.items() if key != "data.path")
