"""Ciphertexts that are cut down to the few coefficients that are to be decrypted.

Coefficient k of c₀ + c₁·s depends on all of c₁, but on coefficient k of c₀ alone. Leaving out the rest of c₀
halves the ciphertext, and hides the other coefficients exactly as a uniform mask would.
"""

from dataclasses import dataclass

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_crypto.ckks import wire
from fedveil_crypto.ckks.scheme import Ciphertext, Ckks, Context, Residues

SCALE = 2.0**37
"""Under a first prime of 58 bits, this leaves room for twice the largest norm that is admitted."""


@dataclass(frozen=True)
class Shortened:
    """The `leading` coefficients of c₀ and all those of c₁, the `second` polynomial, modulo `prime`."""

    leading: Residues
    second: Residues
    prime: int

    @classmethod
    def of(cls, ckks: Ckks, ciphertext: Ciphertext, count: int) -> "Shortened":
        """Re-randomise a ciphertext that has one prime left, and keep its first `count` coefficients."""
        zero = ckks.encrypt_directly(0.0, ckks.depth(ciphertext), ciphertext.scale)
        (first,), (second,) = ckks.coefficients(ckks.add(ciphertext, zero))
        return cls(first[:count].copy(), second.copy(), ckks.primes[0])

    @classmethod
    def from_bytes(cls, context: Context, content: bytes, count: int) -> "Shortened":
        if len(content) != 8 * (count + context.parameters.degree):
            raise wire.Malformed("wrong length for a shortened ciphertext")
        words = np.frombuffer(content, "<u8")
        return cls(words[:count], words[count:], context.primes[0])

    def __bytes__(self) -> bytes:
        return np.concatenate([self.leading, self.second]).astype("<u8").tobytes()

    def __add__(self, other: "Shortened") -> "Shortened":
        prime = np.uint64(self.prime)
        return Shortened(
            (self.leading + other.leading) % prime, (self.second + other.second) % prime, self.prime
        )

    def plus(self, values: Floats) -> "Shortened":
        """Add a plaintext number to each of the leading coefficients."""
        scaled = (np.round(values * SCALE).astype(np.int64) % self.prime).astype(np.uint64)
        return self + Shortened(scaled, np.zeros_like(self.second), self.prime)

    def padded(self, context: Context) -> Ciphertext:
        """A whole ciphertext whose plaintext has the same leading coefficients, and noise for the others."""
        first = np.pad(self.leading, (0, len(self.second) - len(self.leading)))
        return context.ciphertext(np.array([[first], [self.second]]), SCALE, ntt=False)
