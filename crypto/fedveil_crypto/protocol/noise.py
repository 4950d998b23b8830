"""The sizes of messages, vectors and weights, and of the noise on each answer.

docs/security/protocol.md argues why they suffice. Sizes are in units of one integer coefficient.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedveil_core.arrays import Floats, Ints
from fedveil_crypto import ring
from fedveil_crypto.randomness import SecureRandom
from fedveil_crypto.ring import N, Q, Residues

LONGEST_MESSAGE = 3 * 2**27
VECTOR_NORM = 2 * LONGEST_MESSAGE
TOTAL_WEIGHT = 2**30
"""With these three, a product, twice a pair's product, and a sum all stay under q/2."""

ERROR_VARIANCE = 64 + 10.5
"""Of an upload's error, which is `small_noise` and SEAL's own."""
HINT_FACTOR = 10
"""Noise is so many times as wide as the factor by which an upload's error enters an answer."""
TAIL = 8.6
"""In standard deviations. A Gaussian goes further with a probability under 2⁻⁵⁶."""
PRODUCT_BITS, SUM_BITS = 24, 32
"""An answer keeps so many of its 60 bits."""

_LONGEST_BALLOT = 2**34
_RANGE_FACTOR, _NORM_FACTOR = 8000, 64
_PROJECTION = 40
"""In message norms. No honest projection is larger, except with probability 2⁻¹⁰⁰."""
_RANGE_SENSITIVITY, _NORM_SENSITIVITY = 800, 400
"""In message norms: how far another message moves all projections together, and the squared norm."""


@dataclass(frozen=True)
class Scales:
    """What follows from the number of `chunks` and of `holders`, and the most `answers` about one key.

    Attributes:
        privacy: The noise multiplier that differential privacy asks of each of admission's two releases.
        linear: Whether products and sums are taken, which limits the norm.
    """

    chunks: int
    holders: int
    answers: int
    privacy: float
    linear: bool

    @cached_property
    def norm(self) -> int:
        """L, the norm of every message: so small that no squared norm that passes the range test wraps."""
        most = int(math.sqrt(Q / 2 / (self.chunks * N)) / (4 * self._threshold_factor))
        # Three bits are kept, so that parties agree whose accountants differ a little.
        dropped = most.bit_length() - 3
        return min(most >> dropped << dropped, LONGEST_MESSAGE if self.linear else _LONGEST_BALLOT)

    @property
    def rounding(self) -> float:
        """The most by which rounding to integers moves a message."""
        return math.sqrt(self.chunks * N) / 2

    @property
    def gain(self) -> float:
        """The length to which an update is scaled, so that it is not longer than L once it is rounded."""
        return self.norm - self.rounding - 1

    @property
    def range_sigma(self) -> float:
        return self._range_factor * self.norm

    @property
    def range_threshold(self) -> float:
        """T."""
        return self._threshold_factor * self.norm

    @property
    def norm_sigma(self) -> float:
        return max(_NORM_FACTOR, _NORM_SENSITIVITY * self.privacy) * self.norm

    @property
    def expected_square(self) -> float:
        return self.norm**2 + ERROR_VARIANCE * self.chunks * N

    @property
    def square_tolerance(self) -> float:
        """For the noise of the holders and the server. The error's own part is less than one more."""
        return TAIL * math.sqrt(self.holders + 2) * self.norm_sigma

    @property
    def excess(self) -> float:
        """By how much an admitted message may be longer than its signed norm says."""
        return math.sqrt(self.expected_square + 2 * self.square_tolerance) - self.gain

    @property
    def product_sigma(self) -> float:
        return HINT_FACTOR * VECTOR_NORM * math.sqrt(self.answers)

    @property
    def product_error(self) -> float:
        """The most by which the holders' noise and rounding move a product."""
        return TAIL * math.sqrt(self.holders) * self.product_sigma + self.holders * 2.0 ** (59 - PRODUCT_BITS)

    @property
    def _range_factor(self) -> float:
        return max(_RANGE_FACTOR, _RANGE_SENSITIVITY * self.privacy)

    @property
    def _threshold_factor(self) -> float:
        return TAIL * math.sqrt(self.holders + 1) * self._range_factor + _PROJECTION


def shuffle_weights(norms: Floats) -> Ints:
    """Integers in proportion to the signed `norms`, which bring shuffled messages to a common scale."""
    # Beside a huge norm, no update may round to zero, or it would give the others no cover.
    return np.maximum(np.rint(norms / (norms.max() or 1) * TOTAL_WEIGHT), norms > 0).astype(np.int64)


def gaussian(sigma: float | Floats, *shape: int) -> Ints:
    """Rounded to integers."""
    return np.rint(sigma * SecureRandom().normal_pairs(math.prod(shape)).reshape(shape)).astype(np.int64)


def small_noise(*shape: int) -> Ints:
    """A centred binomial, as SEAL's own errors are, with σ = 8."""
    ones = np.bitwise_count(SecureRandom().words(4, *shape)).sum(axis=0, dtype=np.int16)
    return ones.astype(np.int64) - 128


def shortened(share: Residues, sigma: float | Floats, bits: int) -> bytes:
    """The leading `bits` of each value, after noise."""
    noisy = ring.add(share, ring.residues(gaussian(sigma, *share.shape)))
    return (noisy >> np.uint64(60 - bits)).astype("<u4").tobytes()


def lengthened(leading: NDArray[np.uint32], bits: int) -> Residues:
    """The middle of the values that have these leading bits."""
    middle = (2 * leading.astype(np.uint64) + np.uint64(1)) << np.uint64(59 - bits)
    return middle % np.uint64(ring.PRIME)
