"""A table's schema: which columns are features, and of what kind."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedveil_core.arrays import Floats, Ints
from fedveil_core.config.data import DataConfig
from fedveil_core.data.tables.census import Census, take_census
from fedveil_core.data.tables.numbers import parse_numbers
from fedveil_core.data.tables.table import Cells, Table
from fedveil_core.data.tables.text import EMPTY_OR_NAME, listed, name_key, quoted
from fedveil_core.errors import InputError

MAX_VALUES = 100_000_000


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
    """Choose the feature columns, and take their categories and medians from `rows`."""

    def named(key: str, names: Iterable[str]) -> list[Cells]:
        return [table.column(name, asked_by=f"data.{key}") for name in names]

    unused = {*named("ignore", data.ignore), *named("label", data.labels)}
    kinds = dict.fromkeys(named("categorical", data.categorical), "categorical")
    kinds |= dict.fromkeys(named("numeric", data.numeric or ()), "numeric")
    lists = dict(data.categories or ())
    declared = dict(zip(named("categories", lists), lists.values(), strict=True))
    census = take_census(table, data)
    fitted = [
        Column(cells.name, tuple({cells.key(name): name for name in declared[cells]}.values()))
        if cells in declared
        else _fit_column(table, table.column(cells.name), rows, census, kinds.get(cells), notes)
        for cells in table.columns
        if cells not in unused
    ]
    # Sorted, so that the order of a file's columns does not change the model.
    columns = sorted(filter(None, fitted), key=lambda column: (name_key(column.name), column.name))
    if not columns:
        raise InputError(" ".join([f"{table.path} has no column to learn from, beside the label.", *notes]))
    return tuple(columns)


def _fit_column(
    table: Table, cells: Cells, rows: Ints, census: Census, kind: str | None, notes: list[str]
) -> Column | None:
    """`kind` is "numeric" or "categorical" if the config says so."""
    about = f"{table.path}: column {quoted(cells.name)}"
    if name_key(cells.name) in census.identifiers:
        notes.append(
            f"{about} seems to tell people or rows apart, as names, ids, dates and free text do, and was "
            "left out. If it holds measurements, list it in data.numeric, and if categories, in "
            "data.categorical. Otherwise add it to data.ignore."
        )
        return None
    distinct, codes = np.unique(cells.codes[rows], return_inverse=True)
    sample = parse_numbers(cells.texts[distinct])
    filled, numeric = rows[~sample.empty[codes]], np.isfinite(sample.values[codes])
    if len(filled) and (kind == "numeric" or (not kind and 2 * numeric.sum() > len(filled))):
        return Column(cells.name, fill=float(np.median(table.numbers(cells, filled))))

    if not (seen := list(cells.categories(rows))):
        notes.append(f"{about} is empty in the validation rows and was left out.")
        return None
    if not (common := census.common(cells.name, seen)):
        notes.append(
            f"{about} has only rare categories, which may give a person away, and was left out. To keep it, "
            "list its categories in data.categories."
        )
        return None
    if not kind and numeric.any():
        notes.append(f"{about} mixes text with numbers, and was read as categories.")
    return Column(cells.name, common)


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
    blank = np.ones(len(rows), bool)
    for column, cells in zip(columns, sources, strict=True):
        if column.categories:
            positions = cells.positions(column.categories, rows)
            blank &= positions == -1
            known = np.flatnonzero(positions >= 0)
            matrix[known, at + positions[known]] = 1
            if len(others := rows[positions == -2]):
                # Without the cell's text: notes are kept in the run folder, and a client's rows are not.
                notes.append(
                    f"{table.where(others.min(), cells)} is not among the schema's categories. Such cells "
                    f"count as empty: {len(others):,}. A category that is rare, or that the validation rows "
                    "lack, is learnt only if data.categories lists it."
                )
            notes += table.case_warnings(cells, column.categories, rows)
            empty_marks = cells.spellings(rows[positions == -1])
            if words := sorted(word for word in empty_marks if word.lower() in EMPTY_OR_NAME):
                notes.append(
                    f"{table.path}: in column {quoted(cells.name)}, {listed(words)} counts as an empty cell. "
                    "If it is a category, spell it out."
                )
        else:
            values = table.numbers(cells, rows)
            matrix[:, at] = np.where(empty := np.isnan(values), column.fill, values)
            blank &= empty
            if empty.any():
                notes.append(
                    f"{table.where(rows[empty].min(), cells)} is empty. Such cells were given the schema's "
                    f"middle value: {empty.sum():,} of {len(rows):,}."
                )
        at += len(column.feature_names)
    if blank.any():
        notes.append(
            f"{table.where(rows[blank].min(), sources[0])} is empty, as is every other feature there. Such "
            f"rows still count as records: {blank.sum():,}. Delete them if they hold units or are spare."
        )
    return matrix


def read_pixels(table: Table, names: Sequence[str], rows: Ints) -> NDArray[np.uint8]:
    """Return `rows` of the columns `names`, which must hold whole numbers from 0 to 255."""
    pixels = np.empty((len(rows), len(names)), np.uint8)
    for at, name in enumerate(names):
        cells = table.column(name, asked_by=f"a model of images with the columns {names[0]} to {names[-1]}")
        levels = table.numbers(cells, rows)
        if len(wrong := rows[~((levels >= 0) & (levels <= 255) & (levels % 1 == 0))]):
            raise table.error_at(wrong[0], cells, "is no pixel, which is a whole number from 0 to 255.")
        pixels[:, at] = levels
    return pixels
