"""Carries out a rule's decision: the one place where an aggregate is opened."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_core.min_cohort import comparable, effective_size, levelled, reaches, shrink_factors
from fedveil_server.cohort import Diverged, OpenableCohort
from fedveil_server.guards.bounds import ImpossibleResult, check_aggregate, statistic_bound, sum_bound
from fedveil_server.rules import Decision, Rule
from fedveil_server.rules.plugin import decision_of, fallback_of, step_of

_MOST_GAIN = 3
"""Levelling multiplies no client's share by more, so that it cannot let a distrusted one back in."""
_UNHIDDEN = "too few other updates are long enough to hide it, as encryption.min_cohort asks"


@dataclass(frozen=True)
class Outcome:
    """The shares that entered the model, and its `step`; or None, and why the model was `kept`."""

    decision: Decision
    weights: Floats
    generator_weights: Floats
    step: Floats | None = None
    kept: str | None = None
    notes: dict[str, float] = field(default_factory=dict)
    fallback: str | None = None
    """The rule that stood in, if too few updates were admitted for the configured one."""


class _TooFew(Exception):
    """A sum with these weights would show the server too few updates."""


def aggregate_cohort(rule: Rule, cohort: OpenableCohort, quorum: int = 1) -> Outcome:
    """Let `rule` decide, and open the aggregate, unless it shows too few updates or lacks a `quorum`."""
    cohort.allow_inner_products(rule.uses_inner_products)
    name, undecided = rule.settings.rule, Decision(np.zeros(len(cohort)))
    for needed, by in ((quorum, "the quorum"), (min(rule.min_clients, rule.fallback_clients), name)):
        if len(cohort) < needed:
            return _kept(undecided, f"{by} needs {needed} updates, and only {len(cohort)} passed admission")
    try:
        if len(cohort) >= rule.min_clients:
            return _carry_out(rule, decision_of(rule, cohort), cohort)
        fallback, decision = fallback_of(rule, cohort)
        decision.warnings.append(
            f"{name} needs {rule.min_clients} updates and had fewer, so {fallback} stood in for it"
        )
        return replace(_carry_out(rule, decision, cohort), fallback=fallback)
    except Diverged as error:
        return _kept(undecided, f"{error}; start a new run with a lower training.learning_rate")
    except ImpossibleResult as error:
        return _kept(undecided, f"{error}; an upload was forged, or a worker or a key holder is faulty")


def _carry_out(rule: Rule, decision: Decision, cohort: OpenableCohort) -> Outcome:
    size, statistic = len(cohort), decision.statistic
    weights = _shares(decision.weights)
    generator = weights if decision.generator_weights is None else _shares(decision.generator_weights)
    scales = np.ones(size) if decision.scales is None else decision.scales
    if statistic is not None:
        weights = generator = _shares(np.sign(weights))
        scales = np.ones(size)
        dominated = (shrink_factors(weights, cohort.norms, cohort.min_cohort) < 1).any()
        if dominated and statistic.is_mean(int(np.count_nonzero(weights))):
            statistic = None

    why = "the rule gave no client any weight"
    shares, shut = [weights, generator], []
    chosen = [np.zeros(size)] * 2
    for index, part in enumerate(("predictor", "generator")):
        if cohort.min_cohort > 1:
            shares[index] = shares[index] * ((comparable(shares[index] * scales) > 0) | (scales == 0))
        try:
            shares[index] = _hidden_by_weight(rule, shares[index], scales, cohort, decision, part)
            chosen[index] = shares[index] * scales
            if statistic is None:
                shares[index] = _hidden_by_norm(shares[index], scales, cohort, decision)
        except _TooFew as refusal:
            why, shares[index] = str(refusal), np.zeros(size)
            shut.append(f"the {part} was kept: {why}")
    weights, generator = shares
    if not weights.any() and not generator.any():
        return _kept(decision, why)
    decision.warnings[:] = dict.fromkeys([*decision.warnings, *shut])

    if statistic is None:
        aggregate = cohort.open_lowered_sum((weights * scales, generator * scales), chosen)
        bound = sum_bound(weights * scales, generator * scales, cohort.norms) + cohort.noise_bound
    else:
        aggregate = cohort.open_statistic(np.flatnonzero(weights), statistic)
        bound = statistic_bound(statistic, cohort.norms[weights > 0])
    check_aggregate(aggregate, bound, cohort.norms)
    step, notes = step_of(rule, cohort, aggregate)
    return Outcome(decision, weights, generator, step, notes=notes)


def _kept(decision: Decision, why: str) -> Outcome:
    nobody = np.zeros(len(decision.weights))
    return Outcome(decision, nobody, nobody, kept=why)


def _hidden_by_weight(
    rule: Rule, shares: Floats, scales: Floats, cohort: OpenableCohort, decision: Decision, part: str
) -> Floats:
    """The shares, levelled if they just miss `min_cohort` and the rule allows it.

    Two clients have an effective size of 2 only with equal weights, so without levelling, sidelining one
    client of three would stop all training.
    """
    weights = shares * scales
    if not weights.any() or reaches(weights, cohort.min_cohort):
        return shares
    if rule.weighs_by_trust and np.count_nonzero(weights) >= cohort.min_cohort:
        evened = _levelled_shares(shares, scales, cohort.min_cohort)
        trust = _shares(shares / cohort.samples) if rule.weighs_by_rows else shares
        if (evened <= _MOST_GAIN * np.maximum(shares, trust)).all():
            decision.warnings.append(
                f"the {part}'s largest weights were lowered, to reach encryption.min_cohort"
            )
            return evened
    size = math.floor(effective_size(weights) * 100 + 1e-9) / 100
    raise _TooFew(
        f"the weights have an effective size of {size:.2f}, under "
        f"encryption.min_cohort = {cohort.min_cohort:g}; lower that, or add clients"
    )


def _hidden_by_norm(shares: Floats, scales: Floats, cohort: OpenableCohort, decision: Decision) -> Floats:
    """The shares, lowered for updates that would dominate the sum. Refusing it would let one client stall."""
    factors = shrink_factors(shares * scales, cohort.norms, cohort.min_cohort)
    if (factors == 1).all():
        return shares
    lowered = _shares(shares * factors)
    if not factors.all():
        decision.reasons.update(dict.fromkeys(np.flatnonzero(factors == 0).tolist(), _UNHIDDEN))
        if np.count_nonzero(lowered * scales) < cohort.min_cohort:
            raise _TooFew(
                f"fewer than encryption.min_cohort = {cohort.min_cohort:g} updates are long enough to hide "
                "one another; lower that, or add clients"
            )
        # Only very short updates are left, and their weights alone must hide them.
        lowered = _levelled_shares(lowered, scales, cohort.min_cohort)
    decision.warnings.extend(
        f"{cohort.names[i]} was {'given less weight' if factors[i] else 'left out'}, since its update would "
        "dominate the sum, which encryption.min_cohort forbids"
        for i in np.flatnonzero(factors < 1).tolist()
    )
    return lowered


def _levelled_shares(shares: Floats, scales: Floats, size: float) -> Floats:
    return _shares(levelled(shares * scales, size) / np.where(scales > 0, scales, 1))


def _shares(weights: Floats) -> Floats:
    return weights / weights.sum() if weights.any() else weights
