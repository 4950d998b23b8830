"""Rules that judge updates by their coordinates and distances, and need no model."""

import math

import numpy as np

from fedveil_core.arrays import Floats, Ints
from fedveil_core.config import Config
from fedveil_core.statistics import TIE, Statistic
from fedveil_server.cohort import Cohort
from fedveil_server.rules.base import NEGLIGIBLE, BuiltInRule, Decision

_FAR = "farther from its nearest neighbours than the updates that were kept"


class FedAvg(BuiltInRule):
    """Average by sample count (McMahan et al., 2017)."""

    weighs_by_rows = True
    withstands_attackers = False

    def decide(self, cohort: Cohort) -> Decision:
        return Decision(cohort.samples)


class Oracle(FedAvg):
    """FedAvg over the honest clients: the yardstick of a simulation, and the only rule told who attacks."""

    knows_attackers = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._attackers = config.attacker_names

    @property
    def min_useful_updates(self) -> int:
        # The attackers need not be among them.
        return math.ceil(self._min_cohort)

    def most_contributors(self, clients: int) -> int:
        return max(1, clients - len(self._attackers))

    def decide(self, cohort: Cohort) -> Decision:
        attacks = np.isin(cohort.names, self._attackers)
        reasons = dict.fromkeys(np.flatnonzero(attacks).tolist(), "known to the simulator as an attacker")
        return Decision(cohort.samples * ~attacks, reasons=reasons)


class Median(BuiltInRule):
    """The coordinate-wise median (Yin et al., 2018)."""

    uses_statistic = True
    statistic_kinds = ("median",)

    def decide(self, cohort: Cohort) -> Decision:
        return Decision(np.ones(len(cohort)), statistic=Statistic("median"))


class TrimmedMean(BuiltInRule):
    """The coordinate-wise mean without the f largest and f smallest values (Yin et al., 2018)."""

    uses_statistic = True
    statistic_kinds = ("trimmed-mean",)

    @property
    def min_clients(self) -> int:
        return 2 * self.settings.tolerate + 1

    def decide(self, cohort: Cohort) -> Decision:
        return Decision(np.ones(len(cohort)), statistic=Statistic("trimmed-mean", self.settings.tolerate))


class DistanceRule(BuiltInRule):
    """Leaves out f updates by their distances. That takes an honest majority, and some rules need more."""

    uses_distances = True

    @property
    def min_clients(self) -> int:
        return 2 * self.settings.tolerate + 1

    @property
    def fallback_clients(self) -> int:
        return 2 * self.settings.tolerate + 1

    def most_contributors(self, clients: int) -> int:
        return clients - self.settings.tolerate


class MultiKrum(DistanceRule):
    """Average the n − f updates closest to their n − f − 2 nearest neighbours (Blanchard et al., 2017)."""

    @property
    def min_clients(self) -> int:
        return 2 * self.settings.tolerate + 3

    def decide(self, cohort: Cohort) -> Decision:
        scores = krum_scores(cohort.squared_distances(), len(cohort) - self.settings.tolerate - 2)
        return _closest(cohort, scores, self.most_contributors(len(cohort)))

    def decide_fallback(self, cohort: Cohort) -> tuple[str, Decision]:
        scores = _majority_scores(cohort, self.settings.tolerate)
        name = f"{self.settings.rule} with one more neighbour"
        return name, _closest(cohort, scores, self.most_contributors(len(cohort)))


class Krum(MultiKrum):
    """Take the one update closest to its nearest neighbours."""

    small_aggregate_advice = "use multi-krum"

    def most_contributors(self, clients: int) -> int:
        return 1


class Bulyan(DistanceRule):
    """Pick n − 2f updates by repeated Krum, then average the n − 4f values nearest each coordinate's median
    (El Mhamdi et al., 2018)."""

    uses_statistic = True
    statistic_kinds = ("around-median", "trimmed-mean")

    @property
    def min_clients(self) -> int:
        return 4 * self.settings.tolerate + 3

    def most_contributors(self, clients: int) -> int:
        return min(clients, max(clients, self.min_clients) - 2 * self.settings.tolerate)

    def decide(self, cohort: Cohort) -> Decision:
        n, f = len(cohort), self.settings.tolerate
        distances = cohort.squared_distances()
        left, chosen = list(range(n)), []
        for _ in range(self.most_contributors(n)):
            scores = krum_scores(distances[np.ix_(left, left)], max(1, len(left) - f - 2))
            chosen.append(left.pop(lowest(scores, 1)[0]))
        statistic = Statistic("around-median", n - 4 * f)
        return Decision.among(np.array(chosen), n, reason=_FAR, statistic=statistic)

    def decide_fallback(self, cohort: Cohort) -> tuple[str, Decision]:
        return _central_trimmed_mean(cohort, self.settings.tolerate, self.most_contributors(len(cohort)))


class BulyanTrimmed(BuiltInRule):
    """Keep the K updates closest to their k nearest neighbours, and take their γ-trimmed mean: our reading
    of Pandey et al., 2025."""

    uses_distances = uses_statistic = True
    statistic_kinds = ("trimmed-mean",)
    size_keys = ("neighbours", "keep")

    @property
    def min_clients(self) -> int:
        return max(self.settings.neighbours + 1, self.settings.keep)

    @property
    def fallback_clients(self) -> int:
        return 2 * self._tolerated + 1

    def most_contributors(self, clients: int) -> int:
        f, keep = self._tolerated, self.settings.keep
        # If `keep` is too few to trim f values from each end, the fallback leaves f updates out by distance.
        return min(keep, clients if keep > 2 * f or clients >= self.min_clients else clients - f)

    def decide(self, cohort: Cohort) -> Decision:
        scores = krum_scores(cohort.squared_distances(), self.settings.neighbours)
        keep = self.settings.keep
        # A zero update among so few would keep their sum shut. It can be passed over if enough others remain
        # to leave the attackers out.
        to_spare = np.count_nonzero(~cohort.negligible()) >= keep + self._tolerated
        needs_all = bool(keep <= math.ceil(self._min_cohort) and to_spare)
        return _closest(cohort, scores, keep, Statistic("trimmed-mean", self._trimmed), needs_all=needs_all)

    def decide_fallback(self, cohort: Cohort) -> tuple[str, Decision]:
        return _central_trimmed_mean(cohort, self._tolerated, self.most_contributors(len(cohort)))

    @property
    def _trimmed(self) -> int:
        keep = self.settings.keep
        return min(math.floor(self.settings.trim * keep + 1e-9), (keep - 1) // 2)

    @property
    def _tolerated(self) -> int:
        return max(self._trimmed, self.settings.tolerate)


def _closest(
    cohort: Cohort, scores: Floats, count: int, statistic: Statistic | None = None, *, needs_all: bool = False
) -> Decision:
    """Keep the `count` updates of the lowest Krum scores; with `needs_all`, no negligible one."""
    # Updates that point different ways are nearer to zero than to each other, so zero would win every round.
    barred = cohort.negligible() & (count == 1 or needs_all)
    chosen = lowest(np.where(barred, np.inf, scores), count)
    decision = Decision.among(chosen, len(cohort), reason=_FAR, statistic=statistic, krum=scores)
    decision.reasons.update(dict.fromkeys(np.flatnonzero(barred).tolist(), NEGLIGIBLE))
    return decision


def _central_trimmed_mean(cohort: Cohort, f: int, count: int) -> tuple[str, Decision]:
    """The trimmed mean of only `count` updates, so that the key holder sees no more values than usual."""
    n = len(cohort)
    trimmed = Statistic("trimmed-mean", min(f, (count - 1) // 2))
    if n == count:
        return "trimmed-mean", Decision(np.ones(n), statistic=trimmed)
    decision = _closest(cohort, _majority_scores(cohort, f), count, trimmed)
    return f"trimmed-mean of the {count} most central updates", decision


def _majority_scores(cohort: Cohort, f: int) -> Floats:
    """Krum's score over n − f − 1 neighbours, which needs only n ≥ 2f + 1.

    An honest update has that many honest neighbours, and an attacker's must include an honest one. So none of
    the n − f best updates is farther from every honest one than the root of the worst honest score.
    """
    return krum_scores(cohort.squared_distances(), len(cohort) - f - 1)


def krum_scores(distances: Floats, neighbours: int) -> Floats:
    """Each update's sum of squared `distances` to its nearest `neighbours`."""
    return np.sort(distances, axis=1)[:, 1 : neighbours + 1].sum(axis=1)


def lowest(scores: Floats, count: int) -> Ints:
    """The `count` lowest scores. Near-ties go to the earlier client, so that noise does not settle them."""
    remaining = scores.copy()
    chosen = []
    for _ in range(count):
        chosen.append(int(np.argmax(remaining <= remaining.min() * (1 + TIE))))
        remaining[chosen[-1]] = np.inf
    return np.array(chosen)
