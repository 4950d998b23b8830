"""The server's test of the holders' shares: a secret combination of the results must decrypt to the same.

The server and each holder build the same `ShareTest`, the holder only once the server reveals its seed.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedveil_core.arrays import Ints
from fedveil_crypto.randomness import SecureRandom
from fedveil_crypto.threshold import noise, ring, shares
from fedveil_crypto.threshold.encoding import Encoding
from fedveil_crypto.threshold.keys import PublicKey, digest_of
from fedveil_crypto.threshold.ring import N, Residues
from fedveil_crypto.threshold.shares import LINEAR_PRIMES, Fractions
from fedveil_crypto.threshold.uploads import Uploads, load

TESTS = 4
_WIDTH = 1 << 8
"""The number of values that each random factor can take."""
_TOLERANCE = 8
"""In standard deviations."""


def weighted_sums(uploads: Uploads, weights: Ints, chunk: int) -> Residues:
    """One chunk of Σ weight × upload for each row of `weights`: shape (rows, 2, LINEAR_PRIMES, N).

    Each row's weights must add up to under 2³².
    """
    totals = np.zeros((len(weights), 2, LINEAR_PRIMES, N), np.int64)
    for upload, column in zip(uploads.values(), weights.T, strict=True):
        if column.any():
            totals += column[:, None, None, None] * load(upload[chunk], LINEAR_PRIMES)
    return ring.reduce(totals)


def chunks_of(part: range) -> Iterator[tuple[int, slice]]:
    """Each chunk that holds some of these coordinates, and where in it they lie."""
    for chunk in range(part.start // N, math.ceil(part.stop / N)):
        yield chunk, slice(max(part.start - chunk * N, 0), min(part.stop - chunk * N, N))


def commit(answer: bytes, salt: bytes) -> bytes:
    return digest_of(b"fedveil test answer 1", answer, salt)


@dataclass
class ShareTest(ABC):
    """Each test is ⟨vector, Σ weight × upload⟩, with factors that follow from a secret seed."""

    key: PublicKey
    encoding: Encoding
    uploads: Uploads

    @property
    @abstractmethod
    def sigma(self) -> float:
        """The flooding of an answer. It is at least that of the same combination of a holder's shares."""

    @abstractmethod
    def _terms(self, seed: bytes) -> Iterator[tuple[Ints, Residues]]:
        """For each chunk, the tests' vectors (TESTS, N) and weighted sums, of which one may serve all."""

    @abstractmethod
    def _combine(self, seed: bytes, results: Fractions) -> Fractions:
        """What the tests should decrypt to, if these `results` are right."""

    def ciphertexts(self, seed: bytes) -> tuple[Residues, bytes]:
        """The constant coefficients of the first polynomials, which the server keeps, and the second ones."""
        random = SecureRandom(b"mask" + seed)
        first, seconds = np.zeros((TESTS, LINEAR_PRIMES, 1), np.int64), []
        correlations = [ring.Correlation(LINEAR_PRIMES) for _ in range(TESTS)]
        for vectors, sums in self._terms(seed):
            first = first + ring.dot(ring.lift(vectors, LINEAR_PRIMES), sums[:, 0])
            left, right = ring.spectrum(ring.limbs(vectors)), ring.limb_spectra(sums[:, 1])
            for at, correlation in enumerate(correlations):
                correlation.add(left[:, at, None], right[:, at % len(sums)])
        masks = zip(noise.ternary(random, TESTS), noise.errors(random, TESTS), strict=True)
        for at, (v, error) in enumerate(masks):
            zero = ring.multiply(self.key.spectra[:, :, :LINEAR_PRIMES], ring.spectrum(v))
            first[at] += zero[0, :, :1]
            seconds.append(correlations[at].total() + zero[1] + error)
        return ring.reduce(first)[:, :, 0].T, ring.to_bytes(ring.reduce(np.array(seconds)))

    def passes(self, seed: bytes, first: Residues, answers: Sequence[bytes], results: Fractions) -> bool:
        decrypted = shares.add_shares(answers, TESTS) + shares.fractions(shares.COFACTOR * first)
        gaps = shares.to_units(decrypted - self._combine(seed, results), self.encoding)
        return bool((np.abs(gaps) <= _TOLERANCE * math.sqrt(2 * len(answers)) * self.sigma).all())


@dataclass
class SumTest(ShareTest):
    """`parts` has the coordinates and the weights of each part that is opened."""

    parts: Sequence[tuple[range, Ints]]

    @property
    def sigma(self) -> float:
        return shares.LINEAR_FLOODING * _WIDTH / 2 * math.sqrt(sum(len(part) for part, _ in self.parts))

    def _terms(self, seed: bytes) -> Iterator[tuple[Ints, Residues]]:
        for weights, chunk, inside, factors in self._factors(seed):
            vectors = np.zeros((TESTS, N), np.int64)
            vectors[:, inside] = factors
            yield vectors, weighted_sums(self.uploads, weights[None], chunk)

    def _combine(self, seed: bytes, results: Fractions) -> Fractions:
        factors = np.concatenate([factors for *_, factors in self._factors(seed)], axis=1)
        return factors.view(np.uint64) @ results

    def _factors(self, seed: bytes) -> Iterator[tuple[Ints, int, slice, Ints]]:
        random = SecureRandom(seed)
        for part, weights in self.parts:
            for chunk, inside in chunks_of(part):
                yield weights, chunk, inside, _draw(random, inside.stop - inside.start)


@dataclass
class ProductTest(ShareTest):
    """The results have shape (clients, vectors). Each test has a factor for each client and each vector."""

    vectors: NDArray[np.float32]

    @property
    def sigma(self) -> float:
        return shares.LINEAR_FLOODING * (_WIDTH / 2) ** 2 * math.sqrt(len(self.uploads) * len(self.vectors))

    def _terms(self, seed: bytes) -> Iterator[tuple[Ints, Residues]]:
        by_client, by_vector = self._factors(seed)
        for chunk, inside in chunks_of(range(self.encoding.size)):
            vectors = np.zeros((TESTS, N), np.int64)
            # Floats multiply faster, and these sums are far below 2⁵³.
            vectors[:, inside] = by_vector @ shares.integer_vectors(
                self.vectors[:, chunk * N :][:, :N]
            ).astype(float)
            yield vectors, weighted_sums(self.uploads, by_client, chunk)

    def _combine(self, seed: bytes, results: Fractions) -> Fractions:
        by_client, by_vector = (factors.view(np.uint64) for factors in self._factors(seed))
        return (by_client @ results.reshape(len(self.uploads), -1) * by_vector).sum(axis=1)

    def _factors(self, seed: bytes) -> tuple[Ints, Ints]:
        random = SecureRandom(seed)
        return _draw(random, len(self.uploads)), _draw(random, len(self.vectors))


def _draw(random: SecureRandom, count: int) -> Ints:
    return random.integers(_WIDTH, TESTS * count).reshape(TESTS, count)
