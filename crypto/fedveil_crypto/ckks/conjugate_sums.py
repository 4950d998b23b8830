"""Sums over many ciphertexts z of z·a + z̄·b, for plaintexts a and b, and of the squared modulus z·z̄.

Conjugating a ciphertext takes a key switch, which costs as much as a dozen products with plaintexts. For
more than a few ciphertexts it pays to *defer* that, and to conjugate only the finished sums.
"""

from collections.abc import Sequence

import numpy as np

from fedveil_crypto.ckks.scheme import Ciphertext, Ckks, Residues, Values

_WORTH_DEFERRING = 4


class ConjugateSums:
    """Takes `terms` fresh ciphertexts, and keeps `count` linear sums. Factors are encoded at `scale`."""

    def __init__(self, ckks: Ckks, count: int, scale: float, terms: int) -> None:
        self._ckks, self._scale, self._defers = ckks, scale, terms >= _WORTH_DEFERRING
        # Each is a sum as it stands, and a sum that still has to be conjugated.
        self._linear: list[list[Ciphertext | None]] = [[None, None] for _ in range(count)]
        self._square: list[Ciphertext | None] = [None, None]

    def add(self, z: Ciphertext, residues: Residues, factors: Sequence[tuple[Values, Values]]) -> None:
        """`residues` are the two polynomials of `z`, and `factors` has a and b for each of the sums."""
        ckks = self._ckks
        conjugate = None if self._defers else ckks.conjugate(z)
        for sums, (a, b) in zip(self._linear, factors, strict=True):
            sums[0] = self._add_product(sums[0], z, a)
            if self._defers:
                sums[1] = self._add_product(sums[1], z, b.conj())
            else:
                sums[0] = self._add_product(sums[0], conjugate, b)
        if not self._defers:
            self._square[0] = ckks.add_inplace(self._square[0], ckks.multiply(z, conjugate))
            return
        # With z = c₀ + c₁·s, z·z̄ = z·c̄₀ + s̄·(z·c̄₁). Both c̄₀ and c̄₁ are public, and so serve as plaintexts.
        # In SEAL's NTT form, conjugating a polynomial reverses its values.
        for at, polynomial in enumerate(residues):
            product = ckks.multiply_plain(z, ckks.plaintext(polynomial[:, ::-1], z.scale))
            self._square[at] = ckks.add_inplace(self._square[at], product)

    def linear(self) -> list[Ciphertext | None]:
        """Each Σ z·a + z̄·b; None for one whose factors were all zero."""
        ckks = self._ckks
        return [ckks.add(done, None if rest is None else ckks.conjugate(rest)) for done, rest in self._linear]

    def square(self) -> Ciphertext:
        """Σ z·z̄, which may still need relinearising."""
        ckks, (done, rest) = self._ckks, self._square
        if rest is None:
            return done
        # The pair (0, 1) decrypts to the secret key s, and s̄·rest is the conjugate of s times that of rest.
        polynomials = np.zeros((2, len(ckks.primes), ckks.parameters.degree), np.uint64)
        polynomials[1] = 1
        product = ckks.multiply(ckks.conjugate(rest), ckks.ciphertext(polynomials, 1.0))
        return ckks.add(done, ckks.conjugate(ckks.relinearise(product)))

    def _add_product(self, total: Ciphertext | None, z: Ciphertext, values: Values) -> Ciphertext | None:
        ckks = self._ckks
        return ckks.add_inplace(total, ckks.multiply_plain(z, ckks.encode_factor(values, 0, self._scale)))
