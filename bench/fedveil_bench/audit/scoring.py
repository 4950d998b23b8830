"""Compares guesses with the truth, and says how far each figure can be trusted."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsFloat

import numpy as np
from scipy import stats

from fedveil_core.arrays import Floats

Estimate = dict[str, float | int | list[float]]
"""A `value`, its 95% `interval`, and the number of `trials` behind it."""
ByClient = Mapping[str, Floats]

_FALSE_POSITIVE_RATE = 0.01


def cosine(a: Floats, b: Floats) -> float:
    """Zero if either has no direction, as that guess says nothing."""
    lengths = float(np.linalg.norm(a) * np.linalg.norm(b))
    return float(np.clip(np.vdot(a, b) / lengths, -1, 1)) if lengths > 1e-18 else 0.0


def mean_score(values: Sequence[float], least: float = -1.0) -> Estimate:
    """The mean of scores between `least` and 1, with Student's interval."""
    count = len(values)
    margin = stats.t.ppf(0.975, count - 1) * stats.sem(values) if count > 1 else 2.0
    mean = np.mean(values) if count else 0.0
    return _estimate(mean, np.clip([mean - margin, mean + margin], least, 1), count)


def area_under_curve(groups: Sequence[tuple[Floats, Floats]]) -> Estimate:
    """The chance that a member outscores a non-member of its own group, with DeLong's interval.

    Each group is one client's (members' scores, non-members' scores). Ties count half.
    """
    members = np.concatenate([_share_below(inside, outside) for inside, outside in groups])
    others = np.concatenate([_share_below(outside, inside) for inside, outside in groups])
    error = np.sqrt(members.var(ddof=1) / len(members) + others.var(ddof=1) / len(others))
    area, margin = members.mean(), 1.96 * error
    return _estimate(area, np.clip([area - margin, area + margin], 0, 1), len(members) + len(others))


def true_positive_rate(groups: Sequence[tuple[Floats, Floats]]) -> Estimate | None:
    """The share of members above a threshold that at most 1% of the non-members exceed.

    No one client has enough non-members for that, so the groups are standardised, blind to membership, and
    share the threshold. With under 100 non-members in all, a single one is more than 1%, and the result is
    None. The interval is conservative: it spans the exact ones for the threshold and for the share.
    """
    standardised = [_standardised(*group) for group in groups]
    members, others = (np.concatenate(side) for side in zip(*standardised, strict=True))
    allowed = int(_FALSE_POSITIVE_RATE * len(others) + 1e-9)
    if not allowed:
        return None
    thresholds = np.append(np.inf, np.sort(others)[::-1])

    def found(place: int) -> Any:
        return stats.binomtest(int(np.sum(members > thresholds[place])), len(members))

    # How many of these non-members lie above the threshold that 1% of all possible ones would exceed.
    fewest, most = map(int, stats.binom.interval(0.95, len(others), _FALSE_POSITIVE_RATE))
    low, high = found(fewest).proportion_ci().low, found(most + 1).proportion_ci().high
    return _estimate(found(allowed + 1).statistic, [low, high], len(members)) | {"non_members": len(others)}


def membership_figures(scores: ByClient, is_member: Mapping[str, Any]) -> dict[str, Any]:
    """The AUC over the clients in `is_member`, and beside it the true-positive rate at 1% false positives."""
    groups = [(scores[name][mask], scores[name][~mask]) for name, mask in is_member.items()]
    return {**area_under_curve(groups), "tpr_at_1_percent": true_positive_rate(groups)}


def compare_clients(guesses: ByClient, truths: ByClient, *, centred: bool = True) -> Estimate:
    """The mean cosine of each client's guess. Centring takes away the mean over clients from both sides."""
    true = np.nan_to_num(np.array(list(truths.values())))
    guessed = np.array([guesses.get(name, np.zeros(true.shape[1])) for name in truths])
    if centred:
        # From the first guess, so that equal guesses become exactly zero and not rounding errors.
        guessed = guessed - guessed[0]
        true, guessed = true - true.mean(axis=0), guessed - guessed.mean(axis=0)
    return mean_score(list(map(cosine, guessed, true)))


def correlation(a: Floats, b: Floats) -> float:
    """Spearman's, and zero if either side is constant."""
    first, second = stats.rankdata(a), stats.rankdata(b)
    return cosine(first - first.mean(), second - second.mean())


def _standardised(members: Floats, others: Floats) -> tuple[Floats, Floats]:
    both = np.concatenate([members, others])
    centre, spread = both.mean(), both.std() or 1.0
    return (members - centre) / spread, (others - centre) / spread


def _share_below(scores: Floats, rivals: Floats) -> Floats:
    ordered = np.sort(rivals)
    return (ordered.searchsorted(scores, "left") + ordered.searchsorted(scores, "right")) / (2 * len(rivals))


def _estimate(value: SupportsFloat, interval: Iterable[float], trials: int) -> Estimate:
    ends = [round(float(end), 4) for end in interval]
    return {"value": round(float(value), 4), "interval": ends, "trials": trials}
