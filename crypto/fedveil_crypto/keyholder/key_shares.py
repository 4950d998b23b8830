"""One holder's shares of one round's keys, and each answer that it computes from them. It has no rules."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce

import numpy as np

from fedveil_core.arrays import Floats, Ints
from fedveil_crypto import ring
from fedveil_crypto.protocol import common
from fedveil_crypto.protocol.chunks import ZEROS
from fedveil_crypto.protocol.common import ROWS, RangeRows
from fedveil_crypto.protocol.noise import PRODUCT_BITS, SUM_BITS, gaussian, shortened
from fedveil_crypto.protocol.shares import Share
from fedveil_crypto.protocol.terms import Terms
from fedveil_crypto.ring import PRIMES, N, Residues


class KeyShares:
    """Only the seeds of the `shares` are kept, so memory hardly grows with the clients."""

    def __init__(self, terms: Terms, identity: bytes, shares: Mapping[str, Share]) -> None:
        self._chunks, self._scales = terms.chunks, terms.scales
        self._identity, self._shares = identity, shares
        self._rows: tuple[RangeRows, list[Residues]] | None = None
        self._summed: tuple[object, Residues] | None = None
        self._blinding: Residues | None = None

    def admission(self, name: str, rows: RangeRows, point: int) -> Residues:
        """Shares of y = λs + b, of each ⟨r, a·s⟩, of P(λ) and of n, for λ = `point`.

        Returns:
            Shape (primes, ADMISSION_WORDS).
        """
        share, answers = self._shares[name], []
        n, g, h = share.quadratic
        range_noise = gaussian(self._scales.range_sigma, ROWS)
        numbers = [n * point**2 + g * point + h, n + int(gaussian(self._scales.norm_sigma, 1)[0])]
        for questions, prime in zip(self._range_questions(rows), PRIMES, strict=True):
            key = share.key(prime)
            y = ring.combine(np.array([key, share.pad(prime)]), [point, 1], prime)
            projections = ring.inner_products(questions, key[None], prime)[:, 0]
            noisy = ring.add(projections, ring.residues(range_noise, prime), prime)
            reduced = np.array([each % prime for each in numbers], np.uint64)
            answers.append(np.concatenate([y, noisy, reduced]))
        return np.array(answers)

    def _range_questions(self, rows: RangeRows) -> list[Residues]:
        """For each prime and row, the conjugate of Σ āⱼ·ρⱼτ. All clients share them."""
        if self._rows is None or self._rows[0] != rows:
            questions = []
            for prime in PRIMES:
                folded = np.zeros((ROWS, N), np.uint64)
                for span in self._chunks.spans:
                    a = common.polynomials(self._identity, span, prime)
                    folded = ring.add(folded, rows.fold(span, a, prime), prime)
                questions.append(ring.multiply(folded, rows.conjugates(prime), prime))
            self._rows = rows, questions
        return self._rows[1]

    def questions(self, span: range, vectors: Iterable[Ints]) -> Residues:
        """A span's part of the conjugate of Σ āⱼvⱼ, from each vector's coordinates there."""
        a = common.polynomials(self._identity, span)
        conjugates = (ring.conjugate(ring.transform(self._chunks.place(each, span))) for each in vectors)
        return np.array([ring.sum_of_products(a, each) for each in conjugates])

    def products(self, names: Sequence[str], questions: Residues, sigmas: Floats) -> bytes:
        """Shares of ⟨w, s⟩, for each client and each of the conjugate `questions` w̄."""
        exact = np.array([ring.inner_products(questions, self._key(name)[None])[:, 0] for name in names])
        return shortened(exact, sigmas[:, None], PRODUCT_BITS)

    def blinded_keys(self, names: Sequence[str]) -> Residues:
        """For each client, the conjugate of D = G·s + Σ āⱼtⱼ, for fresh noise t that `pairs` takes out."""
        parts = (common.gram(common.polynomials(self._identity, span)) for span in self._chunks.spans)
        products = ring.conjugate(ring.multiply(self._keys(names), reduce(ring.add, parts)))
        self._blinding, covers = common.blinding(self._identity, len(names))
        return ring.add(products, covers)

    def pairs(self, names: Sequence[str], questions: Residues, zeros: Residues) -> bytes:
        """Shares of ⟨wᵢ, sₗ⟩ + ⟨tᵢ, cₗ°⟩ and of the same the other way round, added up, for each i < l."""
        assert self._blinding is not None
        one_way = ring.add(
            ring.inner_products(questions, self._keys(names)),
            ring.inner_products(self._blinding, zeros.reshape(len(names), ZEROS, N)),
        )
        both_ways = ring.add(one_way, one_way.T)[np.triu_indices(len(names), 1)]
        return shortened(both_ways, self._scales.product_sigma, PRODUCT_BITS)

    def weighted_sum(self, names: Sequence[str], weights: Ints, coordinates: range, sigma: float) -> bytes:
        """A share of those coordinates of a·Σ weight × s."""
        asked = tuple(names), weights.tobytes()
        if self._summed is None or self._summed[0] != asked:
            pairs = zip(names, weights.tolist(), strict=True)
            terms = (ring.combine(self._keys([name]), [weight]) for name, weight in pairs)
            self._summed = asked, reduce(ring.add, terms)
        return shortened(self._masks(self._summed[1][None], coordinates)[0], sigma, SUM_BITS)

    def masks(self, names: Sequence[str], coordinates: range) -> Residues:
        """Exact shares of those coordinates of a·s, for each client. They must never leave as they are."""
        return self._masks(self._keys(names), coordinates)

    def _masks(self, keys: Residues, coordinates: range) -> Residues:
        a = common.polynomials(self._identity, self._chunks.holding(coordinates))
        products = (ring.coefficients(ring.multiply(a, key)) for key in keys)
        return np.array([self._chunks.take(each, coordinates) for each in products])

    def _key(self, name: str) -> Residues:
        return self._shares[name].key()

    def _keys(self, names: Sequence[str]) -> Residues:
        return np.array(list(map(self._key, names)))
