"""Reads a sweep file, and expands it into cells."""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedveil_core.config import Config, build_config, dump_config, flatten, read_toml
from fedveil_core.config.loading import FORMAT, require_known_key, with_absolute_paths
from fedveil_core.config.section import nearest
from fedveil_core.data.sources import source_files
from fedveil_core.errors import InputError
from fedveil_core.storage.files import require_format

PRESETS = Path(__file__).parent / "presets"
MOST_CELLS = 100_000

_TABLES = ["base", "grid", "format"]
_COLUMN_LISTS = ("data.ignore", "data.categorical")
_DEFAULTS = {"transport": "inprocess", "encryption.workers": 0, "evaluation.baselines": False}


@dataclass(frozen=True)
class Cell:
    """`settings` are what the grid varies. A cell that cannot run has a `refusal` and no config."""

    settings: dict[str, Any]
    config: Config | None = None
    digest: str = ""
    refusal: str = ""


def read_cells(
    path: Path,
    overrides: Mapping[str, Any],
    check: Callable[[Config], None],
    copies: Mapping[str, Path] | None = None,
) -> list[Cell]:
    """Return the cells of the sweep file at `path`, in the order of its grid.

    Args:
        overrides: Values by dotted key. A list is an axis, and replaces the grid's list for that key.
        check: Raises `InputError` for a config that cannot run, which becomes that cell's refusal.
        copies: By data set, the `data.path` of cells that have none.
    """
    tables = read_toml(path)
    for name in tables.keys() - _TABLES:
        suggestion = nearest(name, _TABLES)
        raise InputError(f'{path}: unknown table "{name}"; a sweep has [base] and [grid].{suggestion}')
    require_format(tables.get("format", FORMAT), FORMAT, path)
    if not tables.keys() & {"base", "grid"}:
        raise InputError(f"{path} has no [base] and no [grid], so there is nothing to run.")
    base, grids = tables.get("base", {}), tables.get("grid", {})
    grids = grids if isinstance(grids, list) else [grids]
    if not all(isinstance(table, dict) for table in (base, *grids)):
        raise InputError(f"{path}: base and grid must be tables, written [base] and [grid].")
    for key in (*flatten(base), *overrides):
        require_known_key(key)
    fixed = {key: value for key, value in overrides.items() if not _is_axis(key, value)}
    replaced = {key: [value] if key in fixed else value for key, value in overrides.items()}

    cells: dict[str, Cell] = {}
    stamps = functools.cache(_stamps)
    for grid in map(flatten, grids):
        axes = grid | {key: values for key, values in replaced.items() if key in grid or key not in fixed}
        for chosen in _expand(axes, path):
            layers = [with_absolute_paths(layer, path.parent) for layer in (_DEFAULTS, base, chosen)]
            settings = {key: fixed.get(key, value) for key, value in chosen.items()}
            try:
                config = build_config(*layers, with_absolute_paths(fixed, Path()))
                if copies and config.data.path is None and config.data.name in copies:
                    config = build_config(config.model_dump(), {"data.path": copies[config.data.name]})
                files = stamps(config.data.name, config.data.path) if config.data.path else ""
                check(config)
                # A result is reused only for the same config, and data files of the same size and age.
                digest = hashlib.sha256((dump_config(config) + files).encode()).hexdigest()
                # The letter keeps a spreadsheet from reading a digest such as 12e3 as a number.
                cell = Cell(settings, config, f"c{digest[:20]}")
            except InputError as error:
                cell = Cell(settings, refusal=str(error).replace("\n", " "))
            cells.setdefault(cell.digest or repr(settings), cell)
    return list(cells.values())


def _is_axis(key: str, value: Any) -> bool:
    """A list is several values, except that one list of column names is one value."""
    return isinstance(value, list) and (key not in _COLUMN_LISTS or any(isinstance(v, list) for v in value))


def _expand(axes: dict[str, Any], path: Path) -> Iterator[dict[str, Any]]:
    choices = []
    for key, values in axes.items():
        if not isinstance(values, list) or not values:
            raise InputError(f'{path}: "{key}" in [grid] must be a list of at least one value.')
        # A list of tables is one axis whose keys change together.
        choices.append([flatten(value) if isinstance(value, dict) else {key: value} for value in values])
    for key in {key for axis in choices for choice in axis for key in choice}:
        require_known_key(key)
    if (count := math.prod(map(len, choices))) > MOST_CELLS:
        raise InputError(f"{path}: the grid has {count:,} cells, and the limit is {MOST_CELLS:,}.")
    for combination in itertools.product(*choices):
        yield {key: value for choice in combination for key, value in choice.items()}


def _stamps(name: str, path: str) -> str:
    if not Path(path).exists():
        raise InputError(f"data.path: {path} does not exist.")
    return hashlib.sha256(repr(source_files(name, Path(path))).encode()).hexdigest()
