"""`fbs`: Federated Behavioural Shields, after Fenoglio et al. (2024). docs/reference/shields.md states it.

With y the fall in one validation row's loss under an update, S = Σy, Q = √Σy², and the *correction* is
t = S/Q. Like any t-value it is about ±1 by chance, whatever the loss and the update's length.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedveil_core.arrays import Floats
from fedveil_core.config import Config
from fedveil_core.planes.first_order import BUCKETS
from fedveil_server.cohort import Cohort
from fedveil_server.cosines import DIRECTIONS, SHORTEST, cosines, prefers_pairs
from fedveil_server.rules.base import BuiltInRule, Decision

Flags = NDArray[np.bool_]

CLIP = 1.5
"""Updates are clipped to this many times the median norm. `clip` has the one exception."""
_GATE = 3
"""An update of more than this many times its client's usual norm has no weight."""
_MOST_ROWS = 2
"""Nobody can verify a row count, so none counts for more than this many times the median one."""
_RATE = 0.2
"""How much of a round's evidence enters a reputation. A running mean takes in half as much."""
_CHANCE = (_RATE / (4 - _RATE)) ** 0.5
"""The standard deviation of a running mean of t-values that are all chance."""
_GOODWILL = 0.3
"""An update that neither helps nor harms earns this, since a converged model leaves little to correct."""
_EXPECTED = 0.25
"""While the median client helps, each must do this share of that. DP noise can make harm look neutral."""
_USUAL = 3
"""A client within so many median absolute deviations of the median one is not unusual."""
_MOST_T = 4
"""The most harm that doubt excuses, and the most that one round adds to a running mean, as t-values."""
_DISSENT = 0.05
"""A cosine. A client may always lie so far under the median one, and its weight fades over as much again."""
_NOISE = 0.01
"""A sum under this may be rounding or encryption noise, and so may a spread under this share of the sums."""
_STEP_SIZES = (1.0, 0.5, 0.25)

_REASONS = {
    "norm": "its update is far longer than the others'",
    "reputation": "its recent updates did not lower the validation loss, or were too long",
    "agreement": "its recent updates oppose the other clients'",
    "advance": "its recent updates undo the global model's progress",
}
_IMPLAUSIBLE = "generator only: its counterfactuals fall short of the other clients'"


class Shields(BuiltInRule):
    """A mean of clipped updates, in which each client is trusted as far as the worst of four tests allows.

    Each test gives a *standing* from −1 to 1. Whatever they say, a step is a weighted mean of clipped
    updates, or a fraction of one. So no test can lift the bound that `clip` sets.
    """

    uses_planes = True
    uses_plane_products = 4 + 2 + BUCKETS  # The two points, the two readouts, and one sketch.
    planes_disclosure = "sums"
    weighs_by_rows = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        # The key holders' noise would drown further products, and each would take from the privacy budget.
        if not config.dp.at_keyholders:
            self.uses_distances = prefers_pairs(config)
            self.uses_inner_products = 1 if self.uses_distances else 1 + DIRECTIONS

    def decide(self, cohort: Cohort) -> Decision:
        names, validation = cohort.names, cohort.context.validation
        readouts = [validation.correction(cohort.context.outputs), *validation.generator_progress()]
        seen = cohort.behaviour(readouts, squared=1)
        gain, spread = seen.sums[:, 0], np.sqrt(seen.squares[:, 0] + _NOISE**2)
        correction, error = gain / spread, validation.error(cohort.context.outputs)
        self.state["error"] = max(error, (1 - _RATE) * self.state.get("error", error) + _RATE * error)
        lone = self.lone_holders(cohort, correction)
        scales, gated = self.clip(cohort, lone)

        scores, plausible = {"correction": correction}, np.zeros(len(cohort))
        if validation.has_generator:
            scores["plausibility"] = self.plausibility(names, seen.sums[:, 1], gated)
            plausible = np.maximum(scores["plausibility"], 0)
        doubt = np.where(validation.covers_all, self.doubt(gain, spread) * plausible, _MOST_T)
        # An excluded attacker does little visible harm, so the benefit of the doubt would let it back in.
        doubt *= self._recall("reputation", names, 1) > 0

        scores["reputation"] = self.reputation(cohort, correction, doubt, gated, lone)
        standings = {"norm": np.where(gated, -1.0, 1.0), "reputation": scores["reputation"]}
        if not cohort.noisy and validation.covers_all:
            # Attackers may have set a course that leads nowhere, and nobody need follow that.
            learning = error < (1 - _NOISE) * self.state["error"]
            scores["agreement"] = self._average("cosine", names, self.agreement(cohort) * ~lone)
            scores["advance"] = self._average("advance", names, self.advance(cohort) * ~lone * learning)
            standings |= {test: _dissent(scores[test]) for test in ("agreement", "advance")}
        standing = np.array(list(standings.values()))
        scores["trust"] = trust = self.trust(names, standing.min(axis=0)) * ~gated

        generator_trust = np.minimum(trust, plausible) if validation.has_generator else trust
        worst = np.array(list(standings))[standing.argmin(axis=0)]
        rows = np.minimum(cohort.samples, _MOST_ROWS * np.quantile(cohort.samples, 0.5, method="lower"))
        return Decision(
            rows * trust,
            rows * generator_trust if validation.has_generator else None,
            scales=scales,
            reasons={
                at: _IMPLAUSIBLE if trust[at] else _REASONS[worst[at]]
                for at in np.flatnonzero(generator_trust == 0).tolist()
            },
            scores=scores,
            warnings=validation.warnings(),
        )

    def step(self, cohort: Cohort, aggregate: Floats) -> tuple[Floats, dict[str, float]]:
        size = self.step_size(cohort, aggregate)
        return size * aggregate, {"size": size}

    def course_after(self, cohort: Cohort, step: Floats) -> Floats | None:
        """The predictor's steps in a decaying sum, in which their overshoots cancel."""
        course, context = step.astype(np.float32), cohort.context
        course[context.validation.buffer_place.start :] = 0
        return course if context.course is None else course + (1 - _RATE) * context.course

    def lone_holders(self, cohort: Cohort, correction: Floats) -> Flags:
        """Who may hold a class alone, and so must oppose all the others, who unlearn it.

        For a rare class, those who have helped beyond chance. For one that the rows lack, anybody.
        """
        validation = cohort.context.validation
        helped = self._average("help", cohort.names, correction.clip(-_MOST_T, _MOST_T)) > _CHANCE
        return (helped & validation.has_rare_kind) | (not validation.covers_all)

    def clip(self, cohort: Cohort, lone: Flags) -> tuple[Floats, Flags]:
        """The factor that clips each update, and whether it has grown too suddenly to count at all.

        As the model fits the majority, their updates shrink, and those of a site with harder rows do not.
        So a client's *usual* norm follows its own, between the median and the largest median so far.
        """
        median = cohort.median_norm()
        self.state["peak"] = peak = max(median, self.state.get("peak", 0.0))
        usual = np.clip(self._recall("norm", cohort.names, 0), median, peak)
        gated = cohort.norms > _GATE * usual + SHORTEST
        self._remember("norm", cohort.names, np.where(gated, usual, np.minimum(cohort.norms, CLIP * usual)))
        # At the others' length, a lone holder would lose its class.
        radius = CLIP * np.where(lone, usual, median)
        scales = np.divide(radius, cohort.norms, out=np.ones(len(cohort)), where=cohort.norms > radius)
        return scales, gated

    def reputation(
        self, cohort: Cohort, correction: Floats, doubt: Floats, gated: Flags, lone: Flags
    ) -> Floats:
        """It follows the correction. An update that is longer than most must help beyond chance."""
        median = float(np.median(correction))
        is_long = cohort.norms > CLIP * cohort.median_norm() + SHORTEST
        # A lone holder gets a small t from a few rare rows, and none from rows that lack its class.
        is_long &= cohort.context.validation.covers_all
        expected = np.maximum(min(2 * median, _EXPECTED * median), np.where(is_long, 1 - lone / 2, -np.inf))
        # One lucky round must not restore a distrusted client. Nor is first order true of a long update.
        most = np.select(
            [gated, is_long | (self._recall("reputation", cohort.names, 1) <= 0)], [-1, 1], np.inf
        )
        evidence = np.minimum(correction - expected + _GOODWILL + doubt, most)
        return self._accrue("reputation", cohort.names, evidence)

    def agreement(self, cohort: Cohort) -> Floats:
        """Each update's mean cosine with the others.

        A client can please the validation rows and still cancel the others' progress by opposing them. No
        cosine counts for more than a typical client's best, which limits what its allies make up.
        """
        if (found := cosines(cohort, pairs=self.uses_distances)) is None:
            return np.zeros(len(cohort))
        return np.minimum(found, np.median(found.max(axis=1))).sum(axis=1) / (len(cohort) - 1)

    def advance(self, cohort: Cohort) -> Floats:
        """Each update's cosine with the model's course.

        A deep model's clients hardly agree within a round, yet tend to follow its course. Its steps
        overshoot, so to the other tests an update that undoes them looks like a correction.
        """
        if (course := cohort.context.course) is None or not (length := np.linalg.norm(course)):
            return np.zeros(len(cohort))
        return cohort.stream_products([course], 1)[:, 0] / length / (cohort.norms + SHORTEST)

    def trust(self, names: Sequence[str], standing: Floats) -> Floats:
        """Most clients are honest, so the median standing of all that were ever seen earns full trust."""
        self._remember("standing", names, standing)
        return np.clip(1 + standing - np.median(list(self.state["standing"].values())), 0, 1)

    def step_size(self, cohort: Cohort, aggregate: Floats) -> float:
        """A non-monotone line search: the longest step that leaves the error under its running mean.

        That mean lags behind while the model learns, so a passing setback does not cut honest progress short.
        """
        context, validation = cohort.context, cohort.context.validation
        for size in _STEP_SIZES:
            model, _ = validation.after(context.model, context.preview(size * aggregate))
            if validation.error(outputs := validation.outputs(model)) <= self.state["error"]:
                return size
        # The rows may mislead, so they stop training only if the model would overflow.
        return size * outputs.are_finite()

    def plausibility(self, names: Sequence[str], progress: Floats, gated: Flags) -> Floats:
        """It falls while a client's counterfactuals lag behind by more than twice what is usual."""
        median = float(np.median(progress))
        usual = _USUAL * max(_deviation(progress), _NOISE * abs(median), _NOISE)
        evidence = np.minimum(2 - (median - progress) / usual, 1)
        return self._accrue("plausibility", names, np.where(gated, -1, evidence))

    def doubt(self, gain: Floats, spread: Floats) -> Floats:
        """How much harm, as a t-value, the disagreement among the clients would explain."""
        return np.clip((_USUAL * _deviation(gain) - np.median(gain)) / spread, 0, _MOST_T)

    def _accrue(self, key: str, names: Sequence[str], evidence: Floats) -> Floats:
        return self._remember(key, names, np.clip(self._recall(key, names, 1) + _RATE * evidence, -1, 1))

    def _average(self, key: str, names: Sequence[str], latest: Floats) -> Floats:
        before = self._recall(key, names, 0)
        return self._remember(key, names, before + _RATE / 2 * (latest - before))

    def _recall(self, key: str, names: Sequence[str], newcomer: float) -> Floats:
        return np.array([self.state.get(key, {}).get(name, newcomer) for name in names], float)

    def _remember(self, key: str, names: Sequence[str], values: Floats) -> Floats:
        self.state.setdefault(key, {}).update(zip(names, values.tolist(), strict=True))
        return values


def _dissent(cosine: Floats) -> Floats:
    """The standing falls once a client's cosine is negative, and unusually far under the median one."""
    bar = min(float(np.median(cosine)) - max(_DISSENT, _USUAL * _deviation(cosine)), 0)
    return np.clip(1 + (cosine - bar) / _DISSENT, -1, 1)


def _deviation(values: Floats) -> float:
    """The median absolute deviation."""
    return float(np.median(np.abs(values - np.median(values))))
