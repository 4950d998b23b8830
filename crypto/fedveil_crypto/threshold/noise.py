"""Secrets, errors, and the wide noise that floods a share."""

import math

import numpy as np

from fedveil_core.arrays import Ints
from fedveil_crypto.randomness import SecureRandom
from fedveil_crypto.threshold import ring
from fedveil_crypto.threshold.ring import N, Residues

TERNARY_SIGMA = math.sqrt(2 / 3)
ERROR_SIGMA = 3.2

_RESOLVED_BITS = 26
"""Up to this width, rounding a floating-point Gaussian gives each integer its probability."""
_DIGIT_BITS = 30


def ternary(random: SecureRandom, count: int = 1) -> Ints:
    return random.integers(3, count * N).reshape(count, N)


def errors(random: SecureRandom, count: int = 1) -> Ints:
    return gaussian(random, ERROR_SIGMA, count * N).reshape(count, N)


def gaussian(random: SecureRandom, sigma: float, count: int) -> Ints:
    """Rounded Gaussians, for a `sigma` of up to 2⁴⁶."""
    values = np.rint(sigma * random.normal_pairs(count)).astype(np.int64)
    if sigma > 2**_RESOLVED_BITS:
        # A far narrower one evens out the low bits, and changes the width by next to nothing.
        values += gaussian(random, sigma * 2.0**-24, count)
    return values


def flooding(sigma: float, count: int, primes: int) -> Residues:
    """Noise of any width, of shape (primes, count): a Gaussian in its top 26 bits, and uniform below."""
    random, low_bits = SecureRandom(), max(math.ceil(math.log2(sigma)) - _RESOLVED_BITS, 0)
    noise = ring.lift(gaussian(random, sigma / 2.0**low_bits, count), primes)
    while low_bits:
        bits = min(low_bits, _DIGIT_BITS)
        noise = ring.reduce((noise << bits) + random.integers(1 << bits, count))
        low_bits -= bits
    return noise
