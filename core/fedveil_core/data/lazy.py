"""Inputs that stay in their source until a batch of them is needed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedveil_core.arrays import Ints


@dataclass(frozen=True, eq=False)
class LazyInputs:
    """Stands for an array of rows. Indexing selects rows without reading them, and `np.asarray` reads them.

    Attributes:
        read: Takes positions in the source, of which there is at least one, and returns those rows.
        positions: The positions of this selection's rows.
    """

    read: Callable[[Ints], NDArray[Any]]
    positions: Ints
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.row_shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: slice | NDArray[Any]) -> "LazyInputs":
        return replace(self, positions=self.positions[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.read(self.positions) if len(self) else np.empty(self.shape, self.dtype), dtype)


Inputs: TypeAlias = NDArray[Any] | LazyInputs


def changed(x: Inputs, change: Callable[[NDArray[Any], Ints], NDArray[Any]]) -> Inputs:
    """`change(rows, their positions in x)` of all rows. If `x` is lazy, so is the result."""
    if not isinstance(x, LazyInputs):
        return change(x, np.arange(len(x)))
    return LazyInputs(partial(_read_changed, x, change), np.arange(len(x)), x.row_shape, x.dtype)


def joined(parts: Sequence[Inputs]) -> LazyInputs:
    """The rows of all `parts`, one after another, without a copy."""
    count = sum(map(len, parts))
    return LazyInputs(partial(_read_joined, parts), np.arange(count), parts[0].shape[1:], parts[0].dtype)


def _read_changed(
    x: LazyInputs, change: Callable[[NDArray[Any], Ints], NDArray[Any]], positions: Ints
) -> NDArray[Any]:
    return change(np.asarray(x[positions]), positions)


def _read_joined(parts: Sequence[Inputs], positions: Ints) -> NDArray[Any]:
    rows, start = np.empty((len(positions), *parts[0].shape[1:]), parts[0].dtype), 0
    for part in parts:
        inside = (start <= positions) & (positions < start + len(part))
        rows[inside] = np.asarray(part[positions[inside] - start])
        start += len(part)
    return rows
