"""What a verifying holder is willing to release. It follows from its own config, never from the server.

Each `allow_` method raises `Refused`, or else counts the request. Before the round's first release, it puts
the round in the ledger.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fedveil_core.arrays import Floats, Ints
from fedveil_core.config import Needs
from fedveil_core.config.needs import MOST_PLANE_PRODUCTS
from fedveil_core.min_cohort import comparable, hidden_weights, reaches
from fedveil_core.privacy.keyholder_noise import KeyHolderNoise
from fedveil_core.statistics import Statistic
from fedveil_crypto.keyholder.policy import require
from fedveil_crypto.keyholder.verifying.ledger import ReleaseLedger
from fedveil_crypto.threshold.encoding import Encoding
from fedveil_crypto.threshold.ring import N
from fedveil_crypto.threshold.shares import FACTOR_UNIT, integer_weights
from fedveil_proto.transport.errors import Code, Refused

_LONGEST_VECTOR = 1.001
_TOO_FEW = "the aggregate would show fewer updates than encryption.min_cohort"


@dataclass
class Round:
    """`norms` and `samples` are what the clients signed whose uploads have passed."""

    number: int
    encoding: Encoding
    model: bytes | None = None
    norms: dict[str, float] = field(default_factory=dict)
    samples: dict[str, int] = field(default_factory=dict)
    statistic: tuple[object, ...] = ()
    used: Counter[tuple[str, str]] = field(default_factory=Counter)


@dataclass
class VerifyingPolicy:
    needs: Needs
    clients: Sequence[str]
    rounds: int
    min_cohort: float
    noise: KeyHolderNoise | None
    ledger: ReleaseLedger

    def open_round(self, number: int, encoding: Encoding) -> bool:
        """Return whether the round can be played, which it cannot once it has released anything."""
        require(1 <= number <= self.rounds, "the run has no such round")
        if number < self.ledger.round:
            raise Refused(
                Code.FAILED_PRECONDITION,
                f"it has already released round {self.ledger.round}, and never goes back. A kit serves one "
                "run, so provision new kits for another",
            )
        self.round = Round(number, encoding)
        return not self._is_spent(number)

    def _is_spent(self, number: int) -> bool:
        return number <= self.ledger.round

    def allow_upload(self, client: str, model: bytes) -> bool:
        """Return whether the client's budget covers this round."""
        require(client in self.clients, "no such client")
        _deny_unless(not self._is_spent(self.round.number), "this round has begun to release")
        self._require_one_model(model)
        self._spend("uploads", 1, 1, client)
        return self.ledger.covers(client)

    def _require_one_model(self, model: bytes) -> None:
        _deny_unless(self.round.model in (None, model), "the clients were sent different models")
        self.round.model = model

    def admit(self, client: str, norm: float, samples: int) -> None:
        self.round.norms[client], self.round.samples[client] = norm, samples

    def allow_products(self, names: Sequence[str], vectors: NDArray[np.float32], *, planes: bool) -> Floats:
        """Return the noise that differential privacy asks for in each client's products."""
        self._require_admitted(names)
        kind = "planes" if planes else "inner products"
        quota = MOST_PLANE_PRODUCTS * self.needs.planes if planes else self.needs.inner_products
        self._spend(kind, len(vectors), quota)
        gram = np.zeros((len(vectors), len(vectors)))
        for start in range(0, vectors.shape[1], N):
            block = vectors[:, start : start + N].astype(float)
            gram += block @ block.T
        require(bool((np.diag(gram) <= _LONGEST_VECTOR**2).all()), "a vector is longer than 1")
        noise: Floats = np.zeros(len(names))
        if self.noise is not None:
            self._spend(f"noisy requests for {kind}", 1, 1)
            # The vectors are then rounded, each entry by up to half a step.
            stretch = math.sqrt(np.linalg.eigvalsh(gram)[-1]) + math.sqrt(vectors.size) / (2 * FACTOR_UNIT)
            noise = self.noise.product_sigma(self.round.number) * stretch * self._exposures(names)
        self._release()
        return noise

    def allow_distances(self, names: Sequence[str]) -> None:
        self._require_admitted(names)
        _deny_unless(self.noise is None, "distances cannot be noised")
        self._spend("distances", 1, self.needs.distances)
        self._release()

    def allow_sum(self, names: Sequence[str], parts: Sequence[tuple[Floats, Ints]]) -> list[float]:
        """`parts` has the chosen weights and the integer factors of each part. Return each part's noise."""
        self._require_admitted(names)
        self._spend("sums", 1, 1)
        norms, noise = np.array([self.round.norms[name] for name in names]), []
        for chosen, factors in parts:
            require(chosen.shape == factors.shape == norms.shape, "expected a weight for each client")
            require(bool(((chosen >= 0) & (chosen <= 1)).all()), "a weight is not from 0 to 1")
            self._require_hidden(chosen, factors, norms)
            if self.noise is None:
                noise.append(0.0)
            else:
                largest = float((factors / FACTOR_UNIT * self._exposures(names)).max())
                noise.append(self.noise.sum_sigma(self.round.number) * largest)
        self._release()
        return noise

    def _require_hidden(self, chosen: Floats, factors: Ints, norms: Floats) -> None:
        """The server's own guard, repeated on the norms that the clients signed."""
        chosen = comparable(chosen)
        weights = hidden_weights(chosen, norms, self.min_cohort)
        _deny_unless(
            reaches(chosen, self.min_cohort) and int(np.count_nonzero(weights)) >= self.min_cohort, _TOO_FEW
        )
        _deny_unless(bool(np.abs(factors - integer_weights(weights * norms)).max() <= 1), _TOO_FEW)

    def allow_statistic(self, names: Sequence[str], statistic: Statistic, chunk: int) -> None:
        """One chunk of the round's statistic. It counts as the round's sum."""
        self._require_admitted(names)
        _deny_unless(self.needs.statistic and self.noise is None, "this federation does not use statistics")
        require(
            statistic.fits(len(names)) and not statistic.is_mean(len(names)), "the statistic does not fit"
        )
        require(chunk * N < self.round.encoding.size, "no such chunk")
        _deny_unless(len(names) >= self.min_cohort, _TOO_FEW)
        if self.round.statistic != (asked := (statistic, *names)):
            self._spend("sums", 1, 1)
            self.round.statistic = asked
        self._spend(f"chunk {chunk}", 1, 1)
        self._release()

    def _require_admitted(self, names: Sequence[str]) -> None:
        known = self.round.norms.keys() & names
        _deny_unless(0 < len(known) == len(names), "a client is named twice, or has no checked upload")

    def _exposures(self, names: Sequence[str]) -> Floats:
        assert self.noise is not None
        samples, rounding = self.round.samples, self.round.encoding.rounding
        return np.array([self.noise.exposure(samples[name], rounding) for name in names])

    def _spend(self, kind: str, amount: int, quota: int, client: str = "") -> None:
        used = self.round.used[kind, client] + amount
        _deny_unless(used <= quota, f"this round's quota of {quota:d} for {kind} does not allow that")
        self.round.used[kind, client] = used

    def _release(self) -> None:
        if self.ledger.round < self.round.number:
            self.ledger.charge(self.round.number, list(self.round.norms))


def _deny_unless(allowed: bool, complaint: str) -> None:
    if not allowed:
        raise Refused(Code.PERMISSION_DENIED, complaint)
