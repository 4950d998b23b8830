"""The quadratic P(λ) = ‖λz + a·b‖² = n·λ² + g·λ + h, by which a client proves that ‖z‖² = n.

The client shares n, g and h, and the uniform pad b. For a λ that it could not foresee, the holders open
y = λs + b and P(λ). As λz + a·b = λc + a·y, the server can check P(λ) without learning anything.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedveil_crypto import ring
from fedveil_crypto.ring import PRIMES, Q, Residues


@dataclass(frozen=True)
class Moments:
    """All that a squared norm needs of a ciphertext c, or of some of its chunks.

    Attributes:
        square: ‖c‖² modulo Q.
        digest: The conjugate of u = Σ āⱼcⱼ, of shape (primes, N).
    """

    square: int
    digest: Residues

    @classmethod
    def of(cls, a: Sequence[Residues], c: Sequence[Residues]) -> "Moments":
        """Both have the chunks' residues for each prime."""
        squares, digests = [], []
        for own_a, own_c, prime in zip(a, c, PRIMES, strict=True):
            conjugate = ring.conjugate(own_c)
            squares.append(ring.inner_product(conjugate, own_c, prime))
            digests.append(ring.sum_of_products(own_a, conjugate, prime))
        return cls(ring.join(squares), np.array(digests))

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.square + other.square, ring.add_fully(self.digest, other.digest))

    def squared_norm(self, point: int, y: Residues, gram: Residues) -> int:
        """‖point·c + a·y‖² modulo Q. `gram` is G."""
        cross, masks = [], []
        for u, own_y, own_gram, prime in zip(self.digest, y, gram, PRIMES, strict=True):
            cross.append(ring.inner_product(u, own_y, prime))
            weighted = ring.multiply(own_gram, own_y, prime)
            masks.append(ring.inner_product(ring.conjugate(own_y), weighted, prime))
        return (point**2 * self.square + 2 * point * ring.join(cross) + ring.join(masks)) % Q

    def quadratic(self, key: Residues, pad: Residues, gram: Residues) -> list[int]:
        """n, g and h."""
        n, h = self.squared_norm(1, key, gram), self.squared_norm(0, pad, gram)
        return [n, (self.squared_norm(1, ring.add_fully(key, pad), gram) - n - h) % Q, h]
