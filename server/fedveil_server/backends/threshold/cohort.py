"""A cohort under a joint key: the holders compute, and the server adds up and checks their shares."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from fedveil_core.arrays import Floats, Ints
from fedveil_core.config.needs import MOST_PLANE_PRODUCTS
from fedveil_core.errors import FedveilError
from fedveil_core.min_cohort import NORM_FLOOR
from fedveil_core.planes.first_order import BUCKETS, LinearForms, reduce_sketches
from fedveil_core.planes.readouts import Readout
from fedveil_core.statistics import Statistic
from fedveil_crypto.ckks.wire import Malformed
from fedveil_crypto.threshold import shares
from fedveil_crypto.threshold.encoding import Encoding
from fedveil_crypto.threshold.keys import PublicKey
from fedveil_crypto.threshold.ring import N
from fedveil_crypto.threshold.share_checks import ProductTest, ShareTest, SumTest, chunks_of, commit
from fedveil_crypto.threshold.uploads import Uploads
from fedveil_proto import fedveil_pb2 as pb
from fedveil_server.backends.threshold.holders import Holders
from fedveil_server.cohort import OpenableCohort, RoundContext
from fedveil_server.guards.bounds import ImpossibleResult, check_products

_NOISE_TAIL = 8
"""In standard deviations."""


class ThresholdCohort(OpenableCohort):
    """The ciphertexts hold updates divided by their `norms`, so each result is scaled back here."""

    _resolution = 2.0**-21
    _norm_floor = NORM_FLOOR

    def __init__(
        self,
        holders: Holders,
        key: PublicKey,
        encoding: Encoding,
        uploads: Uploads,
        samples: Sequence[int],
        norms: Floats,
        context: RoundContext | None,
    ) -> None:
        self._holders, self._key, self._encoding, self._uploads = holders, key, encoding, uploads
        super().__init__(list(uploads), samples, norms, encoding.size, context)

    def open_sum(self, predictor: Floats, generator: Floats) -> Floats:
        return self.open_lowered_sum((predictor, generator), (predictor, generator))

    def open_lowered_sum(self, weights: Sequence[Floats], chosen: Sequence[Floats]) -> Floats:
        request, parts, lengths = pb.SumRequest(names=self.names), [], []
        for part, final, first in zip(self._encoding.parts, weights, chosen, strict=True):
            contributions, asked = final * self.norms, request.parts.add()
            if part and contributions.any():
                parts.append((part, factors := shares.integer_weights(contributions)))
                lengths.append(float(np.hypot.reduce(contributions)))
                asked.chosen.extend(first / first.max())
                asked.factors.extend(factors)
        aggregate = np.zeros(self.parameters)
        if not parts:
            return aggregate
        test, sizes = (
            SumTest(self._key, self._encoding, self._uploads, parts),
            [len(part) for part, _ in parts],
        )
        values, noise = self._open("ShareSum", request, test, sum(sizes), len(parts))
        for (part, _), length, piece in zip(parts, lengths, np.split(values, sizes[:-1]), strict=True):
            aggregate[part.start : part.stop] = length * piece
        self.noise_bound = float((noise * lengths) @ (np.sqrt(sizes) + _NOISE_TAIL))
        return aggregate

    def open_statistic(self, members: Ints, statistic: Statistic) -> Floats:
        if statistic.is_mean(len(members)):
            # As a sum, it shows the server no single values.
            even = np.isin(np.arange(len(self)), members) / len(members)
            return self.open_sum(even, even)
        names, shuffled = [self.names[at] for at in members], len(self._holders.names) > 1
        weights, unit = shares.statistic_weights(self.norms[members])
        pieces, energy = [], 0.0
        for chunk, inside in chunks_of(range(self.parameters)):
            self._meter.advance(chunk * N, self.parameters)
            request = pb.StatisticRequest(
                names=names, statistic=statistic.kind, count=statistic.count, chunk=chunk
            )
            replies = self._holders.ask("ShareStatistic", request, pb.Shares)
            with _well_formed():
                total = shares.add_shares(
                    [each.values for each in replies], inside.stop * len(names) ** shuffled
                )
            values = shares.to_units(total, self._encoding).reshape(-1, inside.stop)
            pieces.append(statistic(values) if shuffled else values[0])
            energy += float(np.vdot(values, values))
        if energy > 1.001 * float(np.sum((weights / shares.FACTOR_UNIT) ** 2)) + 1e-3:
            raise ImpossibleResult("the shuffled values came out larger than the admitted norms allow")
        return unit * np.concatenate(pieces)

    def _squared_distances(self) -> Floats:
        cosines, upper = np.eye(len(self)) / 2, np.triu_indices(len(self), 1)
        if len(self) > 1:
            replies = self._holders.ask("ShareDistances", pb.Clients(names=self.names), pb.Shares)
            with _well_formed():
                values = [each.values for each in replies]
                cosines[upper] = shares.add_inner_products(values, len(upper[0]), self._encoding)
        squares = self.norms**2
        return np.add.outer(squares, squares) - 2 * np.outer(self.norms, self.norms) * (cosines + cosines.T)

    def _inner_products(self, vectors: Floats) -> Floats:
        if self.noisy:
            # The holders price one request a round.
            self._products_left = 0
        return self._products(vectors.astype(np.float32, copy=False), planes=False)

    def _read_forms(self, forms: LinearForms) -> Floats:
        if len(forms.vectors) > MOST_PLANE_PRODUCTS:
            raise FedveilError(
                f"the rule's readouts take {len(forms.vectors)} inner products ({BUCKETS + 1} each), and "
                f"verifying key holders give the planes {MOST_PLANE_PRODUCTS}. Use fewer readouts."
            )
        # The buckets of a sketch are scaled together, so that noise weighs the same in each.
        squares = np.einsum("ij,ij->i", forms.vectors, forms.vectors, dtype=float)
        squares[forms.sums :] = np.repeat(squares[forms.sums :].reshape(-1, BUCKETS).sum(axis=1), BUCKETS)
        gains = np.maximum(np.sqrt(squares), 1e-30)
        products = self._products(forms.vectors / gains[:, None].astype(np.float32), planes=True)
        check_products(products, self.norms + self.product_noise_bound, self.names)
        return reduce_sketches(products * gains + forms.offsets, forms.sums)

    def _products(self, vectors: NDArray[np.float32], *, planes: bool) -> Floats:
        vectors = vectors.astype("<f4", copy=False)
        request = pb.ProductRequest(names=self.names, vectors=map(bytes, vectors), planes=planes)
        test = ProductTest(self._key, self._encoding, self._uploads, vectors)
        values, noise = self._open("ShareProducts", request, test, len(self) * len(vectors), len(self))
        self.product_noise_bound = _NOISE_TAIL * noise * self.norms
        return values.reshape(len(self), -1) * self.norms[:, None]

    def _open(
        self,
        method: str,
        request: pb.SumRequest | pb.ProductRequest,
        test: ShareTest,
        count: int,
        noises: int,
    ) -> tuple[Floats, Floats]:
        """Return `count` results, and the standard deviations of all holders' noise together."""
        seed = os.urandom(32)
        if not self.noisy:
            kept, request.tests = test.ciphertexts(seed)
        replies = self._holders.ask(method, request, pb.Shares)
        with _well_formed():
            total = shares.add_shares([reply.values for reply in replies], count)
            noise = _agreed_noise(replies, noises)
            if not self.noisy:
                answers = self._holders.ask("AnswerTest", pb.TestSeed(seed=seed), pb.TestAnswer)
                opened = [commit(answer.values, answer.salt) for answer in answers]
                committed = opened == [reply.commitment for reply in replies]
                if not (committed and test.passes(seed, kept, [each.values for each in answers], total)):
                    raise ImpossibleResult("the key holders' shares failed their test")
        return shares.to_units(total, self._encoding), noise

    def _read_rows(self, readouts: Sequence[Readout]) -> tuple[Floats, Floats | None]:
        raise AssertionError("verifying key holders evaluate to first order")

    def _read_sums(self, coordinates: Sequence[Readout], scored: Sequence[Readout]) -> Floats:
        raise AssertionError("verifying key holders evaluate to first order")


def _agreed_noise(replies: Sequence[pb.Shares], count: int) -> Floats:
    """A holder that claimed more noise than the others would widen the bounds on its own errors."""
    first = np.array(replies[0].noise)
    if not all(len(each.noise) == count and np.allclose(each.noise, first, 1e-2, 0) for each in replies):
        raise Malformed("they differ in their noise")
    return first * math.sqrt(len(replies))


@contextmanager
def _well_formed() -> Iterator[None]:
    try:
        yield
    except Malformed as error:
        raise ImpossibleResult(f"the key holders' shares cannot be added, as {error}") from None
