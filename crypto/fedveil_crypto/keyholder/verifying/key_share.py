"""One holder's share of the secret key. It has no rules, and every result leaves it flooded."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from fedveil_core.arrays import Floats, Ints
from fedveil_crypto.randomness import SecureRandom
from fedveil_crypto.threshold import ring, shares
from fedveil_crypto.threshold.encoding import Encoding
from fedveil_crypto.threshold.keys import DIGITS, PublicKey, digest_of
from fedveil_crypto.threshold.ring import PRIMES, N, Residues, Spectrum
from fedveil_crypto.threshold.share_checks import chunks_of, weighted_sums
from fedveil_crypto.threshold.shares import FACTOR_UNIT, LINEAR_PRIMES, Fractions
from fedveil_crypto.threshold.uploads import Uploads, load

_GROUP = 6
"""Pairs of uploads are multiplied in batches that load two groups of this size."""


class KeyShare:
    """A ciphertext (c₀, c₁) decrypts to c₀ + c₁·s. Each holder gives c₁ times its own part of s.

    Args:
        secret: The spectrum of that part.
        square: For each digit, this holder's part of s·s(X⁻¹), times 1 at its primes and 0 at the others.
        first: Whether this holder is the one to add c₀.
    """

    def __init__(
        self, key: PublicKey, secret: Spectrum, square: Residues, shuffle_secret: bytes, *, first: bool
    ) -> None:
        self.key, self._secret, self._square = key, secret, square
        self._shuffle_secret, self._first = shuffle_secret, int(first)

    def of_sum(
        self, uploads: Uploads, encoding: Encoding, part: range, weights: Ints, sigma: float
    ) -> Fractions:
        """The coordinates in `part` of Σ weight × message."""
        pieces = (
            self._partial(weighted_sums(uploads, weights[None], chunk)[0])[:, inside]
            for chunk, inside in chunks_of(part)
        )
        return np.concatenate([shares.flooded(piece, encoding, sigma) for piece in pieces])

    def of_products(
        self, uploads: Uploads, encoding: Encoding, vectors: NDArray[np.float32], sigmas: Floats
    ) -> Fractions:
        """Each message's products with the `vectors`, client by client. `sigmas` has each client's noise."""
        totals = np.zeros((len(uploads), LINEAR_PRIMES, len(vectors)), np.int64)
        for chunk, inside in chunks_of(range(encoding.size)):
            plain = np.zeros((len(vectors), N))
            plain[:, inside] = shares.integer_vectors(vectors[:, chunk * N :][:, :N])
            # ⟨vector, c₁·s⟩ = ⟨vector·s(X⁻¹), c₁⟩, so the key is applied once for all clients.
            keyed = ring.coefficients(ring.spectrum(plain) * self._secret.conj()).astype(float)
            for total, upload in zip(totals, uploads.values(), strict=True):
                first, second = ring.centred(load(upload[chunk], LINEAR_PRIMES))
                total += _products(second, keyed)
                if self._first:
                    total += _products(first, plain)
        pairs = zip(ring.reduce(totals), sigmas.tolist(), strict=True)
        return np.concatenate([shares.flooded(total, encoding, sigma) for total, sigma in pairs])

    def of_shuffled(
        self, uploads: Uploads, encoding: Encoding, weights: Ints, round_number: int, chunk: int
    ) -> Fractions:
        """One chunk of each weighted message, of shape (clients, coordinates), with each column shuffled."""
        count, rows = min(encoding.size - chunk * N, N), []
        for upload, weight in zip(uploads.values(), weights.tolist(), strict=True):
            exact = self._partial(load(upload[chunk], LINEAR_PRIMES))[:, :count]
            weighted = ring.reduce(exact * ring.constant(weight, LINEAR_PRIMES))
            rows.append(
                shares.flooded(weighted, encoding, shares.LINEAR_FLOODING * max(weight / FACTOR_UNIT, 1))
            )
        return np.take_along_axis(np.array(rows), self.order(round_number, chunk, len(rows), count), axis=0)

    def order(self, round_number: int, chunk: int, clients: int, coordinates: int) -> Ints:
        """For each place of `of_shuffled`, the client whose value it holds. All holders have the same."""
        random = SecureRandom(digest_of(self._shuffle_secret, round_number.to_bytes(8), chunk.to_bytes(8)))
        return random.permutations(clients, coordinates)

    def of_tests(self, tests: Residues, encoding: Encoding, sigma: float) -> Fractions:
        """The constant coefficients of `tests` times the secret. They must be checked before this leaves."""
        return shares.flooded(ring.multiply_ternary(tests, self._secret)[:, :, 0].T, encoding, sigma)

    def of_inner_products(
        self, uploads: Uploads, encoding: Encoding, pairs: Sequence[tuple[str, str]]
    ) -> bytes:
        """⟨message, message⟩ for each of the `pairs` of clients."""
        exact: dict[tuple[str, str], Residues] = {}
        for batch in _batches(list(uploads), pairs):
            exact |= dict(zip(batch, self._twice_inner_products(uploads, encoding, batch), strict=True))
        return shares.flooded_inner_products(np.concatenate([exact[pair] for pair in pairs], 1), encoding)

    def _twice_inner_products(
        self, uploads: Uploads, encoding: Encoding, pairs: Sequence[tuple[str, str]]
    ) -> Iterator[Residues]:
        """⟨c₀ + c₁·s, d₀ + d₁·s⟩ = ⟨c₀, d₀⟩ + ⟨c₀, d₁·s⟩ + ⟨c₁·s, d₀⟩ + ⟨c₁(X⁻¹)·d₁, s·s(X⁻¹)⟩."""
        linear = np.zeros((len(pairs), len(PRIMES), 1), np.int64)
        correlations = [ring.Correlation(len(PRIMES)) for _ in pairs]
        for chunk in range(encoding.chunks):
            firsts, seconds, partials = {}, {}, {}
            for name in set(itertools.chain(*pairs)):
                firsts[name], second = load(uploads[name][chunk])
                low, high = seconds[name] = ring.limb_spectra(second)
                keyed = ring.coefficients((low + 2**15 * high) * self._secret)
                partials[name] = ring.reduce(2 * keyed + self._first * firsts[name])
            for total, correlation, (i, j) in zip(linear, correlations, pairs, strict=True):
                cross = ring.dot(firsts[i], partials[j])
                total += cross + (cross if i == j else ring.dot(partials[i], firsts[j]))
                correlation.add(seconds[i], seconds[j])
        for total, correlation in zip(linear, correlations, strict=True):
            yield ring.reduce(total + 2 * self._times_square(correlation.total()))

    def _times_square(self, x: Residues) -> Ints:
        """A share of ⟨x, s·s(X⁻¹)⟩. Digit by digit, or x would blow up the errors in `square`."""
        total = np.zeros((len(PRIMES), 1), np.int64)
        for digit, square in zip(DIGITS, self._square, strict=True):
            modulus = math.prod(PRIMES[at] for at in digit)
            # By the Chinese remainder theorem, the digit is Σ term × cofactor over its primes.
            for at in digit:
                cofactor = modulus // PRIMES[at]
                term = x[at] * pow(cofactor, -1, PRIMES[at]) % PRIMES[at]
                total += ring.reduce(ring.dot(term, square) * ring.constant(cofactor))
        return total

    def _partial(self, ciphertext: Residues) -> Residues:
        return ring.multiply_ternary(ciphertext[1], self._secret) + self._first * ciphertext[0]


def _products(x: Ints, vectors: Floats) -> Residues:
    """A limb has a norm of about 2²⁰, and a vector one of about 2³¹, so floats add these up exactly."""
    parts = (ring.limbs(x).astype(float).reshape(-1, N) @ vectors.T).astype(np.int64)
    return ring.reduce(ring.join_limbs(ring.reduce(parts.reshape(2, len(x), -1))))


def _batches(names: list[str], pairs: Sequence[tuple[str, str]]) -> list[list[tuple[str, str]]]:
    group = {name: at // _GROUP for at, name in enumerate(names)}
    batches: dict[tuple[int, int], list[tuple[str, str]]] = {}
    for first, second in pairs:
        batches.setdefault((group[first], group[second]), []).append((first, second))
    return list(batches.values())
