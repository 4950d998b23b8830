"""Numbers as they are written around the world."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedveil_core.arrays import Floats
from fedveil_core.data.tables.text import EMPTY, tidy

_BLOCK = 4096
_LARGEST = 1e100
_EMPTY = [*EMPTY, "none", "-", "--", "–", "—", "."]
_GROUPED = r"[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"
_FORMS = {
    mark: re.compile(rf"(\d*|{_GROUPED.format(group=group)})(?:[{mark}](\d*))?(e[+-]?\d+)?")
    for mark, group in ((".", "[, ']"), (",", "[. ']"))
}


@dataclass(frozen=True)
class Numbers:
    """What each of a column's texts says, read as a number."""

    values: Floats
    """NaN for an empty cell or for text. A lone point or comma is taken as the decimal mark."""
    empty: NDArray[np.bool_]
    marks: NDArray[np.str_]
    """The decimal mark that `values` assumes, or none if either mark gives the same."""
    ambiguous: NDArray[np.bool_]
    """Like 1,234, which is a thousand times as much under the other decimal mark."""

    @property
    def proven_marks(self) -> set[str]:
        """The decimal marks that the column shows beyond doubt. A column of text shows none."""
        if (np.isnan(self.values) & ~self.empty).mean() > 0.1:
            return set()
        return {mark for mark in ".," if ((self.marks == mark) & ~self.ambiguous).any()}


def parse_numbers(texts: NDArray[Any]) -> Numbers:
    values, marks = np.full(len(texts), np.nan), np.full(len(texts), "", "U1")
    empty, ambiguous = np.zeros(len(texts), bool), np.zeros(len(texts), bool)
    for start in range(0, len(texts), _BLOCK):
        at = slice(start, start + _BLOCK)
        try:
            values[at], empty[at], marks[at], ambiguous[at] = _parse_plain(texts[at])
        except ValueError:
            values[at], empty[at], marks[at], ambiguous[at] = zip(*map(_parse_one, texts[at]), strict=True)
    values[np.abs(values) > _LARGEST] = np.nan
    return Numbers(values, empty, marks, ambiguous)


def _parse_plain(texts: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    """The fast path: digits with at most one mark. Anything else raises ValueError."""
    texts = np.strings.lstrip(np.strings.strip(texts), "+")
    pointed = np.strings.replace(texts, ",", ".")
    pointed[(texts == "") | (texts == "NA")] = "nan"
    if (np.strings.find(texts, "_") >= 0).any():
        raise ValueError("Python reads 1_2 as 12")
    with np.errstate(over="ignore"):
        values = pointed.astype(np.float64)
    position = np.strings.find(pointed, ".")
    marks = np.where(position < 0, "", np.where(pointed == texts, ".", ","))
    ambiguous = (position > 0) & (position == np.strings.str_len(texts) - 4)
    ambiguous &= (np.abs(values) >= 1) & (np.abs(values) < 1000)
    digits = np.strings.replace(np.strings.lstrip(pointed[ambiguous], "-"), ".", "")
    ambiguous[ambiguous] = np.strings.isdigit(digits)
    return values, np.isnan(values), marks, ambiguous


def _parse_one(text: str) -> tuple[float, bool, str, bool]:
    text = unicodedata.normalize("NFKC", tidy(text)).lower()
    if text in _EMPTY:
        return np.nan, True, "", False
    text = text.replace("−", "-").replace("–", "-").replace("’", "'").removeprefix("'")
    text = "".join(letter for letter in text if unicodedata.category(letter) != "Sc").strip()
    factor = 1.0
    if text.startswith("(") and text.endswith(")"):
        text, factor = text[1:-1], -1.0
    elif text.startswith(("-", "+")):
        text, factor = text[1:], -1.0 if text[0] == "-" else 1.0
    elif text.endswith("-"):
        text, factor = text[:-1], -1.0
    divisor = 100 if text.endswith("%") else 1
    text = text.removesuffix("%").strip()

    readings = {}
    for mark, form in _FORMS.items():
        if (found := form.fullmatch(text)) and (found[1] or found[2]):
            whole = re.sub(r"\D", "", found[1])
            readings[mark] = factor * float(f"{whole}.{found[2] or 0}{found[3] or ''}") / divisor
    if not readings:
        return np.nan, False, "", False
    if len(readings) == 1:
        ((mark, value),) = readings.items()
        return value, False, mark, False
    if readings["."] == readings[","]:
        return readings["."], False, "", False
    mark = "." if "." in text else ","
    return readings[mark], False, mark, True
