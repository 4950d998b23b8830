"""`fedveil sweep`: checks the cells, runs those that are left, and tells how it goes."""

import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fedveil._cli.sweep_checks import CellCheck
from fedveil._cli.terminal import harmless
from fedveil._report import units
from fedveil._report.live import LiveReport
from fedveil._report.page import REPORT
from fedveil._report.sweep import write_sweep_report
from fedveil._report.sweep.folder import METRICS, read_sweep
from fedveil._report.sweep.tables import for_the_terminal
from fedveil._report.sweep.typesetting import LATEX, MARKDOWN
from fedveil._run.display import console, print_blocks, progress_bar
from fedveil._run.runner import experiment
from fedveil_bench.sweep.data_files import pack_data
from fedveil_bench.sweep.grid import PRESETS, Cell, Choice, read_cells, spelled
from fedveil_bench.sweep.plan import write_plan
from fedveil_bench.sweep.results import RESULTS, write_results
from fedveil_bench.sweep.runner import CELLS, earlier_cells, finished_cells, run_cells
from fedveil_bench.sweep.summaries import ACCURACY
from fedveil_core.config.limits import shown
from fedveil_core.config.loading import find_toml
from fedveil_core.data.sources import local_copies
from fedveil_core.errors import FedveilError, InputError
from fedveil_core.parallel import open_executor
from fedveil_core.parallel.local import usable_cores
from fedveil_core.storage.files import writing
from fedveil_core.storage.folders import claim_folder, make_private

_MOST_REASONS = 20
_QUIET_SECONDS = 3


def run_sweep(
    source: str,
    folder: Path,
    overrides: Mapping[str, Any],
    jobs: int | None = None,
    *,
    scheduler: str | None = None,
    data: Path | None = None,
    metric: str = "accuracy",
) -> None:
    """`scheduler` is a Dask cluster's address, `data` a folder of local copies of the data sets, and `metric`
    the one that the table for a paper gives."""
    columns = {"accuracy" if column == ACCURACY else column: column for column in METRICS}
    if metric not in columns:
        raise InputError(f'--metric is "{shown(metric)}", and must be one of {", ".join(columns)}.')
    if jobs is not None and scheduler is not None:
        raise InputError(
            "--jobs counts local processes; a cluster runs a cell on each of its threads. Drop it."
        )
    copies = None if data is None else local_copies(data)
    if earlier := earlier_cells(folder):
        _tell(f"{folder} began before release 0.3.0, and keeps its defaults for planes and encryption.")
    cells = read_cells(find_toml(source, PRESETS), overrides, CellCheck(), copies, _telling_progress, earlier)
    _tell_refusals(cells)
    possible = [cell for cell in cells if cell.config]
    if not possible:
        raise InputError("no cell of this sweep can run.")

    errors: dict[str, str] = {}

    def write_so_far(_: None, live: bool) -> None:
        write_results(folder, cells, errors)
        write_sweep_report(folder, live)

    with claim_folder(folder):
        if any(folder.iterdir()) and not (folder / CELLS).exists():
            raise InputError(f"{folder} holds something other than a sweep. Choose a new or empty folder.")
        make_private(folder)
        with writing(folder / CELLS):
            (folder / CELLS).touch()
        finished = finished_cells(folder)
        left = [cell for cell in possible if cell.digest not in finished]
        _tell(f"{len(possible)} cells, {len(left)} still to run -> {folder}")
        write_plan(folder, cells, columns[metric])
        report = LiveReport(write_so_far)
        try:
            if left:
                with report.until_stopped():
                    report.begin()
                    _tell(f"Live report: {folder / REPORT}")
                    _run(left, folder, errors, jobs or usable_cores(), scheduler, report.refresh)
        except KeyboardInterrupt:
            _tell("Interrupted. Finished cells are saved, and the same command resumes the sweep.")
            raise
        finally:
            write_results(folder, cells, errors)
        print_blocks([for_the_terminal(read_sweep(folder)[1])], console())
        _tell(f"Report: {write_sweep_report(folder, live=False)}")
        if (folder / MARKDOWN).exists():
            _tell(f"Table: {folder / MARKDOWN} and {folder / LATEX}")
    print(folder / RESULTS)
    if errors:
        raise FedveilError(
            f"{len(errors)} of {len(possible)} cells failed; the same command tries them again."
        )


def _tell(line: str) -> None:
    console().print(harmless(line), soft_wrap=True)


def _telling_progress(choices: Iterator[Choice], count: int) -> Iterator[Choice]:
    _tell(f"Checking {count:,} cell{'s' * (count != 1)}.")
    start = told = time.monotonic()
    for done, choice in enumerate(choices, 1):
        yield choice
        if (now := time.monotonic()) - told > _QUIET_SECONDS:
            _tell(
                f"Checked {done:,} of {count:,}; about {(now - start) / done * (count - done):,.0f} s left."
            )
            told = now


def _tell_refusals(cells: list[Cell]) -> None:
    refused: dict[str, list[Cell]] = {}
    for cell in cells:
        if cell.refusal:
            refused.setdefault(cell.refusal, []).append(cell)
    for reason, alike in list(refused.items())[:_MOST_REASONS]:
        _tell(f"impossible: {len(alike)} like {_describe(alike[0])}: {reason}")
    if others := list(refused.values())[_MOST_REASONS:]:
        _tell(f"impossible: {sum(map(len, others)):,} more, for {len(others):,} other reasons")


def _run(
    cells: list[Cell],
    folder: Path,
    errors: dict[str, str],
    jobs: int,
    scheduler: str | None,
    after_cell: Callable[[], None],
) -> None:
    """Run the cells, and add to `errors`, by digest, why one failed."""
    cells, files = (cells, {}) if scheduler is None else pack_data(cells)
    with (
        open_executor(jobs, scheduler, files=files) as executor,
        progress_bar("cells", len(cells)) as advance,
    ):
        if scheduler is not None:
            sent = f", with {units.size(sum(map(len, files.values())))} of data" if files else ""
            _tell(f"Sent to {scheduler}{sent}; cells start as workers are free.")
        start = time.monotonic()
        for done, (cell, error, untrained) in enumerate(run_cells(cells, folder, experiment, executor), 1):
            minutes = (time.monotonic() - start) / done * (len(cells) - done) / 60
            outcome = f"UNTRAINED: {untrained}" if untrained else f"{minutes:.1f} min left"
            if error:
                errors[cell.digest], outcome = error, f"FAILED: {error}"
            advance(done, harmless(f"{done}/{len(cells)}  {_describe(cell)}  {outcome}"))
            if done < len(cells):
                after_cell()


def _describe(cell: Cell) -> str:
    return " ".join(
        f"{key}={shown(spelled(value))}" for key, value in cell.settings.items() if key != "data.path"
    )
