"""A table's schema: which columns are features, and of what kind."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedveil_core.arrays import Floats, Ints
from fedveil_core.config.data import DataConfig
from fedveil_core.data.tables.numbers import parse_numbers
from fedveil_core.data.tables.table import Cells, Table
from fedveil_core.data.tables.text import EMPTY_OR_NAME, listed, name_key, quoted
from fedveil_core.errors import InputError

MAX_CATEGORIES = 50
MAX_VALUES = 100_000_000

_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid|index)|id[\W_].*|row|no\.?|nr\.?|#|unnamed: 0)|.*[a-z]I[dD]")


@dataclass(frozen=True)
class Column:
    """A column of numbers, whose empty cells become `fill`, or of `categories`, with one indicator each."""

    name: str
    categories: tuple[str, ...] = ()
    fill: float = 0.0

    @property
    def feature_names(self) -> list[str]:
        return [f"{self.name} = {category}" for category in self.categories] or [self.name]


def fit_columns(table: Table, rows: Ints, data: DataConfig, notes: list[str]) -> tuple[Column, ...]:
    """Choose the feature columns from `rows` alone."""
    unused = {table.column(name, asked_by="data.ignore") for name in data.ignore}
    unused.add(table.column(data.label or "", asked_by="data.label"))
    categorical = {table.column(name, asked_by="data.categorical") for name in data.categorical}
    fitted = [
        _fit_column(table, table.column(cells.name), rows, notes, categorical=cells in categorical)
        for cells in table.columns
        if cells not in unused
    ]
    # Sorted, so that the order of a file's columns does not change the model.
    columns = sorted(filter(None, fitted), key=lambda column: (name_key(column.name), column.name))
    if not columns:
        raise InputError(" ".join([f"{table.path} has no column to learn from, beside the label.", *notes]))
    return tuple(columns)


def _fit_column(
    table: Table, cells: Cells, rows: Ints, notes: list[str], *, categorical: bool
) -> Column | None:
    about = f"{table.path}: column {quoted(cells.name)}"
    # Only these rows' texts: trying a million names as numbers would take long.
    distinct, codes = np.unique(cells.codes[rows], return_inverse=True)
    sample = parse_numbers(cells.texts[distinct])
    filled, numeric = rows[~sample.empty[codes]], np.isfinite(sample.values[codes])
    if not categorical and 2 * numeric.sum() > len(filled):
        values = table.numbers(cells, filled)
        if _is_row_id(cells):
            notes.append(f"{about} looks like a row id. If it is one, add it to data.ignore.")
        return Column(cells.name, fill=float(np.median(values)))

    counts = cells.categories(rows)
    if not counts:
        notes.append(f"{about} is empty in the validation rows and was left out.")
        return None
    if not categorical and len(counts) >= 10 and len(counts) > 0.8 * counts.total():
        notes.append(
            f"{about} looks like a row id, a date or free text, and was left out. Add it to data.ignore, "
            "rewrite it as plain numbers, or keep it with data.categorical."
        )
        return None
    if len(counts) > MAX_CATEGORIES:
        notes.append(
            f"{about} has {len(counts):,} categories. Only the commonest {MAX_CATEGORIES} are told apart."
        )
    if not categorical and numeric.any():
        notes.append(f"{about} mixes text with numbers, and was read as categories.")
    common = dict(counts.most_common(MAX_CATEGORIES))
    return Column(cells.name, tuple(category for category in counts if category in common))


def _is_row_id(cells: Cells) -> bool:
    """Named like an id, or whole numbers that never repeat and that rise or fill their range."""
    if _ID_NAME.fullmatch(cells.name):
        return True
    values = cells.numbers.values[cells.codes]
    values = values[np.isfinite(values)]
    if len(values) < 20 or (values % 1).any() or len(np.unique(values)) < len(values):
        return False
    return bool((np.diff(values) > 0).all() or np.ptp(values) < 2 * len(values))


def read_columns(table: Table, columns: Sequence[Column], rows: Ints, notes: list[str]) -> Floats:
    """Return `rows` as numbers in their own units, with categories as indicators."""
    sources = [table.column(column.name) for column in columns]
    width = sum(len(column.feature_names) for column in columns)
    if len(rows) * width > MAX_VALUES:
        raise InputError(
            f"{table.path}: {len(rows):,} rows of {width:,} features are more than the limit of "
            f"{MAX_VALUES:,} values. Use fewer rows, or add columns with many categories to data.ignore."
        )
    matrix, at = np.zeros((len(rows), width), order="F"), 0
    for column, cells in zip(columns, sources, strict=True):
        if column.categories:
            positions = cells.positions(column.categories, rows)
            known = np.flatnonzero(positions >= 0)
            matrix[known, at + positions[known]] = 1
            if len(others := rows[positions == -2]):
                # Without the cell's text: notes are kept in the run folder, and a client's rows are not.
                notes.append(
                    f"{table.where(others.min(), cells)} is not among "
                    f"the schema's categories. Such cells count as empty: {len(others):,}."
                )
            notes += table.case_warnings(cells, column.categories, rows)
            if words := sorted(
                w for w in cells.spellings(rows[positions == -1]) if w.lower() in EMPTY_OR_NAME
            ):
                notes.append(
                    f"{table.path}: in column {quoted(cells.name)}, {listed(words)} counts as an empty cell. "
                    "If it is a category, spell it out."
                )
        else:
            values = table.numbers(cells, rows)
            matrix[:, at] = np.where(empty := np.isnan(values), column.fill, values)
            if empty.any():
                notes.append(
                    f"{table.where(rows[empty].min(), cells)} is empty. Such cells were given the schema's "
                    f"middle value, {column.fill:g}: {empty.sum():,} of {len(rows):,}."
                )
        at += len(column.feature_names)
    return matrix


def read_pixels(table: Table, names: Sequence[str], rows: Ints) -> NDArray[np.uint8]:
    """Return `rows` of the columns `names`, which must hold whole numbers from 0 to 255."""
    pixels = np.empty((len(rows), len(names)), np.uint8)
    for at, name in enumerate(names):
        cells = table.column(name, asked_by=f"a model of images with the columns {names[0]} to {names[-1]}")
        levels = table.numbers(cells, rows)
        if len(wrong := rows[~((levels >= 0) & (levels <= 255) & (levels % 1 == 0))]):
            raise InputError(
                f"{table.where(wrong[0], cells)}: a pixel is a whole number from 0 to 255, "
                f"not {quoted(cells.text(wrong[0]))}."
            )
        pixels[:, at] = levels
    return pixels
