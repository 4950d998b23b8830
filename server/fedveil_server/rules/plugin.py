"""Calls a rule that may be a user's own, and checks what it gives back."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_core.config.plugins import call_plugin, described, is_reference, real_array, wrong_result
from fedveil_core.errors import FedveilError
from fedveil_core.statistics import Statistic
from fedveil_server.cohort import Cohort
from fedveil_server.rules.base import Decision, Rule

T = TypeVar("T")

_INTERFACE = ("Rule.", "Decision.", "Cohort.inner_products", "Cohort.stream_products")
"""These fail only on what a rule hands them."""


def call_rule(name: str, what: str, function: Callable[..., T], *arguments: Any) -> T:
    """Call a part, described by `what`, of the rule that aggregation.rule = `name` refers to."""
    return call_plugin(f'aggregation.rule = "{name}": {what}', function, *arguments, interface=_INTERFACE)


def decision_of(rule: Rule, cohort: Cohort) -> Decision:
    """`rule.decide`, as a copy that may be added to, since a rule may return the same one every round."""
    decision = call_rule(rule.settings.rule, "decide(cohort)", rule.decide, cohort)
    return _checked(decision, len(cohort), rule, "decide")


def fallback_of(rule: Rule, cohort: Cohort) -> tuple[str, Decision]:
    result = call_rule(rule.settings.rule, "decide_fallback(cohort)", rule.decide_fallback, cohort)
    if not _is_pair(result, str, Decision):
        raise _wrong(rule, "decide_fallback", "return (name, fedveil.Decision)", result)
    return result[0], _checked(result[1], len(cohort), rule, "decide_fallback")


def step_of(rule: Rule, cohort: Cohort, aggregate: Floats) -> tuple[Floats, dict[str, float]]:
    result = call_rule(rule.settings.rule, "step(cohort, aggregate)", rule.step, cohort, aggregate)
    if not _is_pair(result, object, Mapping):
        raise _wrong(rule, "step", "return (step, a dict of numbers to log)", result)
    step = real_array(result[0])
    if step is None or step.shape != aggregate.shape or not np.isfinite(step).all():
        raise _wrong(rule, "step", f"give a finite step of shape {aggregate.shape}", result[0])
    notes = {
        key: value.item() if isinstance(value, np.generic) else value for key, value in result[1].items()
    }
    _require_json(rule, "step", "its numbers to log", notes, allow_nan=False)
    _require_json(rule, "step", "self.state", rule.state)
    return step, notes


def _checked(decision: Any, size: int, rule: Rule, method: str) -> Decision:
    if not isinstance(decision, Decision):
        raise _wrong(rule, method, "return a fedveil.Decision, such as Decision(weights)", decision)
    arrays: dict[str, Any] = {}
    for field in ("weights", "generator_weights", "scales"):
        if (given := getattr(decision, field)) is not None or field == "weights":
            arrays[field] = values = real_array(given)
            if values is None or values.shape != (size,) or not (np.isfinite(values) & (values >= 0)).all():
                raise _wrong(rule, method, f"give {size} finite {field} that are not negative", given)
    members, statistic = int(np.count_nonzero(arrays["weights"])), decision.statistic
    fits = statistic is None or (isinstance(statistic, Statistic) and statistic.fits(members))
    if members and not fits:
        raise _wrong(rule, method, f"give no statistic, or one that applies to {members} updates", statistic)
    for field, kinds, form in (
        ("reasons", Mapping, "a dict by position"),
        ("scores", Mapping, "a dict of arrays"),
        ("warnings", list | tuple | set, "a list of sentences"),
    ):
        if not isinstance(given := getattr(decision, field), kinds):
            raise _wrong(rule, method, f"give {field} as {form}", given)
    scores = {}
    for name, given in decision.scores.items():
        if (values := real_array(given)) is None or values.size != size:
            raise _wrong(rule, method, f"give {size} numbers as the score {name!r}", given)
        scores[str(name)] = values.ravel()
    _require_json(rule, method, "self.state", rule.state)
    reasons = {position: str(reason) for position, reason in decision.reasons.items()}
    warnings = list(map(str, decision.warnings))
    return replace(decision, **arrays, reasons=reasons, scores=scores, warnings=warnings)


def _is_pair(result: Any, *kinds: type) -> bool:
    return isinstance(result, tuple | list) and len(result) == 2 and all(map(isinstance, result, kinds))


def _require_json(rule: Rule, method: str, what: str, value: Any, *, allow_nan: bool = True) -> None:
    try:
        json.dumps(value, allow_nan=allow_nan)
    except (TypeError, ValueError) as error:
        problem = f"must keep {what} to what JSON holds, such as floats and .tolist(): {error}"
        raise _fault(rule, method, problem) from None


def _wrong(rule: Rule, method: str, duty: str, given: Any) -> FedveilError:
    return _fault(rule, method, f"must {duty}, and gave {described(given)}")


def _fault(rule: Rule, method: str, problem: str) -> FedveilError:
    name = rule.settings.rule
    message = f'aggregation.rule = "{name}": {method} {problem}.'
    return wrong_result(message, getattr(rule, method)) if is_reference(name) else FedveilError(message)
