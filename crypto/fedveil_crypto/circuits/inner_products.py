"""Inner products of encrypted updates with plaintext vectors, at the cost of one level.

The constant coefficient of a polynomial is the mean of the real parts of its slots. So one product with a
plaintext leaves an inner product in that coefficient, and no rotation is needed to add up the slots. Several
such ciphertexts are then merged into one (Chen, Dai, Kim and Song, 2021), of which only the wanted
coefficients are kept.
"""

from collections.abc import Sequence

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_crypto.ckks.packing import Layout
from fedveil_crypto.ckks.scheme import Ciphertext, Ckks, Plaintext
from fedveil_crypto.ckks.shortened import SCALE, Shortened
from fedveil_crypto.protocol.admission import Ciphertexts, load_admitted


class ProductCircuit:
    """One ciphertext takes `merged` products; see `KeyPlan.merged`. Works on admitted uploads alone."""

    def __init__(self, ckks: Ckks, merged: int) -> None:
        self._ckks, self._merged, self._depth = ckks, merged, ckks.opening_depth
        # A cache around a method would refer back to this object, and so keep replaced keys in memory.
        self._monomials: dict[int, Plaintext] = {}
        # An admitted upload is at twice the scale. Merging multiplies by `merged`, and a mean divides.
        gain = 2 * ckks.parameters.scale * merged / ckks.slots
        self._scale = SCALE * ckks.dropped_prime(self._depth) / gain

    def products(
        self, layout: Layout, uploads: Sequence[Ciphertexts], vectors: Floats
    ) -> list[list[Shortened]]:
        """For each upload, its products with `vectors`, of shape (count, parameters) and norms up to 1.

        The vectors are encoded once for all the uploads. The results for the spans of an upload add up.
        """
        ckks = self._ckks
        # For slots z and v that each hold two parameters, Re(z·v̄) is their inner product.
        factors = [
            [ckks.encode_factor(chunk, self._depth, self._scale) for chunk in layout.pack(vector).conj()]
            for vector in vectors
        ]
        return [self._shorten(self._totals(upload, factors)) for upload in uploads]

    def _totals(self, upload: Ciphertexts, factors: Sequence[Sequence[Plaintext | None]]) -> list[Ciphertext]:
        ckks = self._ckks
        totals: list[Ciphertext | None] = [None] * len(factors)
        for chunk, content in enumerate(upload):
            update = load_admitted(ckks, content, self._depth)
            for at, vector in enumerate(factors):
                totals[at] = ckks.add_inplace(totals[at], ckks.multiply_plain(update, vector[chunk]))
        scale = 2 * ckks.parameters.scale * self._scale
        return [
            ckks.rescale(ckks.encrypt(0.0, self._depth, scale) if each is None else each) for each in totals
        ]

    def _shorten(self, totals: Sequence[Ciphertext]) -> list[Shortened]:
        groups = (totals[start : start + self._merged] for start in range(0, len(totals), self._merged))
        return [Shortened.of(self._ckks, self._merge(group, 1), len(group)) for group in groups]

    def _merge(self, terms: Sequence[Ciphertext], step: int) -> Ciphertext:
        """Put the constant coefficient of terms[j], times `merged / step`, into coefficient j × `step`."""
        ckks = self._ckks
        if step == self._merged:
            return terms[0]
        even = self._merge(terms[::2], 2 * step)
        if len(terms) == 1:
            return ckks.add(even, even)
        odd = ckks.multiply_plain(self._merge(terms[1::2], 2 * step), self._monomial(step))
        # This rotation keeps the coefficients at even multiples of `step`, and negates those at odd ones.
        return ckks.add(ckks.add(even, odd), ckks.rotate(ckks.subtract(even, odd), ckks.slots // (2 * step)))

    def _monomial(self, power: int) -> Plaintext:
        if power not in self._monomials:
            coefficients = (np.arange(self._ckks.parameters.degree) == power).astype(np.int64)
            self._monomials[power] = self._ckks.encode_integers(coefficients, self._depth + 1, 1.0)
        return self._monomials[power]
