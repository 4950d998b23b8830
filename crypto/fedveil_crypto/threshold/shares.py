"""Decryption shares: how wide their flooding is, how they travel, and how they add up to a result.

A share of a linear result is a fraction of its modulus, in 64 bits, so that adding shares needs no large
integers. A share of an inner product of two uploads is a whole number modulo Q.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedveil_core.arrays import Floats, Ints
from fedveil_crypto.ckks.wire import Malformed
from fedveil_crypto.threshold import noise, ring
from fedveil_crypto.threshold.encoding import Encoding
from fedveil_crypto.threshold.ring import PRIMES, Q, Residues

LINEAR_FLOODING = 2.0**-28
QUADRATIC_FLOODING = 2.0**-24
"""Standard deviations, for messages of norm 1: times unit weights or a unit vector, or times each other."""
FACTOR_UNIT = 1 << 24
"""What 1 is in the integer weights and vectors by which ciphertexts are multiplied."""
LINEAR_PRIMES = 7
"""So many hold a linear result of up to 2¹⁷ units."""
COFACTOR = 4
"""The proofs allow a client's and a holder's secrets to be halves modulo Q. This clears both."""

Fractions = NDArray[np.uint64]

_LINEAR_MODULUS = math.prod(PRIMES[:LINEAR_PRIMES])
_COLUMN = np.array(PRIMES[:LINEAR_PRIMES])[:, None]
_INVERSES = np.array([[pow(_LINEAR_MODULUS // q, -1, q)] for q in PRIMES[:LINEAR_PRIMES]])
_WHOLE = np.array([[2**64 // q] for q in PRIMES[:LINEAR_PRIMES]], np.uint64)
_REST = np.array([[2**64 % q] for q in PRIMES[:LINEAR_PRIMES]])
_INTEGER_BYTES = (Q.bit_length() + 7) // 8


def flooded(exact: Residues, encoding: Encoding, sigma: float) -> Fractions:
    """Add noise of `sigma` units to an exact share of shape (LINEAR_PRIMES, count), and then round it."""
    noisy = COFACTOR * exact + noise.flooding(sigma * _unit(encoding), exact.shape[-1], LINEAR_PRIMES)
    return fractions(noisy)


def fractions(x: Ints) -> Fractions:
    """x / modulus, in steps of 2⁻⁶⁴, by the Chinese remainder theorem. Sums wrap around, as x does."""
    terms = ring.reduce(ring.reduce(x) * _INVERSES)
    return (terms.astype(np.uint64) * _WHOLE + (terms * _REST // _COLUMN).astype(np.uint64)).sum(axis=0)


def add_shares(shares: Sequence[bytes], count: int) -> Fractions:
    if any(len(share) != 8 * count for share in shares):
        raise Malformed(f"a share does not hold {count} numbers")
    return np.sum([np.frombuffer(share, "<u8") for share in shares], axis=0, dtype=np.uint64)


def to_units(total: Fractions, encoding: Encoding) -> Floats:
    """The result for which a sum of all holders' shares stands."""
    return total.view(np.int64) * (_LINEAR_MODULUS / 2**64 / _unit(encoding))


def flooded_inner_products(exact: Residues, encoding: Encoding) -> bytes:
    """`exact` has shape (primes, count), and is a share of twice the inner products."""
    sigma = QUADRATIC_FLOODING * (COFACTOR * encoding.scale) ** 2
    noisy = ring.reduce(COFACTOR**2 // 2 * exact + noise.flooding(sigma, exact.shape[-1], len(PRIMES)))
    return b"".join(ring.to_integer(column).to_bytes(_INTEGER_BYTES, "little") for column in noisy.T)


def add_inner_products(shares: Sequence[bytes], count: int, encoding: Encoding) -> Floats:
    """The inner products of messages of norm 1, from all holders' shares."""
    if any(len(share) != _INTEGER_BYTES * count for share in shares):
        raise Malformed(f"a share does not hold {count} numbers")
    totals = (
        sum(int.from_bytes(share[start : start + _INTEGER_BYTES], "little") for share in shares)
        for start in range(0, _INTEGER_BYTES * count, _INTEGER_BYTES)
    )
    return np.array([((total + Q // 2) % Q - Q // 2) / (COFACTOR * encoding.scale) ** 2 for total in totals])


def integer_weights(contributions: Floats) -> Ints:
    """Weights times norms, scaled to a norm of FACTOR_UNIT."""
    scaled = contributions / (contributions.max() or 1)
    return np.rint(scaled * (FACTOR_UNIT / (np.linalg.norm(scaled) or 1))).astype(np.int64)


def integer_vectors(vectors: NDArray[np.float32]) -> Ints:
    """Scaling by a power of two is exact, so every party gets the same integers."""
    return np.rint(vectors * FACTOR_UNIT).astype(np.int64)


def statistic_weights(norms: Floats) -> tuple[Ints, float]:
    """The factors that bring messages back to one scale, and the norm that is one unit on it.

    That follows the median, so that one long update costs the others no precision. An update of over 2¹⁶
    times as much would not fit, and enters shortened.
    """
    unit = max(float(np.sort(norms)[(len(norms) - 1) // 2]), 1e-3)
    return np.rint(np.minimum(norms / unit, 2.0**16) * FACTOR_UNIT).astype(np.int64), unit


def _unit(encoding: Encoding) -> float:
    return float(COFACTOR * encoding.scale * FACTOR_UNIT)
