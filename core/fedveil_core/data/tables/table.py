"""A table in memory: compact columns of text, read as numbers or categories on demand."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedveil_core.arrays import Floats, Ints
from fedveil_core.data.tables.numbers import Numbers, parse_numbers
from fedveil_core.data.tables.records import Dialect, Records, open_records, refuse_oversize
from fedveil_core.data.tables.text import category_key, listed, name_key, quoted, spelling, tidy
from fedveil_core.errors import InputError

_BLANK = " \t\n\xa0\x1a"


@dataclass(frozen=True, eq=False)
class Cells:
    """One column. Row i holds `texts[codes[i]]`, so a text that repeats is seldom stored or parsed again."""

    name: str
    codes: Ints
    texts: NDArray[Any]

    @cached_property
    def numbers(self) -> Numbers:
        return parse_numbers(self.texts)

    def text(self, row: int) -> str:
        return str(self.texts[self.codes[row]])

    def categories(self, rows: Ints) -> Counter[str]:
        """Count the categories in `rows`, each under its commonest spelling."""
        spellings: dict[str, Counter[str]] = defaultdict(Counter)
        for code, count in zip(*np.unique(self.codes[rows], return_counts=True), strict=True):
            if shown := spelling(self.texts[code]):
                spellings[category_key(shown)][shown] += int(count)
        in_order = [spellings[key] for key in sorted(spellings)]
        return Counter({max(sorted(seen), key=seen.__getitem__): seen.total() for seen in in_order})

    def positions(self, categories: Sequence[str], rows: Ints) -> Ints:
        """Where each of `rows` stands in `categories`: −1 for an empty cell, −2 for another category."""
        known = {"": -1} | {category_key(category): at for at, category in enumerate(categories)}
        return np.array([known.get(category_key(text), -2) for text in self.texts])[self.codes[rows]]


@dataclass(frozen=True, eq=False)
class Table:
    path: Path
    columns: list[Cells]
    row_numbers: Ints
    delimiter: str | None
    decimal: str
    """`data.decimal`, which decides only where nothing in the file does."""
    notes: list[str]

    def __len__(self) -> int:
        return len(self.row_numbers)

    def where(self, row: int, cells: Cells) -> str:
        return f"{self.path}, row {self.row_numbers[row]}, column {quoted(cells.name)}"

    def column(self, name: str, *, asked_by: str = "the model") -> Cells:
        found = self._by_key.get(name_key(name), [])
        if len(found) > 1:
            found = [cells for cells in found if cells.name == name] or found
        if (count := len(found)) > 1:
            raise InputError(f"{self.path} has {count} columns named {quoted(name)}. Rename all but one.")
        if not found:
            close = difflib.get_close_matches(name_key(name), self._by_key, n=1)
            hint = f" The nearest is {quoted(self._by_key[close[0]][0].name)}." if close else ""
            raise InputError(
                f"{self.path} has no column {quoted(name)}, which {asked_by} asks for.{hint} "
                f"Its header row reads {listed([cells.name for cells in self.columns])}."
            )
        return found[0]

    def numbers(self, cells: Cells, rows: Ints) -> Floats:
        """Read `rows` of a column of numbers; an empty cell gives NaN."""
        parsed, codes = cells.numbers, cells.codes[rows]
        values = parsed.values[codes]
        if (wrong := np.isnan(values) & ~parsed.empty[codes]).any():
            row = rows[wrong].min()
            raise InputError(
                f"{self.where(row, cells)}: {quoted(cells.text(row))} is not a number, in a column of "
                "numbers. Correct or empty the cell, or list the column in data.categorical or data.ignore."
            )
        if (ambiguous := parsed.ambiguous[codes]).any():
            mark = self._decimal_mark(cells, rows[ambiguous].min())
            grouped = ambiguous & (parsed.marks[codes] != mark)
            values[grouped] = np.round(values[grouped] * 1000, 6)
        return values

    def _decimal_mark(self, cells: Cells, row: int) -> str:
        proven = cells.numbers.proven_marks or self._proven_marks
        if len(proven) == 1:
            return next(iter(proven))
        if self.decimal != "auto":
            return "." if self.decimal == "point" else ","
        # Semicolons come from regions that write a decimal comma.
        if self.delimiter != ";" and not (cells.numbers.marks == ",").any():
            return "."
        raise InputError(
            f"{self.where(row, cells)}: {quoted(cells.text(row))} may hold a decimal mark or a thousands "
            'separator, and the rest of the file does not settle which. Set data.decimal to "point" or '
            '"comma", or save the numbers without separators.'
        )

    @cached_property
    def _proven_marks(self) -> set[str]:
        return set().union(*(cells.numbers.proven_marks for cells in self.columns))

    @cached_property
    def _by_key(self) -> dict[str, list[Cells]]:
        by_key = defaultdict(list)
        for cells in self.columns:
            by_key[name_key(cells.name)].append(cells)
        return dict(by_key)


def read_table(path: Path, expected: Sequence[str], dialect: Dialect) -> Table:
    """Read the table whose header holds the `expected` column names."""
    with open_records(path, expected, dialect) as records:
        names = [tidy(name) for name in records.header]
        if not names:
            raise InputError(f"{path} is empty.")
        notes = list(records.notes)
        codes: list[list[Ints]] = [[] for _ in names]
        texts: list[list[NDArray[Any]]] = [[] for _ in names]
        row_numbers, stored, count = [], [0] * len(names), 0
        for numbers, block in _data_rows(path, records, notes):
            count += len(block)
            refuse_oversize(path, count, len(names))
            row_numbers.append(numbers)
            for at, column in enumerate(block.T):
                local, distinct = pd.factorize(column)
                codes[at].append(local.astype(np.int32) + stored[at])
                texts[at].append(distinct.astype(np.dtypes.StringDType()))
                stored[at] += len(distinct)
    if not count:
        raise InputError(f"{path} has no rows under its header, {listed(names)}.")

    columns = []
    for position, name in enumerate(names, 1):
        cells = Cells(name, np.concatenate(codes.pop(0)), np.concatenate(texts.pop(0)))
        if name:
            columns.append(cells)
        elif any(map(str.strip, cells.texts)):
            notes.append(f"{path}: column {position} has no name and was left out.")
    return Table(path, columns, np.concatenate(row_numbers), records.delimiter, dialect.decimal, notes)


def _data_rows(path: Path, records: Records, notes: list[str]) -> Iterator[tuple[Ints, NDArray[Any]]]:
    """Yield blocks of row numbers and cells, without blank rows, comments and repeats of the header."""
    header, width, first_row, comments = records.header, len(records.header), records.first_row, 0
    for block in records.blocks:
        # Three cells show that a row is an ordinary one, as nearly all are. The others get a closer look.
        keep = [
            last not in (None, header[-1]) and last.strip(_BLANK) != "" and first[:1] != "#" and not rest
            for first, last, rest in zip(block[:, 0], block[:, -2], block[:, -1], strict=True)
        ]
        for at in np.flatnonzero(np.logical_not(keep)):
            cells = "\0".join(cell for cell in block[at] if cell is not None).split("\0")
            if not "".join(cells).strip(_BLANK) or cells[:width] == header:
                continue
            if cells[0][:1] == "#" and width > 1 and (len(cells) < width or not "".join(cells[1:]).strip()):
                comments += 1
                continue
            _require_width(f"{path}, row {first_row + at}", cells, width)
            keep[at] = True
        yield (first_row + np.flatnonzero(keep)).astype(np.int32), block[keep, :width]
        first_row += len(block)
    if comments:
        notes.append(f'{path}: comment rows, which start with "#", were left out: {comments:,}.')


def _require_width(where: str, cells: list[str], width: int) -> None:
    if len(cells) < width or "".join(cells[width:]).strip():
        remedy = (
            "Complete the row, or delete it if it is a note."
            if len(cells) < width
            else "Name every column, and quote any cell that holds the delimiter."
        )
        raise InputError(
            f"{where}, which starts with {quoted(cells[0])}, has {len(cells)} "
            f"cell{'s' * (len(cells) > 1)}, and the header has {width}. {remedy}"
        )
