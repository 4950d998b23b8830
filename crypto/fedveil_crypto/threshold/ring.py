"""Exact arithmetic on polynomials modulo X^N + 1 and Q.

A polynomial modulo Q is held as its `Residues`: an int64 array whose last two axes are (primes, N). It may
have only the first few primes. Products go through a floating-point FFT, and are exact after rounding as long
as the two factors' Euclidean norms multiply to under 2⁴⁷. Residues are cut into limbs to keep them there.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from fedveil_core.arrays import Ints
from fedveil_crypto.ckks.wire import Malformed
from fedveil_crypto.randomness import SecureRandom

N = 16384
PRIMES = (
    *(1068564481, 1069219841, 1070432257, 1070727169, 1071087617, 1071415297, 1071513601),
    *(1072496641, 1072857089, 1073053697, 1073184769, 1073479681, 1073643521),
)
Q = math.prod(PRIMES)
POLYNOMIAL_BYTES = 4 * len(PRIMES) * N

Residues = Ints
Spectrum = NDArray[np.complex128]
"""A polynomial's values at half of the roots of X^N + 1. The conjugate spectrum is that of x(X⁻¹)."""

_COLUMN = np.array(PRIMES)[:, None]
_LIMB_BITS = 15
_TWIST = np.exp(1j * np.pi * np.arange(N // 2) / N)
_UNTWIST = _TWIST.conj()
_EXACT_TERMS = 16
"""So many products of limbs can be added as spectra before rounding could go wrong."""


def reduce(x: Ints) -> Residues:
    """Into 0 … q − 1 for each prime q. numpy divides by a constant much faster than it takes a remainder."""
    primes = _COLUMN[: x.shape[-2]]
    multiple = x // primes
    multiple *= primes
    return np.subtract(x, multiple, out=multiple)


def lift(x: Ints, primes: int = len(PRIMES)) -> Residues:
    """The residues of integer polynomials of shape (..., N)."""
    return reduce(np.broadcast_to(x[..., None, :], (*x.shape[:-1], primes, x.shape[-1])))


def constant(value: int, primes: int = len(PRIMES)) -> Residues:
    """An integer of any size, in a shape by which residues can be multiplied."""
    return np.array([value % prime for prime in PRIMES[:primes]])[:, None]


def to_integer(residues: Ints) -> int:
    """The integer in 0 … Q − 1 with one given residue for each of the primes."""
    terms = zip(residues.tolist(), PRIMES, strict=True)
    return sum(residue * (Q // prime) * pow(Q // prime, -1, prime) for residue, prime in terms) % Q


def uniform(random: SecureRandom) -> Residues:
    return np.array([random.residues(prime, N) for prime in PRIMES], dtype=np.int64)


def spectrum(x: NDArray[Any]) -> Spectrum:
    """X^(N/2) squares to −1, so the upper half of the coefficients can stand as imaginary parts."""
    folded = np.empty((*x.shape[:-1], N // 2), complex)
    folded.real, folded.imag = x[..., : N // 2], x[..., N // 2 :]
    folded *= _TWIST
    return fft.fft(folded, overwrite_x=True)


def coefficients(values: Spectrum) -> Ints:
    """The inverse of `spectrum`, rounded. It overwrites `values`."""
    folded = fft.ifft(values, overwrite_x=True)
    folded *= _UNTWIST
    parts = np.rint(folded.view(float), out=folded.view(float))
    x = np.empty((*values.shape[:-1], N), np.int64)
    x[..., : N // 2], x[..., N // 2 :] = parts[..., ::2], parts[..., 1::2]
    return x


def centred(x: Residues) -> Ints:
    primes = _COLUMN[: x.shape[-2]]
    return x - primes * (x > primes // 2)


def limbs(x: Ints) -> Ints:
    """The low and the high limb along a new first axis: x = low + 2¹⁵·high."""
    parts = np.empty((2, *x.shape), np.int64)
    np.right_shift(x + (1 << _LIMB_BITS - 1), _LIMB_BITS, out=parts[1])
    np.subtract(x, parts[1] << _LIMB_BITS, out=parts[0])
    return parts


def limb_spectra(x: Residues) -> Spectrum:
    return spectrum(limbs(centred(x)))


def join_limbs(parts: Ints) -> Ints:
    return parts[0] + (parts[1] << _LIMB_BITS)


def multiply(x: Spectrum, small: Spectrum) -> Ints:
    """The product of `limb_spectra` with one polynomial of norm under 2²⁶. It is under 2⁶², not reduced."""
    product = np.empty((*x.shape[1:-1], N), np.int64)
    # One prime at a time stays in the processor's cache, and takes little over half as long.
    for at in np.ndindex(x.shape[1:-1]):
        product[at] = join_limbs(coefficients(x[:, *at] * small))
    return product


def multiply_ternary(x: Residues, ternary: Spectrum) -> Residues:
    """A factor with coefficients −1, 0 and 1 is so short that the other needs no limbs."""
    return reduce(coefficients(spectrum(centred(x)) * ternary))


def mirror(x: Residues) -> Residues:
    """x(X⁻¹)."""
    return reduce(np.concatenate([x[..., :1], -x[..., :0:-1]], axis=-1))


def dot(x: Residues, y: Residues) -> Residues:
    """⟨x, y⟩ for each prime, with a last axis of length 1. It is the constant coefficient of x(X⁻¹)·y."""
    products = x * y
    high = reduce((products >> 30).sum(axis=-1, keepdims=True))
    return reduce((high << 30) + (products & (1 << 30) - 1).sum(axis=-1, keepdims=True))


def add_shifted(total: Ints, x: NDArray[Any], power: int) -> None:
    """Add X^power · x to `total`, for a power from 0 to 2N − 1."""
    ahead, around = (np.subtract, np.add) if power >= N else (np.add, np.subtract)
    cut = power % N
    ahead(total[..., cut:], x[..., : N - cut], out=total[..., cut:])
    around(total[..., :cut], x[..., N - cut :], out=total[..., :cut])


class Correlation:
    """Adds up x(X⁻¹)·y over many pairs of polynomials, which are given as spectra of their limbs."""

    def __init__(self, primes: int) -> None:
        self._spectra = np.zeros((3, primes, N // 2), complex)
        self._total: Residues = np.zeros((primes, N), np.int64)
        self._terms = 0

    def add(self, x: Spectrum, y: Spectrum) -> None:
        for i, limb in enumerate(x.conj()):
            self._spectra[i : i + 2] += limb * y
        self._terms += 1
        if self._terms == _EXACT_TERMS:
            self.total()

    def total(self) -> Residues:
        if self._terms:
            low, middle, high = coefficients(self._spectra)
            upper = reduce(middle + (reduce(high) << _LIMB_BITS))
            self._total = reduce(self._total + low + (upper << _LIMB_BITS))
            self._spectra[:], self._terms = 0, 0
        return self._total


def to_bytes(x: Residues) -> bytes:
    return x.astype("<u4").tobytes()


def from_bytes(content: bytes, polynomials: int, primes: int = len(PRIMES)) -> NDArray[np.uint32]:
    """Residues of shape (polynomials, primes, N), in a view that must be widened before any arithmetic."""
    if len(content) != (expected := 4 * polynomials * primes * N):
        raise Malformed(f"{len(content)} bytes instead of {expected}")
    x = np.frombuffer(content, "<u4").reshape(polynomials, primes, N)
    if (x.max(axis=-1) >= PRIMES[:primes]).any():
        raise Malformed("a coefficient is not below its prime")
    return x
