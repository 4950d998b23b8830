"""What a key holder is willing to answer in one attempt at a round. It follows from the holder's own terms.

Each `allow_` method raises `Refused`, or else counts the request against the round's quota. It is called
before anything is computed, so a request that fails half-way is not free.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from fedveil_core.arrays import Floats, Ints
from fedveil_core.config.needs import MOST_PLANE_SUMS
from fedveil_core.cover import reaches
from fedveil_core.statistics import Statistic
from fedveil_core.voting import middle_votes
from fedveil_crypto.ckks.parameters import KeyPlan
from fedveil_crypto.keyholder.ledger import ReleaseLedger
from fedveil_crypto.protocol.noise import HINT_FACTOR, TOTAL_WEIGHT, VECTOR_NORM
from fedveil_crypto.protocol.terms import Terms
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.errors import Code, Refused

_LONGEST_VECTOR = 1.001 * VECTOR_NORM
_WIDEST_NOISE = 2.0**58
"""Any wider, and drawing it as integers could overflow."""
_TOO_FEW = "the aggregate would count as fewer updates than encryption.min_cohort"


@dataclass
class Policy:
    """`headers` are those of the frozen uploads, by client."""

    terms: Terms
    round: int
    ledger: ReleaseLedger
    headers: dict[str, pb.Header] = field(default_factory=dict)
    _used: Counter[Hashable] = field(default_factory=Counter)
    _fixed: dict[Hashable, object] = field(default_factory=dict)

    def allow_freeze(self) -> None:
        self._spend("freezing", 1, 1)

    def allow_admission(self, names: Sequence[str], challenge: object) -> None:
        """From here on the round is spent, also if this holder restarts."""
        self._require_frozen(names)
        self._fix("the challenge", challenge)
        # Answers at two points would give away the key.
        self._spend_each("admission", 1, 1, names)
        if self.ledger.round < self.round:
            self.ledger.charge(self.round, list(self.headers))

    def allow_products(
        self, names: Sequence[str], count: int, gram: Floats | None, *, planes: bool
    ) -> Floats:
        """Return each client's noise. `gram` has the products of the vectors, if this holder saw them."""
        terms, kind = self.terms, "products for the planes" if planes else "inner products"
        self._require_admitted(names)
        require(count > 0, "there is no question")
        self._spend_each(kind, count, terms.plane_products if planes else terms.inner_products, names)
        sigmas = np.full(len(names), terms.scales.product_sigma)
        if gram is None:
            return sigmas
        require(bool((np.diag(gram) <= _LONGEST_VECTOR**2).all()), "a vector is too long")
        if terms.noise is not None:
            self._spend_each(f"noisy requests for {kind}", 1, 1, names)
            stretch = math.sqrt(max(np.linalg.eigvalsh(gram)[-1], 0)) * (1 + 1e-9)
            sigmas = np.hypot(sigmas, terms.product_noise(self.round, self._samples(names)) * stretch)
        require(sigmas.max() <= _WIDEST_NOISE, "the vectors are too long for their noise")
        return sigmas

    def allow_blinding(self, names: Sequence[str]) -> None:
        self._require_admitted(names)
        deny_unless(0 < len(names) - 1 <= self.terms.peers, "the terms allow fewer distances than that")
        self._spend("blinded keys", 1, 1)
        self._fix("the clients to compare", tuple(names))

    def allow_pairs(self, names: Sequence[str]) -> None:
        deny_unless(self._fixed.get("the clients to compare") == tuple(names), "their keys were not blinded")
        self._spend("distances", 1, 1)

    def allow_sum(self, names: Sequence[str], weights: Ints, *, generator: bool, span: int) -> float:
        """One span of one part of the round's sum. Return its noise."""
        self._require_admitted(names)
        deny_unless(not self.terms.votes, "class statistics are not summed")
        require(len(weights) == len(names) and weights.sum() <= TOTAL_WEIGHT, "bad weights")
        self._require_cover(names, weights)
        self._fix("the kind of aggregate", "sum")
        self._fix(("the weights", generator), (tuple(names), weights.tobytes()))
        self._spend("sums", 1, 1, (generator, span))
        sigma = HINT_FACTOR * float(np.linalg.norm(weights))
        sigma = math.hypot(sigma, self.terms.sum_noise(self.round, self._samples(names), weights))
        require(sigma <= _WIDEST_NOISE, "the weights are too large for their noise")
        return sigma

    def _require_cover(self, names: Sequence[str], weights: Ints) -> None:
        """Every message has the same length, so the weights are the contributions. A zero update has none."""
        real = np.array([self.headers[name].norm > 0 for name in names])
        deny_unless(reaches(weights * real.astype(float), self.terms.min_cohort), _TOO_FEW)

    def allow_shuffle(self, names: Sequence[str], statistic: Statistic, chunk: int) -> None:
        """One chunk of the round's statistic."""
        self._require_admitted(names)
        deny_unless(self.terms.shuffles, "the terms call for no shuffle")
        self._allow_statistic(len(names), statistic)
        self._require_cover(names, np.ones(len(names), np.int64))
        self._fix("the members", tuple(names))
        self._spend("shuffles", 1, 1, chunk)

    def allow_circuits(self) -> KeyPlan:
        """Return the keys that they take."""
        deny_unless(self.terms.circuit_keys is not None, "the terms call for no SEAL circuit")
        assert self.terms.circuit_keys is not None
        return self.terms.circuit_keys

    def allow_reencryption(self, names: Sequence[str]) -> None:
        self._require_admitted(names)
        self.allow_circuits()

    def allow_planes(self, disclosure: str, client: str, numbers: int) -> None:
        """One exact evaluation of a client's model, which gives the server that many `numbers`."""
        self._require_admitted([client])
        allowed = self.terms.circuit_keys and self.terms.circuit_keys.disclosure
        deny_unless(allowed == disclosure, f"the terms call for no planes by {disclosure}")
        self._spend("evaluations", 1, 1, client)
        self._spend("plane numbers", numbers, min(MOST_PLANE_SUMS, self.terms.plane_products), client)

    def allow_plane_distances(self) -> None:
        self._spend("distances on the planes", 1, 1)

    def allow_blinded(self, members: int, statistic: Statistic) -> None:
        """One ciphertext of the round's statistic, from a circuit."""
        terms, plan = self.terms, self.allow_circuits()
        # A ballot has two votes on each number.
        votes, admitted = 1 + terms.votes, sum(self._used["admission", name] for name in self.headers)
        require(members <= votes * admitted, "the statistic does not fit the cohort")
        if terms.votes:
            expected = middle_votes(members // 2, int(terms.min_cohort))
            deny_unless(statistic == expected and statistic.fits(members), "those are not the middle votes")
        else:
            self._allow_statistic(members, statistic)
        self._spend("statistics", 1, math.ceil(terms.size / votes / plan.parameters.degree))

    def _allow_statistic(self, members: int, statistic: Statistic) -> None:
        deny_unless(statistic.kind in self.terms.statistics, "the terms call for no such statistic")
        require(statistic.fits(members), "the statistic does not fit the cohort")
        deny_unless(not statistic.is_mean(members), "a statistic that leaves nothing out is a sum")
        deny_unless(members >= self.terms.min_cohort, _TOO_FEW)
        # A sum beside shuffled values would tell whose they are.
        self._fix("the kind of aggregate", (statistic, members))

    def _require_frozen(self, names: Sequence[str]) -> None:
        known = self.headers.keys() & names
        deny_unless(0 < len(known) == len(names), "a client is named twice, or has no frozen upload")

    def _require_admitted(self, names: Sequence[str]) -> None:
        self._require_frozen(names)
        deny_unless(all(self._used["admission", name] for name in names), "admission comes first")

    def _samples(self, names: Sequence[str]) -> list[int]:
        return [self.headers[name].samples for name in names]

    def _fix(self, what: Hashable, value: object) -> None:
        name = what[0] if isinstance(what, tuple) else what
        deny_unless(self._fixed.setdefault(what, value) == value, f"{name} cannot change within a round")

    def _spend_each(self, kind: str, amount: int, quota: int, names: Sequence[str]) -> None:
        for name in names:
            self._spend(kind, amount, quota, name)

    def _spend(self, kind: str, amount: int, quota: int, whose: Hashable = None) -> None:
        used = self._used[kind, whose] + amount
        deny_unless(used <= quota, f"this round's quota of {quota:d} for {kind} does not allow that")
        self._used[kind, whose] = used


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise Refused(Code.INVALID_ARGUMENT, complaint)


def deny_unless(allowed: bool, complaint: str) -> None:
    if not allowed:
        raise Refused(Code.PERMISSION_DENIED, complaint)
