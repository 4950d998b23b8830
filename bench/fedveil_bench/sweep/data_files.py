"""Packs the data files that cells read, since a cluster's workers need not share the caller's disk."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedveil_bench.sweep.grid import Cell
from fedveil_core.config import build_config
from fedveil_core.data.sources import source_files
from fedveil_core.errors import InputError
from fedveil_core.storage.files import reading

MOST_BYTES = 1 << 30


def pack_data(cells: Sequence[Cell]) -> tuple[list[Cell], dict[str, bytes]]:
    """Return the cells with relative paths to their data, and the contents of the files, by relative path."""
    moved: dict[tuple[str, str], Path] = {}
    files: dict[str, Path] = {}
    packed, size = [], 0
    for cell in cells:
        if cell.config is None:
            packed.append(cell)
            continue
        data = cell.config.data
        for path in data.paths.values():
            if (source := (data.name, path)) not in moved:
                moved[source] = Path(f"data-{len(moved)}", Path(path).name)
                for file in source_files(data.name, Path(path)):
                    files[(moved[source] / file.path.relative_to(path)).as_posix()] = file.path
                    size += file.size
        paths = {key: moved[data.name, path].as_posix() for key, path in data.paths.items()}
        packed.append(replace(cell, config=build_config(cell.config.model_dump(), paths)) if paths else cell)
    if size > MOST_BYTES:
        raise InputError(
            f"the data files take {size >> 20:,} MiB, and at most {MOST_BYTES >> 20:,} MiB are sent to a "
            "cluster. Compress them, or sweep one data set at a time."
        )
    with reading(Path("the data files")):
        return packed, {name: file.read_bytes() for name, file in files.items()}
