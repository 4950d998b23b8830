"""How an update lies in the coefficients of its ciphertexts, and at what scale."""

import math
from dataclasses import dataclass

import numpy as np

from fedveil_core.arrays import Floats, Ints
from fedveil_crypto.threshold.noise import ERROR_SIGMA, TERNARY_SIGMA
from fedveil_crypto.threshold.ring import N

UNIT = 1 << 30
"""The norm of every message."""
_SPARE = 16
"""Coefficients after the update, which make up any shortfall of the squared norm, and are never opened."""
_MOST_CHUNKS = 256
MOST_PARAMETERS = _MOST_CHUNKS * N - _SPARE
"""Up to here, over 30 bits of flooding fit even beside the largest secrets that the proofs admit."""
SHORTEST, LONGEST = 1e-100, 1e6
"""A declared norm is zero or within these, so that no product with a weight underflows or overflows."""


@dataclass(frozen=True)
class Encoding:
    """`size` is the length of an update, of which the predictor comes first and the generator last."""

    size: int
    predictor_size: int

    @property
    def chunks(self) -> int:
        return math.ceil((self.size + _SPARE) / N)

    @property
    def parts(self) -> list[range]:
        """The coordinates of the predictor and of the generator, which may have different weights."""
        return [range(self.predictor_size), range(self.predictor_size, self.size)]

    @property
    def gain(self) -> int:
        """What lifts a message above the errors. If it were larger, a proven upload's norm could wrap."""
        return 1 << 134 - (self.chunks - 1).bit_length()

    @property
    def scale(self) -> int:
        """The norm of what an upload decrypts to."""
        return self.gain * UNIT

    @property
    def secret_norms(self) -> list[float]:
        """For the proof, of v, e₀, e₁ and m. The first three are random, and m may be the worst case."""
        root = math.sqrt(self.chunks)
        random = [sigma * math.sqrt(N) * root for sigma in (TERNARY_SIGMA, ERROR_SIGMA, ERROR_SIGMA)]
        return [*random, UNIT * root]

    def chunked(self, values: Ints) -> Ints:
        """From shape (..., size) to (..., chunks, N), with zeros at the end."""
        padding = [(0, 0)] * (values.ndim - 1) + [(0, self.chunks * N - values.shape[-1])]
        return np.pad(values, padding).reshape(*values.shape[:-1], self.chunks, N)

    def encode(self, update: Floats, bound: float | None = None) -> tuple[Ints, float]:
        """Return the message, of shape (chunks, N), and the norm to declare with it.

        With a `bound`, a longer update is clipped to it, and the declared norm is that bound in any case.
        The message's squared norm is then exactly UNIT², so that it tells nothing about the update.
        """
        norm = float(np.linalg.norm(update))
        if bound is None and norm >= SHORTEST:
            return self.chunked(np.rint(update * (UNIT / norm)).astype(np.int64)), norm
        # The cast rounds toward zero, and the last factor outweighs the rounding error in the norm.
        factor = 0.0 if bound is None else UNIT / max(norm, bound) * (1 - 2.0**-36)
        values = (update * factor).astype(np.int64)
        spare, left = [], UNIT**2 - int(values @ values)
        while left:
            spare.append(math.isqrt(left))
            left -= spare[-1] ** 2
        return self.chunked(np.concatenate([values, np.array(spare, np.int64)])), bound or 0.0

    @property
    def rounding(self) -> float:
        """The most by which rounding adds to the distance between two messages, relative to their norm."""
        return 2 * math.sqrt(self.size) / UNIT
