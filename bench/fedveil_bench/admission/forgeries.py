"""Forged ciphertexts: an honest one plus *garbage*, a polynomial that is huge modulo Q.

Most garbage here is a small polynomial divided by a small number d modulo Q, which puts its coefficients near
multiples of Q/d. A probe misses it whenever the probe's factor cancels d.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from tenseal import sealapi

from fedveil_core.arrays import Ints
from fedveil_crypto.ckks import wire
from fedveil_crypto.ckks.scheme import Context, Plaintext

Garbage: TypeAlias = NDArray[np.object_]
"""A polynomial in NTT form, (primes, degree), of Python integers, since their products pass 64 bits."""


def add_garbage(context: Context, content: bytes, garbage: Garbage, polynomial: int) -> bytes:
    """Add to polynomial 0 or 1 of a fresh ciphertext. Decryption multiplies the second by the secret key."""
    form = context.form(0, None)
    raw = bytearray(wire.checked_ciphertext(content, form))
    residues = np.frombuffer(raw, "<u8", offset=len(raw) - 8 * form.words).reshape(2, form.primes, -1)
    residues[polynomial] = (residues[polynomial] + garbage) % np.array(context.primes, object)[:, None]
    return bytes(raw)


def fraction(context: Context, numerator: Ints, denominator: int) -> Garbage:
    """The polynomial with these coefficients, divided by an integer modulo Q."""
    inverses = np.array([[pow(denominator, -1, prime)] for prime in context.primes], dtype=object)
    return _residues(context, context.encode_integers(numerator, 0, 1.0)) * inverses


def split_primes(degree: int, count: int) -> list[int]:
    """The smallest primes p ≡ 1 (mod 2N). The ideals above them are the likeliest to hold a random factor."""
    candidates = range(2 * degree + 1, 2**22, 2 * degree)
    return [p for p in candidates if sealapi.Modulus(p).is_prime()][:count]


def roots_of_the_ring(degree: int, prime: int) -> list[int]:
    """The N solutions of X^N + 1 = 0 modulo a prime p ≡ 1 (mod 2N)."""
    powers = (pow(base, (prime - 1) // (2 * degree), prime) for base in range(2, prime))
    root = next(each for each in powers if pow(each, degree, prime) == prime - 1)
    return [pow(root, odd, prime) for odd in range(1, 2 * degree, 2)]


def killed_by_ideal(context: Context, prime: int, root: int) -> Garbage:
    """(X^N + 1)/(X − root) modulo p, over p. A factor f makes it small just when f(root) = 0 modulo p."""
    degree = context.parameters.degree
    return fraction(context, np.array([pow(root, degree - 1 - i, prime) for i in range(degree)]), prime)


def killed_by_power_of_one_plus_x(context: Context, power: int) -> Garbage:
    """Garbage that (1 + X)^power makes small, and no lower power does; `power` is from 1 to 2N.

    (1 + X)^N is 2 times a unit, so this is (1 + X)^(N − power) over 2, or (1 + X)^(2N − power) over 4.
    """
    degree = context.parameters.degree
    exponent, denominator = (degree - power, 2) if power <= degree else (2 * degree - power, 4)
    binomial, coefficients = 1, np.zeros(degree, dtype=np.int64)
    for i in range(exponent + 1):
        coefficients[i], binomial = binomial % denominator, binomial * (exponent - i) // (i + 1)
    return fraction(context, coefficients, denominator)


def _over_one_of(denominators: list[int], context: Context, rng: np.random.Generator) -> Garbage:
    """The numerator has one coefficient, every other one, all of them, or random ones, and never cancels."""
    denominator, index = int(rng.choice(denominators)), np.arange(context.parameters.degree)
    random = rng.integers(denominator, size=len(index))
    numerator = rng.choice(np.array([index == 1, index % 2, np.ones_like(index), random]))
    numerator[1] = 1
    return fraction(context, numerator, denominator)


def _over_a_power_of_one_plus_x(context: Context, rng: np.random.Generator) -> Garbage:
    degree = context.parameters.degree
    powers = [1, 1, 2, 3, degree // 2, degree, degree + 1, degree + 2, 2 * degree]
    return killed_by_power_of_one_plus_x(context, int(rng.choice(powers)))


def _in_a_split_ideal(context: Context, rng: np.random.Generator) -> Garbage:
    degree = context.parameters.degree
    prime = int(rng.choice(split_primes(degree, 3)))
    return killed_by_ideal(context, prime, int(rng.choice(roots_of_the_ring(degree, prime))))


def _in_one_prime_of_q(context: Context, rng: np.random.Generator) -> Garbage:
    """A multiple of Q/q, which a check that has dropped the prime q cannot see. It may be one residue."""
    garbage = np.zeros((len(context.primes), context.parameters.degree), dtype=object)
    count = int(rng.choice([1, context.parameters.degree]))
    garbage[rng.integers(len(context.primes)), :count] = rng.integers(1, 2**30, count).tolist()
    return garbage


def _with_huge_slots(context: Context, rng: np.random.Generator) -> Garbage:
    """A proper encoding, of values from just over the range to so large that their square wraps."""
    slots = np.zeros(context.slots, dtype=complex)
    chosen = rng.choice(context.slots, int(rng.choice([1, 16, context.slots])), replace=False)
    slots[chosen] = 2.0 ** rng.uniform(25, 90) * rng.choice(np.array([1, -1, 1j, 1 + 1j]), len(chosen))
    return _residues(context, context.encode(slots, 0, context.parameters.scale))


FAMILIES: dict[str, Callable[[Context, np.random.Generator], Garbage]] = {
    "Q/2": partial(_over_one_of, [2]),
    "Q/2^k": partial(_over_one_of, [2**k for k in (2, 2, 2, 3, 4, 8, 20, 40)]),
    "Q/p": partial(_over_one_of, [3, 3, 5, 7, 17, 257, 8191, 12289, 65537]),
    "powers of 1 + X": _over_a_power_of_one_plus_x,
    "ideal above p": _in_a_split_ideal,
    "one prime of Q": _in_one_prime_of_q,
    "huge slots": _with_huge_slots,
}


def _residues(context: Context, plain: Plaintext) -> Garbage:
    return wire.plaintext_residues(plain).reshape(len(context.primes), -1).astype(object)
