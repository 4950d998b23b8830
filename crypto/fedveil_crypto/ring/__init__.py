"""Polynomials modulo X^N + 1 and Q, as arrays of residues.

An array's last axis has the N values of a polynomial in SEAL's NTT form, in which products are taken value
by value. If the axis before it is not said to be something else, it has one row for each of the two primes.
A function without a `prime` argument and without that axis works modulo the first prime, q.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedveil_core.arrays import Ints
from fedveil_crypto.ring import kernels
from fedveil_proto.transport.arrays import unpack_array

N = 8192
PRIMES = (2**60 - 2**14 + 1, 2**60 - 98303)
"""The two largest of 60 bits that allow an NTT of this size."""
Q = PRIMES[0] * PRIMES[1]
PRIME = PRIMES[0]

Residues: TypeAlias = NDArray[np.uint64]

_CRT = [Q // prime * pow(Q // prime, -1, prime) for prime in PRIMES]


def transform(coefficients: Ints, prime: int = PRIME) -> Residues:
    """The NTT of each row of N signed integers, which must be smaller than the prime."""
    rows = np.ascontiguousarray(coefficients, np.int64).reshape(-1, N)
    return kernels.forward(rows, _roots(prime, 1), np.uint64(prime)).reshape(coefficients.shape)


def transform_fully(coefficients: Ints) -> Residues:
    """From shape (..., N) to (..., primes, N)."""
    return np.stack([transform(coefficients, prime) for prime in PRIMES], axis=-2)


def coefficients(values: Residues) -> Residues:
    """The inverse of `transform`, from 0 to q − 1."""
    scaling = np.uint64(pow(N, -1, PRIME))
    return kernels.backward(_rows(values), _roots(PRIME, -1), scaling, np.uint64(PRIME)).reshape(values.shape)


def conjugate(values: Residues) -> Residues:
    """x̄ = x(X⁻¹), whose NTT has the same values in reverse."""
    return np.ascontiguousarray(values[..., ::-1])


def multiply(x: Residues, y: Residues, prime: int = PRIME) -> Residues:
    """Row by row. A `y` of one row multiplies every row of `x`."""
    pairs = zip(_rows(x), itertools.cycle(_rows(y)))
    return np.array([sum_of_products(*pair, prime) for pair in pairs]).reshape(x.shape)


def sum_of_products(x: Residues, y: Residues, prime: int = PRIME) -> Residues:
    """Σⱼ xⱼ·yⱼ over the rows of two arrays of shape (rows, N)."""
    return kernels.sum_of_products(_rows(x), _rows(y), np.uint64(prime))


def combine(rows: Residues, factors: Sequence[int], prime: int = PRIME) -> Residues:
    """Σⱼ factorⱼ·rowⱼ, for rows of any shape."""
    flat = np.ascontiguousarray(rows).reshape(len(rows), -1)
    reduced = np.array([[factor % prime] for factor in factors], np.uint64)
    return kernels.sum_of_products(flat, reduced, np.uint64(prime)).reshape(rows.shape[1:])


def signed_sums(signs: NDArray[np.int8], rows: Residues, prime: int = PRIME) -> Residues:
    """`signs @ rows`, for signs of −1, 0 and 1 and rows of shape (count, N)."""
    return kernels.signed_sums(np.ascontiguousarray(signs), _rows(rows), np.uint64(prime))


def inner_products(conjugates: Residues, y: Residues, prime: int = PRIME) -> Residues:
    """⟨xᵢ, yₖ⟩ of the coefficients, for each i and k along the first axes. The first argument holds x̄."""
    left, right = (np.ascontiguousarray(each).reshape(len(each), -1) for each in (conjugates, y))
    # The inner product is the constant coefficient of x̄·y, which is the mean of its values.
    return kernels.dots(left, right, np.uint64(pow(N, -1, prime)), np.uint64(prime))


def inner_product(conjugate: Residues, y: Residues, prime: int = PRIME) -> int:
    """The same for one pair."""
    return int(inner_products(conjugate[None], y[None], prime)[0, 0])


def row_products(conjugates: Residues, y: Residues, prime: int = PRIME) -> Residues:
    """The same for each row with its own."""
    return np.array([inner_product(*pair, prime) for pair in zip(conjugates, y, strict=True)], np.uint64)


def add(x: Residues, y: Residues, prime: int = PRIME) -> Residues:
    total = x + y
    # Below the prime, the difference wraps around to something larger.
    return np.minimum(total, total - np.uint64(prime), out=total)


def subtract(x: Residues, y: Residues, prime: int = PRIME) -> Residues:
    return add(x, np.uint64(prime) - y, prime)


def add_fully(x: Residues, y: Residues) -> Residues:
    return np.stack([add(x[..., at, :], y[..., at, :], prime) for at, prime in enumerate(PRIMES)], axis=-2)


def residues(integers: Ints, prime: int = PRIME) -> Residues:
    return (integers % prime).astype(np.uint64)


def received(content: bytes, *shape: int) -> Residues:
    """A peer's words as residues of this shape."""
    return unpack_array(content, "<u8", *shape) % np.uint64(PRIME)


def signed(values: Residues) -> Ints:
    """The representatives between −q/2 and q/2."""
    integers = values.astype(np.int64)
    return np.where(integers > PRIME // 2, integers - PRIME, integers)


def join(by_prime: Sequence[int]) -> int:
    """The integer between −Q/2 and Q/2 that has these residues."""
    return centred(sum(int(residue) * unit for residue, unit in zip(by_prime, _CRT, strict=True)))


def centred(integer: int) -> int:
    return (integer + Q // 2) % Q - Q // 2


def load_kernels() -> None:
    """Compile the loops now, or read them from numba's cache, and not when each is first used."""
    x = transform_fully(np.zeros(N, np.int64))
    inner_product(coefficients(multiply(x, x)), signed_sums(np.ones((2, 2), np.int8), x))


def _rows(values: Residues) -> Residues:
    return np.ascontiguousarray(values).reshape(-1, N)


@functools.cache
def _roots(prime: int, direction: int) -> Residues:
    """Powers of SEAL's root of unity, or of its inverse, in bit-reversed order, and their Shoup quotients."""
    candidates = (pow(base, (prime - 1) // (2 * N), prime) for base in range(2, 1000))
    found = next(root for root in candidates if pow(root, N, prime) == prime - 1)
    # SEAL takes the smallest primitive root, and those are the odd powers of any one.
    root = pow(min(_powers(found, 2 * N, prime)[1::2]), direction, prime)
    powers = _powers(root, N, prime)
    ordered = [powers[int(f"{at:013b}"[::-1], 2)] for at in range(N)]
    return np.array([ordered, [(power << 64) // prime for power in ordered]], np.uint64)


def _powers(base: int, count: int, prime: int) -> list[int]:
    return list(itertools.accumulate([base] * (count - 1), lambda x, y: x * y % prime, initial=1))
