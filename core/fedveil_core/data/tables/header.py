"""Tells a row of column names from a record that only stands where they should."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedveil_core.arrays import Floats
from fedveil_core.data.tables.numbers import parse_numbers
from fedveil_core.data.tables.text import category_key, name_key

_PAST_CHANCE = 5
"""No record has so many cells that count up evenly, or that are the very names asked for."""


def is_record(
    names: Sequence[str], samples: Iterable[NDArray[Any]], keys: Collection[str], repeats: float
) -> bool:
    """Whether the supposed column `names` are like the cells under them. Each column has a vote.

    Args:
        samples: For each name, some of its column's cells.
        keys: The `name_key` of each column that is asked for.
        repeats: The share of all rows that equalled `names`, and so are not in `samples`.
    """
    if len(set(keys).intersection(map(name_key, names))) >= _PAST_CHANCE:
        return False
    own = parse_numbers(np.array(names, np.dtypes.StringDType()))
    like, unlike, fractions = 0.0, 0.0, False
    for name, number, empty, cells in zip(names, own.values, own.empty, samples, strict=True):
        texts, counts = np.unique(cells, return_counts=True)
        parsed = parse_numbers(texts)
        values = np.repeat(parsed.values, counts)
        values, is_number = values[np.isfinite(values)], bool(np.isfinite(number))
        if empty or parsed.empty.all():
            continue
        fractions |= bool((values % 1).any())
        occurs = number in values if is_number else category_key(name) in map(category_key, texts)
        # Where nearly every cell repeats, as labels do, a record seldom brings a new one.
        closed = 10 * ((counts == 1).sum() + 1) < len(cells)
        word_over_numbers = not is_number and len(values) > 0.98 * counts[~parsed.empty].sum()
        if not occurs and (word_over_numbers or (closed and name_key(name) in keys and not repeats)):
            return False
        if occurs or repeats > 0.1:
            like += 1
        elif is_number and len(values):
            fits = _fits(number, values)
            like, unlike = like + fits, unlike + (not fits)
        elif closed or is_number:
            # This outweighs a number that fits, as any of the right size does.
            unlike += 1.5
    numbers = own.values[np.isfinite(own.values)]
    # A few columns of small whole numbers do hold records such as 0, 1, 2.
    by_chance = not unlike and len(numbers) < (3 if fractions and not (numbers % 1).any() else _PAST_CHANCE)
    return like > 0 and like >= unlike and (by_chance or not _counts_up(numbers))


def _fits(number: float, values: Floats) -> bool:
    """Whether `number` is of about the size of `values`, and is not the only whole one among many."""
    margin = np.ptp(values)
    stands_out = number % 1 == 0 and len(values) >= 20 and (values % 1 == 0).mean() < 0.02
    return bool(values.min() - margin <= number <= values.max() + margin) and not stands_out


def _counts_up(numbers: Floats) -> bool:
    """As positions, years and wavelengths do, in even steps. A label's position may be out of line."""
    steps = np.diff(numbers)
    if len(steps) < 2:
        return numbers.tolist() in ([0, 1], [1, 2])
    step = np.median(steps)
    return bool(step and np.isclose(steps, step, rtol=0.05, atol=0).mean() >= 0.9)
