"""The arithmetic of `encryption.min_cohort`: which sums hide their terms, and how to make one do so."""

import math

import numpy as np

from fedveil_core.arrays import Floats

NORM_FLOOR = 5e-3
"""A norm is released with noise, so one that reads less than this may be that of a zero update."""
NORM_SLACK = 4
"""Honest updates differ in length. Within this factor, weights that hide one another are enough."""
_ROUNDING = 1e-9
_SMALLEST_WEIGHT = 2.0**-60


def comparable(weights: Floats) -> Floats:
    """The weights relative to the largest, without any so small that their squares could underflow.

    An effective size that came out as 0/0 would let a single update pass for a cohort.
    """
    relative = weights / (weights.max() or 1)
    return np.where(relative < _SMALLEST_WEIGHT, 0.0, relative)


def effective_size(weights: Floats) -> float:
    """(Σa)²/Σa²: how many equally weighted clients would hide one another as well."""
    return float(weights.sum() ** 2 / (weights**2).sum()) if weights.any() else 0.0


def reaches(weights: Floats, size: float) -> bool:
    return effective_size(weights) >= size - _ROUNDING


def levelled(weights: Floats, size: float) -> Floats:
    """Cap the largest weights just enough for that effective size, if enough of them are positive."""
    if not effective_size(weights) < size <= np.count_nonzero(weights):
        return weights
    low, high = float(weights[weights > 0].min()), float(weights.max())
    for _ in range(60):
        cap = math.sqrt(low) * math.sqrt(high)
        low, high = (cap, high) if effective_size(np.minimum(weights, cap)) >= size else (low, cap)
    return np.minimum(weights, low)


def shrink_factors(weights: Floats, norms: Floats, size: float) -> Floats:
    """A factor of at most 1 for each weight, after which no update stands out of the weighted sum.

    An update contributes its weight times its norm. One that dominates is shrunk until the contributions have
    an effective size of `size`, or it is only NORM_SLACK times as long as updates whose weights hide it. The
    others then contribute at least (√size − 1) / NORM_SLACK times as much. If they may all be zero, no
    shrinking hides it, and its factor is 0. Updates of a norm up to NORM_SLACK × NORM_FLOOR are too short to
    compare, and are left alone.
    """
    judged = (weights > 0) & (norms > NORM_SLACK * NORM_FLOOR) & (size > 1)
    norms = np.where(norms > NORM_FLOOR, norms, 0.0)
    contributions = weights * norms
    even = levelled(contributions, size)
    allowed = np.maximum(even * reaches(even, size), NORM_SLACK * weights * _cover(weights, norms, size))
    factors = np.ones(len(weights))
    factors[judged] = np.minimum(1, allowed[judged] / contributions[judged])
    return factors


def hidden_weights(weights: Floats, norms: Floats, size: float) -> Floats:
    """The weights, lowered by `shrink_factors`."""
    factors = shrink_factors(weights, norms, size)
    # If an update is left out, only very short ones remain, and their weights alone must hide them.
    return weights * factors if factors.all() else levelled(weights * factors, size)


def _cover(weights: Floats, norms: Floats, size: float) -> Floats:
    """For each update, the largest norm up to its own at which the updates as long reach `size` by weight."""
    order = np.argsort(-norms)
    enough = np.cumsum(weights[order]) ** 2 >= (size - _ROUNDING) * np.cumsum(weights[order] ** 2)
    cover = np.empty(len(norms))
    cover[order[::-1]] = np.maximum.accumulate((norms[order] * enough)[::-1])
    return cover
