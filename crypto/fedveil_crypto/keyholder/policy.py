"""What the key holder is willing to decrypt. It follows from its own config and the model's size.

Each `allow_` method raises `Refused`, or else counts the request against the round's quota. It is called
before anything is decrypted, so a request that fails half-way is not free.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from fedveil_core.config import Needs
from fedveil_core.config.needs import MOST_PLANE_SUMS
from fedveil_core.statistics import Statistic
from fedveil_core.synthetic.votes import STATISTICS_ROUND, fewest_holders, middle_votes
from fedveil_crypto.ckks.parameters import KeyPlan
from fedveil_proto.transport.errors import Code, Refused

ATTEMPTS_PER_ROUND = 5
ADMISSION_NUMBERS = 5
NUMBERS_PER_CLIENT = ADMISSION_NUMBERS + MOST_PLANE_SUMS
"""Under `sums`, the most that admission and the planes give the server about one client in a round."""


@dataclass
class Policy:
    needs: Needs
    plan: KeyPlan
    clients: Sequence[str]
    rounds: int
    min_cohort: float
    rotate_every: int
    class_statistics: bool = False
    """Whether a round of class statistics may come before the first."""

    def __post_init__(self) -> None:
        self.round = self.attempt = self.chunks = 0
        self.admitted: set[str] = set()
        self.failed: dict[str, str] = {}
        """By client, the check that it failed. A verdict tells one bit about a decryption, so it is final."""
        self._used: Counter[tuple[str, str | None]] = Counter()

    def begin_round(self, round_number: int, chunks: int) -> None:
        """Renew the quotas. A round that broke off may be repeated, a few times."""
        same = self.round == STATISTICS_ROUND or self.chunks == chunks or round_number == STATISTICS_ROUND
        require(chunks > 0 and same, "the model's size has changed")
        if round_number == STATISTICS_ROUND and not self.class_statistics:
            raise Refused(
                Code.FAILED_PRECONDITION, 'round 0 needs data.validation = "synthetic" at the key holder'
            )
        require(round_number <= self.rounds, "the run has fewer rounds than that")
        attempt = self.attempt + 1 if round_number == self.round else 1
        if round_number < self.round or attempt > ATTEMPTS_PER_ROUND:
            raise Refused(Code.FAILED_PRECONDITION, f"round {round_number} is over, or was begun too often")
        self.round, self.attempt, self.chunks = round_number, attempt, chunks
        self.admitted.clear()
        self._used.clear()

    def allow_admission(self, client: str) -> None:
        require(client in self.clients, "no such client")
        self._spend("admission", 1, 1, client)

    def note_verdict(self, client: str, failed: str | None) -> None:
        if failed:
            self.failed[client] = failed
        else:
            self.admitted.add(client)

    def allow_planes(self, disclosure: str, client: str, numbers: int = 0) -> None:
        """One evaluation of an admitted client's model, which under `sums` opens that many `numbers`."""
        _require_need(f"planes by {disclosure}", self.plan.disclosure == disclosure)
        self._allow_evaluation(client, numbers)

    def allow_first_order(self, client: str, sums: int, sketches: int) -> None:
        """The same to first order. The server gets a number for each sum and each sketch."""
        _require_need("first-order planes", self.needs.planes and self.needs.first_order)
        require(0 <= sketches <= sums, "more sketches than sums")
        self._allow_evaluation(client, sums + sketches)

    def _allow_evaluation(self, client: str, numbers: int) -> None:
        require(client in self.admitted, "that client was not admitted in this round")
        self._spend("planes", 1, 1, client)
        self._spend("plane-sums", numbers, MOST_PLANE_SUMS, client)

    def allow_plane_distances(self) -> None:
        self._spend("plane-distances", 1, 1)

    def allow_inner_products(self, client: str, count: int) -> None:
        _require_need("inner products", self.needs.inner_products > 0)
        require(client in self.admitted, "that client was not admitted in this round")
        self._spend("inner-products", count, self.needs.inner_products, client)

    def allow_distances(self, count: int) -> None:
        _require_need("distances", self.needs.distances)
        self._spend("distances", count, math.comb(len(self.admitted), 2))

    def allow_sum(self) -> None:
        """One ciphertext of the round's aggregate."""
        self._allow_aggregate(len(self.admitted))

    def allow_statistic(self, members: int) -> None:
        """The same for a statistic of that many updates. Sums and statistics share one quota."""
        _require_need("statistics", self.needs.statistic)
        require(members <= len(self.admitted), "the statistic does not fit the cohort")
        self._allow_aggregate(members)

    def allow_votes(self, votes: int, statistic: Statistic) -> None:
        """One ciphertext of the class statistics: the middle ones of two votes from each admitted client."""
        clients, holders = len(self.admitted), fewest_holders(self.min_cohort)
        require(votes == 2 * clients >= 2 * holders, "the votes do not fit the cohort")
        require(statistic == middle_votes(clients, holders), "the statistic is not that of the middle votes")
        self._spend("class-statistics", 1, self.chunks // 2)

    def _allow_aggregate(self, members: int) -> None:
        if members < self.min_cohort:
            raise Refused(Code.PERMISSION_DENIED, "fewer updates than encryption.min_cohort")
        self._spend("aggregate", 1, self.chunks)

    def _spend(self, kind: str, amount: int, quota: int, client: str | None = None) -> None:
        if self.round == STATISTICS_ROUND and kind not in ("admission", "class-statistics"):
            raise Refused(Code.PERMISSION_DENIED, f"the round of class statistics has no quota for {kind}")
        if self._used[kind, client] + amount > quota:
            raise Refused(Code.PERMISSION_DENIED, f"this round's quota for {kind} is spent")
        self._used[kind, client] += amount


def key_rounds(round_number: int, rotate_every: int, rounds: int) -> tuple[int, int]:
    """The first and the last round that share this round's key pair."""
    if round_number == STATISTICS_ROUND:
        return round_number, round_number
    before = (round_number - 1) // rotate_every * rotate_every
    return before + 1, min(before + rotate_every, rounds)


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise Refused(Code.INVALID_ARGUMENT, complaint)


def _require_need(what: str, needed: bool) -> None:
    if not needed:
        raise Refused(Code.PERMISSION_DENIED, f"by its declared needs, this federation does not use {what}")
