"""Finds the least noise that meets a target ε."""

import math
from collections.abc import Callable

_CLOSE_ENOUGH = 0.998
_MOST_TRIES = 60


def calibrate(
    epsilon_at: Callable[[float], float], *, target: float, guess: float, least: float, most: float
) -> float | None:
    """Return a σ from `least` to `most` whose ε is just under `target`, or None if `most` is too little.

    Only a σ whose ε was computed and met the target is returned, so the result cannot overshoot even
    where `epsilon_at` is not quite monotonic. It has five digits, so that it can be quoted in full.
    Another root finder would stop at another σ, and so change the noise of runs that are under way.
    """
    too_little, enough = 0.0, math.inf
    sigma = min(max(_five_digits(guess), least), most)
    before: tuple[float, float] | None = None
    for attempt in range(_MOST_TRIES):
        epsilon = epsilon_at(sigma)
        if epsilon <= target:
            enough = sigma
            if epsilon >= _CLOSE_ENOUGH * target or sigma == least:
                break
        elif sigma == most:
            return None
        else:
            too_little = sigma
        if enough < too_little * 1.0003:
            break

        # ε is close to a power of σ, so the secant method on logarithms needs few tries.
        miss = math.log(max(epsilon / target, 1e-3) * 2 / (1 + _CLOSE_ENOUGH))
        slope = -1.3 if before is None else min((miss - before[1]) / math.log(sigma / before[0]), -0.2)
        before = sigma, miss
        sigma = _five_digits(sigma * math.exp(-miss / slope))
        stalled = attempt > 8 and attempt % 2 == 1
        if stalled or not too_little < sigma < enough:
            sigma = _five_digits(math.sqrt(max(too_little, least / 4) * min(enough, most * 4)))
        sigma = min(max(sigma, least), most)
    return enough if enough < math.inf else None


def _five_digits(value: float) -> float:
    return float(f"{value:.4e}")
