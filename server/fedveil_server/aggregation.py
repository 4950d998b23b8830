"""Carries out a rule's decision: the one place where an aggregate is opened."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_core.cover import cohort_size, covered_weights, reaches, who_could_read
from fedveil_server.cohort import Diverged, OpenableCohort
from fedveil_server.guards.bounds import ImpossibleResult, check_aggregate, statistic_bound, sum_bound
from fedveil_server.rules import Decision, Rule
from fedveil_server.rules.plugin import decision_of, fallback_of, step_of

_MOST_GAIN = 3
"""Levelling multiplies no client's share by more, so that it cannot let a distrusted one back in."""
_UNFIT = "the sum had to be levelled for encryption.min_cohort, which would have given it too much weight"


@dataclass(frozen=True)
class Outcome:
    """The shares that entered the model, and its `step`; or None, and why the model was `kept`."""

    decision: Decision
    weights: Floats
    generator_weights: Floats
    step: Floats | None = None
    notes: dict[str, float] = field(default_factory=dict)
    kept: str | None = None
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
        return _kept(undecided, f"{error}; a worker or a key holder is faulty")


def _carry_out(rule: Rule, decision: Decision, cohort: OpenableCohort) -> Outcome:
    weights, statistic = _shares(decision.weights), decision.statistic
    # A statistic is taken over whole updates, so the generator's own weights do not count for it.
    own = decision.generator_weights if statistic is None else None
    generator = weights if own is None else _shares(own)
    if not weights.any() and not generator.any():
        return _kept(decision, "the rule gave no client any weight")
    if statistic is None:
        return _sum(rule, decision, cohort, [weights, generator], decision.scales)
    members, even = np.flatnonzero(weights), _shares(np.sign(weights))
    if statistic.is_mean(len(members)) or not cohort.norms[members].any():
        return _sum(rule, decision, cohort, [even, even], None)
    if (real := int(np.count_nonzero(cohort.norms[members]))) < cohort.min_cohort:
        return _kept(decision, _too_few(real, cohort))
    aggregate = cohort.open_statistic(members, statistic)
    bound = statistic_bound(statistic, cohort.norms[members]) + cohort.noise_bound
    check_aggregate(aggregate, bound, cohort.norms)
    return Outcome(decision, even, even, *step_of(rule, cohort, aggregate))


def _sum(
    rule: Rule, decision: Decision, cohort: OpenableCohort, shares: list[Floats], scales: Floats | None
) -> Outcome:
    """`shares` are those of the predictor and of the generator."""
    scales, refusals = np.ones(len(cohort)) if scales is None else scales, {}
    for index, part in enumerate(("predictor", "generator")):
        try:
            shares[index] = _covered(rule, shares[index], scales * cohort.norms, cohort, decision)
        except _TooFew as refusal:
            shares[index], refusals[part] = np.zeros(len(cohort)), str(refusal)
    if not any(each.any() for each in shares):
        return _kept(decision, next(iter(refusals.values())))
    shut = (f"the {part} was kept: {why}" for part, why in refusals.items())
    decision.warnings[:] = dict.fromkeys([*decision.warnings, *shut])
    predictor, generator = (each * scales for each in shares)
    aggregate = cohort.open_sum(predictor, generator)
    bound = sum_bound(predictor, generator, cohort.norms) + cohort.noise_bound
    check_aggregate(aggregate, bound, cohort.norms)
    return Outcome(decision, shares[0], shares[1], *step_of(rule, cohort, aggregate))


def _covered(rule: Rule, shares: Floats, norms: Floats, cohort: OpenableCohort, decision: Decision) -> Floats:
    """The shares, lowered for updates that would stand out of the sum. Refusing would let one stall."""
    contributions, floor = shares * norms, cohort.min_cohort
    if not contributions.any() or reaches(contributions, floor):
        return shares
    if (real := int(np.count_nonzero(contributions))) < floor:
        raise _TooFew(_too_few(real, cohort))
    # Row counts alone must not shut a sum, or one large client, true or not, would stop every round.
    trust = _shares(shares / cohort.samples) if rule.weighs_by_rows else shares
    most = _MOST_GAIN * np.maximum(shares, trust)
    with_all = covered_weights(shares, norms, floor)
    # Nor must a client that the others can do without: a distrusted one, or one that would dilute the step.
    unfit = (_shares(with_all) > most) | (cohort.negligible() & (_shares(with_all) > 0.5))
    for lowered in (covered_weights(shares * ~unfit, norms, floor), with_all):
        if reaches(lowered * norms, floor) and (_shares(lowered) <= most).all():
            break
    else:
        raise _TooFew(_too_few(cohort_size(contributions), cohort))
    for i in np.flatnonzero(lowered < shares).tolist():
        if lowered[i]:
            decision.warnings.append(
                f"{cohort.names[i]} was given less weight, since its update would stand out of the sum, "
                "which encryption.min_cohort forbids"
            )
        else:
            decision.reasons.setdefault(i, _UNFIT)
    return _shares(lowered)


def _too_few(size: float, cohort: OpenableCohort) -> str:
    count = math.floor(size + 1e-9)
    return (
        f"the aggregate would count as {math.floor(size * 100 + 1e-9) / 100:g} of the {cohort.min_cohort:g} "
        f"updates that encryption.min_cohort asks for, so {who_could_read(count)}; add clients, or accept "
        f"that with encryption.min_cohort = {count}"
    )


def _kept(decision: Decision, why: str) -> Outcome:
    nobody = np.zeros(len(decision.weights))
    return Outcome(decision, nobody, nobody, kept=why)


def _shares(weights: Floats) -> Floats:
    return weights / weights.sum() if weights.any() else weights
