"""Admission: how an upload is shown to be a small update that its sender knows, without opening it.

1. The client encrypts its update, and uploads it.
2. The server sends a random seed as a challenge, and the client answers with two projections of its update.
3. The server computes four masked ciphertexts from the upload, the *probes*.
4. The key holder decrypts the probes, and gives a verdict and the update's norm.
5. Everything that the server computes afterwards starts from the ciphertext added to itself, at twice the
   scale. That encodes the same update.

A forged ciphertext decrypts to a polynomial x that is huge modulo Q, though some of its multiples are small.
So three of the probes contain x times a secret random factor, and must all come out small. Half of a small
polynomial can still pass, which is the reason for step 5. docs/security/admission.md has the proof, and the
constants here are its terms.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import SupportsBytes

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_crypto.ckks import wire
from fedveil_crypto.ckks.conjugate_sums import ConjugateSums
from fedveil_crypto.ckks.packing import Layout, Span
from fedveil_crypto.ckks.parameters import ONE_PRODUCT
from fedveil_crypto.ckks.scheme import Ciphertext, Ckks, Plaintext, Values
from fedveil_crypto.protocol.masking import MASK, add_mask, mask_total, random_mask
from fedveil_crypto.randomness import SecureRandom

Ciphertexts = Sequence[SupportsBytes]
"""One serialised ciphertext for each chunk of an update."""

LARGEST_NORM = 2.0**19
"""A larger update would look like a forgery to the key holder, so a client declines to send it."""
RANGE_SCALE = 2.0**21
"""Of the range probe. It is low because the smaller the factor, the tighter the bound on the upload."""
_WIDE, _NARROW = 2**22, 2**8
"""How many values a coefficient of the range probe's factor can take: two are wide, and the rest narrow."""
_DITHER = 2**14
"""How many values a dither can take. Beside a direction at `_DIRECTION_SCALE`, it is a rounding error."""
_DIRECTION_SCALE = 2.0**47
TOLERANCE = 2e-5
"""For one ciphertext. Noise adds up as the root of their number."""
_RELATIVE_TOLERANCE = 6e-9
"""Times the norm: about eight standard deviations of what the dither adds, for the worst honest update."""
_LINEAR_RANGE = 4 * MASK
_SQUARE_RANGE = 4 * MASK + 2 * LARGEST_NORM**2

_random = SecureRandom()


# Steps 1 and 2: the client.


def encrypt_update(ckks: Ckks, layout: Layout, update: Floats) -> list[bytes]:
    """Pack an `update` of shape (parameters,), and return one serialised ciphertext for each chunk."""
    # Only the larger scale has precision to spare for the quicker way's noise.
    encrypt = ckks.encrypt_directly if ckks.parameters == ONE_PRODUCT else ckks.encrypt
    return [wire.to_bytes(encrypt(chunk, 0, ckks.parameters.scale)) for chunk in layout.pack(update)]


def random_directions(random: SecureRandom, *shape: int, skip: int = 0) -> Floats:
    """Uniform on ±[1, 2]. Unlike a Gaussian it is never near zero, so no huge slot can hide behind it."""
    values = random.symmetric(1.0, *shape, skip=skip)
    return values + np.sign(values)


def challenge_directions(seed: bytes, size: int, part: slice = slice(None)) -> Floats:
    """The challenge's two vectors of `size` entries, or a `part` of each, as two rows.

    The client and the server expand the same `seed`.
    """
    start, stop, _ = part.indices(size)
    return np.array(
        [random_directions(SecureRandom(seed), stop - start, skip=at + start) for at in (0, size)]
    )


def answer_challenge(seed: bytes, update: Floats) -> list[float]:
    """Two projections of the update, which only someone who knows it can give."""
    projections: list[float] = (challenge_directions(seed, len(update)) @ update).tolist()
    return projections


# Step 3: the server.


@dataclass(frozen=True)
class Probes:
    """All are masked, and show whether their slots are in range. All but the first also reveal their sums.

    `range`: the upload times a random polynomial.
    `projections`: the two that the client must know, as real and imaginary part.
    `leftovers`: secret projections of the unused real and of the unused imaginary parts.
    `square`: the squared norm.
    """

    range: bytes
    projections: bytes
    leftovers: bytes
    square: bytes


@dataclass(frozen=True)
class SecretFactors:
    """For one chunk, by which the range probe, the projections and the leftovers multiply it as it came.

    They are drawn once all uploads are fixed and are never shown, so one draw can serve many clients.
    """

    range: Plaintext
    projections: Plaintext
    leftovers: Plaintext

    @classmethod
    def draw(cls, ckks: Ckks, span: Span) -> list["SecretFactors"]:
        return [cls(_range_factor(ckks), _dither(ckks), _dither(ckks)) for _ in range(span.layout.chunks)]


def make_probes(
    ckks: Ckks, span: Span, upload: Ciphertexts, seed: bytes, factors: Sequence[SecretFactors]
) -> Probes:
    """The share of the probes that comes from the chunks `upload` of one `span`; see `add_probes`.

    Everything here runs at the full modulus: at a lower one, huge values can read as small.
    """
    layout = span.layout
    first, second = map(layout.pack, challenge_directions(seed, span.total, span.parameters))
    used = layout.pack(np.ones(layout.size))
    sums = ConjugateSums(ckks, 2, _DIRECTION_SCALE, terms=layout.chunks)
    in_range = projections = leftovers = None
    for chunk, (content, factor) in enumerate(zip(upload, factors, strict=True)):
        received, residues = ckks.load_with_residues(bytes(content), 0, ckks.parameters.scale)
        in_range = ckks.add_inplace(in_range, ckks.multiply_plain(received, factor.range))
        projections = ckks.add_inplace(projections, ckks.multiply_plain(received, factor.projections))
        leftovers = ckks.add_inplace(leftovers, ckks.multiply_plain(received, factor.leftovers))
        directions = [_projecting(first[chunk], second[chunk]), _projecting(*_unused_directions(used[chunk]))]
        sums.add(received, residues, directions)

    in_range = ckks.rescale(in_range)
    in_range.scale = RANGE_SCALE
    projections, leftovers = (
        ckks.rescale(ckks.add(dithered, None if directed is None else _times(ckks, directed, 2, 4)))
        for dithered, directed in zip((projections, leftovers), sums.linear(), strict=True)
    )
    # Slots are complex, so the square is z·z̄: a + ai times itself would pass the norm check as zero.
    square = ckks.rescale(_times(ckks, sums.square(), 16, 16))
    if not span.is_first:
        return Probes(*map(wire.to_bytes, (in_range, projections, leftovers, square)))
    return Probes(
        add_mask(ckks, in_range, random_mask(ckks.slots)),
        mask_total(ckks, projections, both=True),
        mask_total(ckks, leftovers, both=True),
        mask_total(ckks, square),
    )


def add_probes(ckks: Ckks, a: Probes, b: Probes) -> Probes:
    """Only the sum over all spans may go to the key holder, as the first span alone brings the masks."""
    return Probes(
        ckks.add_serialised(a.range, b.range, 1, RANGE_SCALE),
        ckks.add_serialised(a.projections, b.projections, 1),
        ckks.add_serialised(a.leftovers, b.leftovers, 1),
        ckks.add_serialised(a.square, b.square, 1),
    )


def _projecting(first: Values, second: Values) -> tuple[Values, Values]:
    """The a and b for which z·a + z̄·b is twice Re(z·conj(first)) + i·Re(z·conj(second))."""
    return first.conj() + 1j * second.conj(), first + 1j * second


def _unused_directions(used: Values) -> tuple[Values, Values]:
    """Secret directions on the unused real parts of a chunk's slots, and on the unused imaginary parts."""
    unused = 1 - np.stack([used.real, used.imag])
    real, imaginary = random_directions(_random, *unused.shape) * unused if unused.any() else unused
    return real, 1j * imaginary


def _times(ckks: Ckks, ciphertext: Ciphertext, factor: int, scale_by: int) -> Ciphertext:
    """Multiply the polynomials by `factor`, as doubling the upload would, and the scale by `scale_by`."""
    return ckks.multiply_plain(ciphertext, ckks.encode_integers(factor, 0, float(scale_by)))


def _range_factor(ckks: Ckks) -> Plaintext:
    degree = ckks.parameters.degree
    coefficients = _random.integers(_NARROW, degree)
    # In every slot X^(N/2) is ±i, so these two are the slot's real and imaginary part, give or take the rest.
    coefficients[[0, degree // 2]] = _random.integers(_WIDE, 2)
    return ckks.encode_integers(coefficients, 0, RANGE_SCALE)


def _dither(ckks: Ckks) -> Plaintext:
    """A secret integer. It is never zero, which SEAL cannot multiply by."""
    drawn = int(_random.integers(_DITHER, 1)[0])
    return ckks.encode_integers(drawn or _DITHER // 2, 0, 4 * _DIRECTION_SCALE)


# Step 4: the key holder.


def judge(
    in_range: Values | None,
    projections: Values,
    leftovers: Values,
    square: Values,
    claimed: Sequence[float],
    chunks: int,
) -> tuple[str | None, float]:
    """Return the name of the first check that fails, or None, and the squared norm.

    The first four arguments are the decrypted probes, each of shape (slots,). `in_range` is None if the
    server is of the first release, which has no such probe. `claimed` answers the challenge.
    """
    squared_norm, noise = float(square.real.sum()), TOLERANCE * np.sqrt(chunks)
    linear = [probe for probe in (in_range, projections, leftovers) if probe is not None]
    if not _all_in_range(linear, square, noise):
        return "range", squared_norm
    tolerance = noise + _RELATIVE_TOLERANCE * np.sqrt(abs(squared_norm))
    if not _agrees(projections, claimed, tolerance):
        return "knowledge", squared_norm
    if not _vanishes(leftovers.imag, tolerance):
        return "imaginary", squared_norm
    if not _vanishes(leftovers.real, tolerance):
        return "padding", squared_norm
    return None, squared_norm


def _all_in_range(linear: Sequence[Values], square: Values, noise: float) -> bool:
    # A square that wrapped the modulus has huge slots of both signs, whose sum can be anything.
    is_square = _in_range(square, _SQUARE_RANGE) and square.real.sum() >= -noise
    return bool(is_square and all(map(_in_range, linear)))


def _in_range(probe: Values, bound: float = _LINEAR_RANGE) -> bool:
    return bool(np.abs(probe).max() <= bound)


def _agrees(projections: Values, claimed: Sequence[float], tolerance: float) -> bool:
    found = projections.sum()
    return bool(abs(found.real - claimed[0]) <= tolerance and abs(found.imag - claimed[1]) <= tolerance)


def _vanishes(terms: Floats, tolerance: float) -> bool:
    return bool(abs(terms.sum()) <= tolerance)


# Step 5: the server.


def load_admitted(ckks: Ckks, content: SupportsBytes, depth: int = 0) -> Ciphertext:
    """One ciphertext of an admitted upload. Use no other way: admission vouches only for its double."""
    return ckks.doubled(ckks.mod_switch(ckks.load(bytes(content), 0, ckks.parameters.scale), depth))
