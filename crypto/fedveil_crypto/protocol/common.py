"""What every party expands from a round's public seeds: the polynomials aⱼ and the rows of the range test."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedveil_crypto import ring
from fedveil_crypto.protocol.announcements import digest
from fedveil_crypto.protocol.chunks import ZEROS, Chunks, as_slice
from fedveil_crypto.protocol.noise import small_noise
from fedveil_crypto.randomness import SecureRandom
from fedveil_crypto.ring import PRIME, PRIMES, N, Residues

ROWS = 112
"""Each lets a forgery through with probability at most ¾."""


def polynomials(identity: bytes, chunks: range, prime: int = PRIME) -> Residues:
    """aⱼ for these chunks, of shape (chunks, N)."""
    return np.array([SecureRandom(digest("a", identity, prime, at)).residues(prime, N) for at in chunks])


def gram(a: Residues, prime: int = PRIME) -> Residues:
    """Some chunks' part of G = Σ āⱼaⱼ, for which ⟨a·x, a·y⟩ = ⟨x, G·y⟩."""
    return ring.sum_of_products(ring.conjugate(a), a, prime)


def blinding(identity: bytes, count: int) -> tuple[Residues, Residues]:
    """Draw `count` vectors t of small noise on the chunks of zeros.

    Returns:
        Each t̄, of shape (count, ZEROS, N), and each Σ aⱼt̄ⱼ. That is an RLWE sample, and so hides whatever it
        is added to.
    """
    noise = ring.conjugate(ring.transform(small_noise(count, ZEROS, N)))
    a = polynomials(identity, range(ZEROS))
    return noise, np.array([ring.sum_of_products(a, each) for each in noise])


@dataclass(frozen=True)
class RangeRows:
    """The rows r = ρ ⊗ τ for uploads of these `chunks`. The `seed` hashes every party's nonce."""

    seed: bytes
    chunks: Chunks

    @classmethod
    def tossed(cls, identity: bytes, nonces: Sequence[bytes], chunks: Chunks) -> "RangeRows":
        return cls(digest("rows", identity, *nonces), chunks)

    def fold(self, span: range, values: Residues, prime: int) -> Residues:
        """For each row, Σ ρⱼ·xⱼ over the polynomials xⱼ of a span."""
        return ring.signed_sums(_expanded(self)[0][:, as_slice(span)], values, prime)

    def conjugates(self, prime: int) -> Residues:
        """Each row's τ̄."""
        return _expanded(self)[1][PRIMES.index(prime)]


@functools.lru_cache(maxsize=1)
def _expanded(rows: RangeRows) -> tuple[NDArray[np.int8], list[Residues]]:
    bits = SecureRandom(rows.seed).residues(4, ROWS * (N + rows.chunks.count)).reshape(ROWS, -1)
    # Half of the signs are zero: with ±1 alone, Q/2 in every coefficient would pass.
    signs = np.array([-1, 0, 0, 1], np.int8)[bits]
    tau = signs[:, :N].astype(np.int64)
    return signs[:, N:], [ring.conjugate(ring.transform(tau, prime)) for prime in PRIMES]
