"""The ε of Poisson-sampled Gaussian releases, whose privacy-loss distributions `dp-accounting` composes.

Every approximation errs upwards: the tails that are cut off and an allowance for rounding come out of δ.
"""

import math
from functools import lru_cache, reduce

import numpy as np
from dp_accounting import get_epsilon_gaussian
from dp_accounting.pld.pld_pmf import DensePLDPmf, PLDPmf
from scipy.optimize import brentq
from scipy.special import ndtri

from fedveil_core.arrays import Floats, Ints
from fedveil_core.privacy.loss import Loss, coarse_losses, grid_losses

_LEVELS = 96
"""The most noise levels that are told apart; merging the others costs about 1% of ε."""

_TAIL = 1e-4
"""The share of δ that each kind of truncation may take."""

_FEWEST_POINTS, _MOST_POINTS, _MOST_POINTS_IN_ALL = 2**11, 2**18, 2**21


def compose_epsilon(
    *, sigmas: Floats, steps: int, sample_rate: float, delta: float, unsampled: float | None = None
) -> float:
    """Bound ε from above for `steps` releases at each of `sigmas`, which are in units of the sensitivity.

    `unsampled` is the σ of one more release, which uses every row.
    """
    if len(sigmas) == 0 and unsampled is None:
        return 0.0
    shifts, whole = 1 / np.sort(sigmas), 1 / unsampled if unsampled else 0.0
    # Without sampling, the releases amount to one Gaussian. Past σ = 1e9 its formula is all rounding error.
    sigma = min((steps * math.fsum(shifts**2) + whole**2) ** -0.5, 1e9)
    with np.errstate(divide="ignore"):
        epsilon = float(get_epsilon_gaussian(sigma, delta, tol=1e-18))
    if sample_rate == 1 or epsilon == 0 or len(sigmas) == 0:
        return epsilon
    # Rounds of nearly equal noise are all counted at the least noise among them.
    levels = np.ceil(shifts / shifts[0] * _LEVELS)
    _, first, rounds = np.unique(levels, return_index=True, return_counts=True)
    sampled = _sampled_epsilon(tuple(shifts[first]), tuple(rounds), steps, sample_rate, delta, whole)
    return min(epsilon, sampled)


@lru_cache(maxsize=4096)
def _sampled_epsilon(
    shifts: tuple[float, ...],
    rounds: tuple[int, ...],
    steps: int,
    rate: float,
    delta: float,
    whole: float = 0,
) -> float:
    """Bound ε from above for `rounds[i]` rounds of `steps` steps at σ = 1/`shifts[i]`, with `rate` < 1.

    Unless `whole` is 0, one release at σ = 1/`whole` and a rate of 1 comes last.
    """
    counts = np.array([steps * count for count in rounds] + [1] * bool(whole))
    reach = float(-ndtri(_TAIL * delta / (2 * counts.sum())))
    delta *= 1 - _TAIL
    # Each pair holds the loss of removing a row and that of adding one. ε must cover both.
    coarse = coarse_losses(np.array(shifts), rate=rate, reach=reach)
    if whole:
        last = coarse_losses(np.array([whole]), rate=1, reach=reach)
        coarse = coarse[0].stacked(last[0]), coarse[1].stacked(last[1])
    bounds = [loss.renyi_epsilon(counts, delta) for loss in coarse]
    if max(bounds) == 0:
        return 0.0

    # A sixth of a step's deviation adds under 1% to the variance of the loss, if the grid can afford it.
    width = max(loss.width(counts, _TAIL * delta) for loss in coarse)
    affordable = min(_MOST_POINTS, _MOST_POINTS_IN_ALL // len(counts))
    spacing = max(width / affordable, min(coarse[0].deviation(counts) / 6, width / _FEWEST_POINTS))
    fine = [grid_losses(shift, rate=rate, reach=reach, spacing=spacing) for shift in shifts]
    if whole:
        fine.append(grid_losses(whole, rate=1, reach=reach, spacing=spacing))

    epsilon = 0.0
    for bound, losses in zip(bounds, zip(*fine, strict=True), strict=True):
        if bound > epsilon:
            epsilon = max(epsilon, _tightened(bound, losses, np.array(rounds), steps, spacing, delta))
    return epsilon


def _tightened(
    bound: float, losses: tuple[Loss, ...], rounds: Ints, steps: int, spacing: float, delta: float
) -> float:
    """Return the ε of the composed distribution, or the Rényi `bound` where the grid cannot do better.

    Any of the `losses` beyond those of the `rounds` is composed once.
    """
    # The library ignores rounding, which moves δ by up to two units in the last place for each step.
    rounding = 8 * (steps * int(rounds.sum()) + 16)
    kind = np.float64 if rounding * np.finfo(np.float64).eps < delta / 1000 else np.longdouble
    unit = float(np.finfo(kind).eps)
    delta -= rounding * unit
    if delta <= 0:
        return bound

    grids = [(round(loss.values[0] / spacing), loss.masses.astype(kind)) for loss in losses]
    pmfs = [DensePLDPmf(spacing, lowest, masses, 0, True) for lowest, masses in grids]
    tail = _TAIL * delta / (len(pmfs) + 32)
    one_step_of_each_round = _compose(pmfs[: len(rounds)], rounds, tail / steps, unit)
    once = pmfs[len(rounds) :]
    total = _compose([one_step_of_each_round, *once], np.array([steps] + [1] * len(once)), tail, unit)

    # The library's own search for ε takes exp(−loss), which underflows once ε passes about 700.
    def excess(epsilon: float) -> float:
        return float(total.get_delta_for_epsilon(epsilon)) - delta

    if excess(bound) >= 0:
        return bound
    return float(brentq(excess, 0, bound, xtol=1e-9 * bound)) if excess(0) > 0 else 0.0


def _compose(pmfs: list[PLDPmf], counts: Ints, tail: float, unit: float) -> PLDPmf:
    """Compose `counts[i]` copies of each distribution by repeated squaring, cutting off `tail` each time."""
    factors = [pmf for pmf, count in zip(pmfs, counts, strict=True) if count % 2]
    if counts.max() > 1:
        factors += 2 * [_compose(pmfs, counts // 2, tail / 2, unit)]
    # A cut below the rounding noise would remove nothing, and the grid would double with each squaring.
    return reduce(lambda left, right: left.compose(right, max(tail, 4 * unit)), factors)
