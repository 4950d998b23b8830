"""Judges an upload from its decrypted probes."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedveil_crypto.protocol.masking import MASK
from fedveil_crypto.protocol.uploads import LARGEST_NORM

Opened: TypeAlias = NDArray[np.complexfloating[Any, Any]]

TOLERANCE = 2e-5
"""For one ciphertext. Noise adds up as the root of their number."""
_RELATIVE_TOLERANCE = 6e-9
"""Times the norm: about eight standard deviations of what the dither adds, for the worst honest update."""
_LINEAR_RANGE = 4 * MASK
_SQUARE_RANGE = 4 * MASK + 2 * LARGEST_NORM**2


def judge(
    in_range: Opened | None,
    projections: Opened,
    leftovers: Opened,
    square: Opened,
    claimed: Sequence[float],
    chunks: int,
) -> tuple[str | None, float]:
    """Return the name of the first check that fails, or None, and the squared norm.

    `in_range` is None if the server is of the first release, which has no such probe.
    """
    squared_norm, noise = float(square.real.sum()), TOLERANCE * np.sqrt(chunks)
    linear = [probe for probe in (in_range, projections, leftovers) if probe is not None]
    if not _all_in_range(linear, square, noise):
        return "range", squared_norm
    tolerance = noise + _RELATIVE_TOLERANCE * np.sqrt(abs(squared_norm))
    if not _agrees(projections, claimed, tolerance):
        return "knowledge", squared_norm
    if not _vanishes(leftovers.imag, tolerance):
        return "imaginary", squared_norm
    if not _vanishes(leftovers.real, tolerance):
        return "padding", squared_norm
    return None, squared_norm


def _all_in_range(linear: Sequence[Opened], square: Opened, noise: float) -> bool:
    # A square that wrapped the modulus has huge slots of both signs, whose sum can be anything.
    is_square = _in_range(square, _SQUARE_RANGE) and square.real.sum() >= -noise
    return bool(is_square and all(map(_in_range, linear)))


def _in_range(probe: Opened, bound: float = _LINEAR_RANGE) -> bool:
    return bool(np.abs(probe).max() <= bound)


def _agrees(projections: Opened, claimed: Sequence[float], tolerance: float) -> bool:
    found = projections.sum()
    return bool(abs(found.real - claimed[0]) <= tolerance and abs(found.imag - claimed[1]) <= tolerance)


def _vanishes(terms: NDArray[np.floating[Any]], tolerance: float) -> bool:
    return bool(abs(terms.sum()) <= tolerance)
