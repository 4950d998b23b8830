"""The server's side: what it computes on ciphertexts, with no key.

Each job takes the same chunks of a few uploads, as bytes, so any thread or process can do it. Its results add
up over the chunks. Unless a job takes whole spans, it is given only the residues modulo the first prime.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import SupportsBytes

import numpy as np

from fedveil_core.arrays import Floats, Ints
from fedveil_crypto import ring
from fedveil_crypto.protocol import common
from fedveil_crypto.protocol.chunks import Chunks, unpack, unpack_first
from fedveil_crypto.protocol.common import ROWS, RangeRows
from fedveil_crypto.protocol.noise import Scales, gaussian
from fedveil_crypto.protocol.norm_proof import Moments
from fedveil_crypto.protocol.upload import chunk_digests
from fedveil_crypto.ring import PRIMES, N, Residues

Stored = Sequence[SupportsBytes]

_VECTORS = 8
"""So many share one pass over the ciphertexts, which is bound by the speed of memory."""


@dataclass(frozen=True)
class Examined:
    """What admission needs of one upload: its `projections` ⟨r, c⟩, of shape (primes, ROWS), and more."""

    projections: Residues
    moments: Moments
    digests: bytes

    def __add__(self, later: "Examined") -> "Examined":
        projections = ring.add_fully(self.projections, later.projections)
        return Examined(projections, self.moments + later.moments, self.digests + later.digests)

    def failure(self, answer: Residues, point: int, gram: Residues, scales: Scales) -> str | None:
        """Which check fails, given the sum of the holders' `answer`s, of shape (primes, ADMISSION_WORDS).

        The server adds noise too. A holder could otherwise shift its share to the edge of a check, and read
        one bit about the update from the verdict.
        """
        y, projections, (value, square) = answer[:, :N], answer[:, N:-2], map(ring.join, answer[:, -2:].T)
        opened = map(ring.join, ring.add_fully(self.projections, projections).T)
        noise = gaussian(scales.range_sigma, ROWS).tolist()
        if any(abs(each + own) > scales.range_threshold for each, own in zip(opened, noise, strict=True)):
            return "range"
        if ring.centred(self.moments.squared_norm(point, y, gram)) != value:
            return "proof"
        off = square + int(gaussian(scales.norm_sigma, 1)[0]) - scales.expected_square
        return "declared norm" if abs(off) > scales.square_tolerance else None


def examine(identity: bytes, rows: RangeRows, span: range, uploads: Stored, hashed: bool) -> list[Examined]:
    """Takes whole spans."""
    a, results = [common.polynomials(identity, span, prime) for prime in PRIMES], []
    for content in map(bytes, uploads):
        c = unpack(content)
        projections = [
            ring.row_products(rows.conjugates(prime), rows.fold(span, own, prime), prime)
            for own, prime in zip(c, PRIMES, strict=True)
        ]
        digests = chunk_digests(content, len(span)) if hashed else b""
        results.append(Examined(np.array(projections), Moments.of(a, c), digests))
    return results


def grams(identity: bytes, span: range) -> Residues:
    """The span's part of G, for each prime."""
    return np.array([common.gram(common.polynomials(identity, span, prime), prime) for prime in PRIMES])


def rounded(values: Floats, factor: float) -> Ints:
    return np.rint(values * np.float64(factor)).astype(np.int64)


def products(
    identity: bytes, chunks: Chunks, span: range, uploads: Stored, vectors: Floats, factors: Floats
) -> Residues:
    """For each vector v: the conjugate of Σ āⱼvⱼ, and then ⟨v, c⟩ for each upload.

    `vectors` has the span's coordinates, which are multiplied by the `factors` and rounded.

    Returns:
        Shape (vectors, N + uploads).
    """
    a, c = common.polynomials(identity, span), np.array(list(map(unpack_first, uploads)))
    results = []
    for start in range(0, len(vectors), _VECTORS):
        scaled = map(rounded, vectors[start : start + _VECTORS], factors[start:])
        v = np.array([ring.conjugate(ring.transform(chunks.place(each, span))) for each in scaled])
        questions = [ring.sum_of_products(a, each) for each in v]
        results.append(np.hstack([questions, ring.inner_products(v, c)]))
    return np.concatenate(results)


def pair_products(left: Stored, right: Stored) -> Residues:
    """⟨c, c′⟩ for each upload on the left and each on the right."""
    first, second = (np.array(list(map(unpack_first, side))) for side in (left, right))
    return ring.inner_products(ring.conjugate(first), second)


def weighted_sum(uploads: Stored, weights: Sequence[int]) -> Residues:
    """The coefficients of Σ weight × c."""
    return ring.coefficients(ring.combine(np.array(list(map(unpack_first, uploads))), weights))
