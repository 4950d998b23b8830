"""Carries out a rule's decision: the one place where an aggregate is opened."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_core.errors import FedveilError
from fedveil_server.cohort import OpenableCohort, effective_size, levelled
from fedveil_server.rules import Decision, Rule

_MOST_GAIN = 3
"""Levelling multiplies no client's share by more, so that it cannot let a distrusted one back in."""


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


def aggregate_cohort(rule: Rule, cohort: OpenableCohort, quorum: int = 1) -> Outcome:
    nobody = np.zeros(len(cohort))
    for needed, by in (
        (quorum, "the quorum"),
        (min(rule.min_clients, rule.fallback_clients), rule.settings.rule),
    ):
        if len(cohort) < needed:
            why = f"{by} needs {needed} updates, and only {len(cohort)} passed admission"
            return Outcome(Decision(nobody), nobody, nobody, kept=why)

    if len(cohort) >= rule.min_clients:
        return _carry_out(rule, rule.decide(cohort), cohort)
    fallback, decision = rule.decide_fallback(cohort)
    decision.warnings.append(
        f"{rule.settings.rule} needs {rule.min_clients} updates and had fewer, so {fallback} stood in for it"
    )
    return replace(_carry_out(rule, decision, cohort), fallback=fallback)


def _carry_out(rule: Rule, decision: Decision, cohort: OpenableCohort) -> Outcome:
    nobody = np.zeros(len(cohort))
    weights = _shares(decision.weights, len(cohort))
    generator = (
        weights if decision.generator_weights is None else _shares(decision.generator_weights, len(cohort))
    )
    scales = np.ones(len(cohort)) if decision.scales is None else _checked(decision.scales, len(cohort))
    if decision.statistic is not None:
        weights = generator = _shares(np.sign(weights), len(cohort))
        scales = np.ones(len(cohort))

    why = "the rule gave no client any weight"
    shares, warnings = [weights, generator], []
    for index, part in enumerate(("predictor", "generator")):
        if rule.weighs_by_trust and (evened := _evened(shares[index], scales, cohort)) is not None:
            shares[index] = evened
            warnings.append(f"the {part}'s largest weights were lowered, to reach encryption.min_cohort")
        size = effective_size(shares[index] * scales)
        if 0 < size < cohort.min_cohort - 1e-9:
            why = (
                f"the weights have an effective size of {math.floor(size * 100 + 1e-9) / 100:.2f}, under "
                f"encryption.min_cohort = {cohort.min_cohort:g}; lower that, or add clients"
            )
            shares[index] = nobody
            warnings.append(f"the {part} was kept: {why}")
    weights, generator = shares
    if not weights.any() and not generator.any():
        return Outcome(decision, nobody, nobody, kept=why)

    decision.warnings.extend(warnings)
    if decision.statistic is None:
        aggregate = cohort.open_sum(weights * scales, generator * scales)
    else:
        aggregate = cohort.open_statistic(np.flatnonzero(weights), decision.statistic)
    step, notes = rule.step(cohort, aggregate)
    return Outcome(decision, weights, generator, step, notes=notes)


def _evened(shares: Floats, scales: Floats, cohort: OpenableCohort) -> Floats | None:
    """Shares that can be opened in place of ones that just cannot, or else None.

    Two clients have an effective size of 2 only with equal weights, so without this, sidelining one
    client of three would stop all training.
    """
    if not effective_size(shares * scales) + 1e-9 < cohort.min_cohort <= np.count_nonzero(shares):
        return None
    evened = _shares(levelled(shares * scales, cohort.min_cohort) / scales, len(cohort))
    trust = _shares(shares / cohort.samples, len(cohort))
    return evened if (evened <= _MOST_GAIN * np.maximum(shares, trust)).all() else None


def _checked(values: Floats, size: int) -> Floats:
    values = np.asarray(values, dtype=float)
    if values.shape != (size,) or not np.isfinite(values).all() or (values < 0).any():
        raise FedveilError(
            f"the rule must give {size} finite weights that are not negative, and gave {values}."
        )
    return values


def _shares(weights: Floats, size: int) -> Floats:
    weights = _checked(weights, size)
    return weights / weights.sum() if weights.any() else weights
