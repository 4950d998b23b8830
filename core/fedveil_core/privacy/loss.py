"""The privacy loss of one Poisson-sampled Gaussian step, as a discrete distribution that overstates it.

In units of the noise, the step's output x follows Q = N(0, 1) without the row, and
P = (1 − rate)·N(0, 1) + rate·N(shift, 1) with it, where shift = 1/σ. The loss is log P(x)/Q(x).
"""

# dp-accounting 0.6 cannot serve for this part. Its `from_gaussian_mechanism` is 15 to 70 times slower, for
# every noise level of every ε, and overflows at σ = 0.001. Its Rényi accountant takes over 3 s for 40 noise
# levels, and its orders give 19 times the ε at σ = 3000 and δ = 1e-20, where only a Rényi bound can answer.

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import ndtr

from fedveil_core.arrays import Floats, Ints


@dataclass(frozen=True)
class Loss:
    """Ascending values and their probabilities.

    The methods take one row for each noise level, and describe the sum of `counts[i]` steps at level i.
    """

    values: Floats
    masses: Floats

    def stacked(self, other: "Loss") -> "Loss":
        """With the noise levels of `other` after its own."""
        return Loss(np.vstack([self.values, other.values]), np.vstack([self.masses, other.masses]))

    def renyi_epsilon(self, counts: Ints, delta: float) -> float:
        """The Rényi bound on ε of order 1 + λ, for the best λ."""

        def bound(order: float) -> float:
            total = self._cumulant(counts, order) + 1e-14 * int(counts.sum())
            return (total - math.log(delta) - math.log1p(order)) / order - math.log1p(1 / order)

        return max(0.0, _least(bound))

    def width(self, counts: Ints, tail: float) -> float:
        """The length of a range that holds any one step, and the sum but for `tail` on each side."""
        above = _least(lambda order: (self._cumulant(counts, order) - math.log(tail)) / order)
        below = _least(lambda order: (self._cumulant(counts, -order) - math.log(tail)) / order)
        return max(above + below, float(np.ptp(self.values)))

    def deviation(self, counts: Ints) -> float:
        """The standard deviation of an average step."""
        mean = (self.masses * self.values).sum(axis=1, keepdims=True)
        return math.sqrt(np.average((self.masses * (self.values - mean) ** 2).sum(axis=1), weights=counts))

    def _cumulant(self, counts: Ints, order: float) -> float:
        """log E[exp(order · sum)]."""
        with np.errstate(divide="ignore"):
            terms = np.log(self.masses) + order * self.values
        peak = terms.max(axis=1)
        return float(counts @ (peak + np.log(np.exp(np.maximum(terms - peak[:, None], -700)).sum(axis=1))))


def coarse_losses(shifts: Floats, *, rate: float, reach: float) -> tuple[Loss, Loss]:
    """The two losses at each of `shifts`, from 400 outputs within `reach` of the two means."""
    column, around = shifts[:, None], np.linspace(-reach, reach, 200)
    outputs = np.sort(np.hstack([around + 0 * column, around + column]))
    return _discretise(outputs, _loss_at(outputs, column, rate), column, rate)


def grid_losses(shift: float, *, rate: float, reach: float, spacing: float) -> tuple[Loss, Loss]:
    """The two losses on the multiples of `spacing`, for the outputs within `reach` of the two means."""
    least, most = _loss_at(np.array([-reach, reach + shift]), shift, rate) / spacing
    losses = spacing * np.arange(math.floor(least), math.ceil(most) + 1)
    return _discretise(_output_at(losses, shift, rate), losses, shift, rate)


def _least(bound: Callable[[float], float]) -> float:
    """The value of `bound` at the positive order where it is about least."""
    return float(minimize_scalar(lambda x: bound(math.exp(x)), bounds=(-45, 25), options={"xatol": 0.03}).fun)


def _loss_at(outputs: Floats, shift: float | Floats, rate: float) -> Floats:
    exponent = shift * (outputs - shift / 2)
    if rate == 1:
        return exponent
    near_zero = np.log1p(rate * np.expm1(np.minimum(exponent, 1)))
    return np.where(exponent < 1, near_zero, np.logaddexp(math.log1p(-rate), math.log(rate) + exponent))


def _output_at(losses: Floats, shift: float, rate: float) -> Floats:
    """Invert `_loss_at`. No output has a loss under log(1 − rate), so those map to −∞."""
    if rate == 1:
        return losses / shift + shift / 2
    with np.errstate(divide="ignore"):
        near_zero = np.log1p(np.maximum(np.expm1(np.minimum(losses, 1)) / rate, -1))
    large = losses - math.log(rate) + np.log1p((rate - 1) * np.exp(-np.maximum(losses, 1)))
    return np.where(losses < 1, near_zero, large) / shift + shift / 2


def _discretise(outputs: Floats, losses: Floats, shift: float | Floats, rate: float) -> tuple[Loss, Loss]:
    """Return the loss of P against Q and of Q against P, for outputs between the first and the last.

    The mass between two neighbouring losses moves to those two, split so that both P and Q keep their
    totals. Merging them again is post-processing, so the discrete pair reveals at least as much.
    """
    without = _normal_mass(outputs)
    within = (1 - rate) * without + rate * _normal_mass(outputs - shift)
    with np.errstate(all="ignore"):
        raised = (within - np.exp(np.log(without) + losses[..., :-1])) / -np.expm1(-np.diff(losses))
        raised = np.maximum(np.fmin(raised, within), 0)
        raised_without = np.minimum(np.exp(np.log(raised) - losses[..., 1:]), without)
    reverse = Loss(-losses[..., ::-1], _to_edges(without, raised_without)[..., ::-1])
    return Loss(losses, _to_edges(within, raised)), reverse


def _normal_mass(edges: Floats) -> Floats:
    # Differences of the nearer tail keep their relative precision far from the centre.
    tail = ndtr(-np.abs(edges))
    left, right = tail[..., :-1], tail[..., 1:]
    return np.where((edges[..., :-1] < 0) & (edges[..., 1:] >= 0), 1 - left - right, np.abs(right - left))


def _to_edges(masses: Floats, raised: Floats) -> Floats:
    edges = np.zeros((*masses.shape[:-1], masses.shape[-1] + 1))
    edges[..., :-1] = masses - raised
    edges[..., 1:] += raised
    return edges
