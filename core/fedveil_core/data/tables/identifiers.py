"""Recognises a column that tells people apart. docs/reference/tables.md#private-text gives the rules."""

import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedveil_core.arrays import Floats, Ints
from fedveil_core.data.tables.numbers import parse_numbers
from fedveil_core.data.tables.table import Cells
from fedveil_core.data.tables.text import EMPTY, name_key

_FEW = 12
"""So many values pass for categories, unless the column's name or their form says otherwise."""
_COMMONEST, _COVERED = 15, 0.8
"""Of a column of categories, the commonest so many fill at least this share."""

_PERSON = "patient|person|participant|customer|user|employee|student"
_PERSONAL_NAME = re.compile(
    rf"({_PERSON}|pat|pt|subject|client|member|case|record|account)(id|no\.?|nr\.?|num|number|name|code)"
    rf"|{_PERSON}|(first|last|full|sur|fore|family|given)?name|id|mrn|ssn|email(address)?|phone(number)?"
)
_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid)|id[\W_].*|index|row|no\.?|nr\.?|#|unnamed: 0)|.*[a-z]I[dD]")
_TIMES = ((19000101, 21001231), (1e9, 2.2e9), (1e12, 2.2e12))
"""Dates as YYYYMMDD, and time stamps in seconds and in milliseconds."""
_TIME_NAME = re.compile(r"(?i)(?<![a-z])(age|year|month|week|day|hour|minute|time|visit)s?(?![a-z])")
_EMAIL = re.compile(r"[^@\s]@[^@\s]+\.\w")
_SERIAL = re.compile(rf"(?i)[^\W\d]+[-_ /#]?\d{{3,}}\w?|\d+([- ]\d+){{2,}}|[\da-f-]{{16,}}|({_PERSON})\W?\d+")
_NO_NAME = re.compile(
    r"(?i)\b(north|south|east|west|central|ward|unit|care|clinic|hospital|disease|cancer)\b"
)
_NAME_PART = re.compile(r"[^\W\d]+[-'’.]?[^\W\d]*,?")


def values_of(cells: Cells) -> Ints:
    """Number the column's distinct values from 0, numbers by size. An empty cell gets −1."""
    if _holds_numbers(cells):
        return pd.factorize(cells.numbers.values, sort=True)[0][cells.codes]
    texts = np.strings.lower(np.strings.strip(cells.texts)).astype(object)
    texts[pd.Index(texts).isin(EMPTY)] = None
    return pd.factorize(texts)[0][cells.codes]


def is_identifier(cells: Cells, labels: Ints) -> bool:
    """Whether the column seems to hold names, ids or free text. `labels` is `values_of` the label column."""
    numeric = _holds_numbers(cells)
    if numeric and (np.nan_to_num(cells.numbers.values) % 1).any():
        return False
    values = values_of(cells)
    rows = np.flatnonzero(values >= 0)
    _, first, groups, sizes = np.unique(values[rows], True, True, True)
    if len(sizes) > 2 and _PERSONAL_NAME.fullmatch(name_key(cells.name)):
        return True
    if len(sizes) > _FEW and _ID_NAME.fullmatch(cells.name):
        return True
    repeat = (sizes > 1).sum() > _FEW and len(rows) >= 2 * len(sizes)
    own = _label_of_each(groups, labels[rows]) if repeat else None
    if numeric:
        return len(sizes) >= 5 and _are_ids(cells.numbers.values[cells.codes[rows]], own, cells.name)
    # The commonest value is set aside, as it may be a filler such as "none".
    others = np.sort(sizes)[-2::-1]
    if others[: _COMMONEST - 1].sum() < _COVERED * others.sum():
        return True
    # A few stray values do not change what a column is. They stay out of the schema as rare ones.
    usual = rows[first[10 * sizes > others.max(initial=0)]]
    if own is not None and len(usual) > _FEW:
        return True
    return look_personal(cells.texts[cells.codes[usual]], cells.name)


def look_personal(distinct: NDArray[Any], column: str) -> bool:
    """Whether a column's `distinct` texts seem to be e-mail addresses, serial numbers or people's names."""
    texts = [str(text).strip() for text in distinct[:1000]]
    if 2 * sum(bool(_EMAIL.search(text)) for text in texts) > len(texts):
        return True
    personal = sum(bool(_SERIAL.fullmatch(text)) or _is_full_name(text, column) for text in texts)
    named_so = _PERSONAL_NAME.fullmatch(name_key(column)) is not None
    return len(texts) >= 5 and (named_so or personal >= 0.8 * len(texts))


def _is_full_name(text: str, column: str) -> bool:
    """As "Anna Smith", "A. Smith" or "Smith, Anna", and unlike "Team Red" in the column "team"."""
    words = text.split()
    if not 2 <= len(words) <= 4 or _NO_NAME.search(text) or name_key(column) in map(name_key, words):
        return False
    capitals = all(word[0].isupper() and len(word) > 1 for word in (words[0], words[-1]))
    return capitals and all(map(_NAME_PART.fullmatch, words))


def _holds_numbers(cells: Cells) -> bool:
    # A sample: trying a million names as numbers would take long.
    sample = parse_numbers(cells.texts[cells.codes[:: max(1, len(cells.codes) // 500)]])
    return bool(2 * np.isfinite(sample.values).sum() > (~sample.empty).sum())


def _label_of_each(groups: Ints, labels: Ints) -> Ints | None:
    """Each group's commonest label, if its rows nearly always agree on it, as a person's visits do."""
    groups, labels, classes = groups[labels >= 0], labels[labels >= 0], labels.max() + 1
    keys, counts = np.unique(groups * classes + labels, return_counts=True)
    sizes, shares = np.bincount(groups), np.bincount(labels) / max(len(labels), 1)
    # Of the pairs of rows within a group, these differ in their label, and these would by chance.
    differing = (sizes @ sizes - counts @ counts) / 2
    by_chance = sizes @ (sizes - 1) / 2 * (1 - shares @ shares)
    if by_chance < 10 or differing > by_chance / 4:
        return None
    commonest_last = keys[np.lexsort((counts, keys // classes))]
    return commonest_last[np.diff(commonest_last // classes, append=-1) != 0] % classes


def _are_ids(numbers: Floats, labels: Ints | None, column: str) -> bool:
    """Whether whole `numbers`, in the file's order, are ids and not measurements.

    Args:
        labels: If the rows of each distinct number agree on their label, those labels, by ascending number.
    """
    distinct, steps = np.unique(numbers), np.diff(numbers)
    low, high = int(distinct[0]), int(distinct[-1])
    digits, from_one = len(str(low)), low % 100 < 2
    if low < 0 or (high < 300 and not from_one) or (low >= 1900 and high <= 2100):  # Ages, say, or years.
        return False
    is_time = any(first <= low and high <= last for first, last in _TIMES)
    arbitrary = not is_time and bool((distinct % 5).any())
    repeat, dense = len(numbers) >= 2 * len(distinct), high - low < 2 * len(distinct)
    if arbitrary and len(str(high)) == digits >= (5 if repeat else 7):
        return True
    if len(distinct) == len(numbers) >= 20:
        return dense or bool(arbitrary and digits >= 4 and (steps > 0).all())
    if len(distinct) > _FEW and from_one and dense and (steps >= 0).all() and not _TIME_NAME.search(column):
        return True
    if labels is None:
        return False
    # Neighbouring values of a measurement mostly share their label. Those of an id do so only by chance.
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    changes, by_chance = np.count_nonzero(np.diff(labels)), len(labels) * (1 - shares @ shares)
    return bool(changes > max(len(shares), float(by_chance) / 2))
