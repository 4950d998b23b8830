"""The ε of a sequence of Gaussian releases."""

import math

import numpy as np
from dp_accounting import get_epsilon_gaussian

from fedveil_core.arrays import Floats
from fedveil_core.privacy.composition import sampled_epsilon

_LEVELS = 96
"""The most noise levels that are told apart; merging the others costs about 1% of ε."""


def compose_epsilon(*, sigmas: Floats, steps: int, sample_rate: float, delta: float) -> float:
    """Bound ε from above for `steps` releases at each of `sigmas`, which are in units of the sensitivity."""
    if len(sigmas) == 0:
        return 0.0
    shifts = 1 / np.sort(sigmas)
    # Without sampling, the releases amount to one Gaussian. Past σ = 1e9 its formula is all rounding error.
    sigma = min((steps * math.fsum(shifts**2)) ** -0.5, 1e9)
    with np.errstate(divide="ignore"):
        epsilon = float(get_epsilon_gaussian(sigma, delta, tol=1e-18))
    if sample_rate == 1 or epsilon == 0:
        return epsilon
    # Rounds of nearly equal noise are all counted at the least noise among them.
    levels = np.ceil(shifts / shifts[0] * _LEVELS)
    _, first, rounds = np.unique(levels, return_index=True, return_counts=True)
    return min(epsilon, sampled_epsilon(tuple(shifts[first]), tuple(rounds), steps, sample_rate, delta))
