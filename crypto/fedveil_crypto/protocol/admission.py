"""The server's side of admission: four ciphertexts from which the key holder judges an upload.

A forged ciphertext decrypts to a polynomial x that is huge modulo Q, though some of its multiples are small.
So three of the probes contain x times a secret random factor, and must all come out small. Half of a small
polynomial can still pass, and therefore everything else works on 2x.
docs/security/admission.md has the proof, and
the constants here are its terms.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedveil_crypto.ckks.packing import Layout
from fedveil_crypto.ckks.scheme import Ciphertext, Ckks, Plaintext, Values
from fedveil_crypto.ckks.wire import Malformed
from fedveil_crypto.protocol.masking import add_mask, mask_total, random_mask
from fedveil_crypto.protocol.uploads import challenge_directions, random_directions
from fedveil_crypto.randomness import SecureRandom

RANGE_SCALE = 2.0**21
"""Of the range probe. It is low because the smaller the factor, the tighter the bound on the upload."""
_WIDE, _NARROW = 2**22, 2**8
"""How many values a coefficient of the range probe's factor can take: two are wide, and the rest narrow."""
_DITHER = 2**14
"""How many values a dither can take. Beside a direction at `_DIRECTION_SCALE`, it is a rounding error."""
_DIRECTION_SCALE = 2.0**47

_random = SecureRandom()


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


def load_admitted(ckks: Ckks, content: bytes, depth: int = 0) -> Ciphertext:
    """One ciphertext of an admitted upload. Use no other way: admission vouches only for its double."""
    return ckks.doubled(ckks.mod_switch(ckks.load(content, 0, ckks.parameters.scale), depth))


def make_probes(ckks: Ckks, layout: Layout, upload: Sequence[bytes], seed: bytes) -> Probes:
    """Everything here runs at the full modulus: at a lower one, huge values can read as small."""
    if len(upload) != layout.chunks:
        raise Malformed(f"{len(upload)} ciphertexts instead of {layout.chunks}")
    size = len(layout.positions)
    first, second = map(layout.pack, challenge_directions(seed, size))
    used = layout.pack(np.ones(size))
    unused = random_directions(_random, 2, layout.chunks, layout.slots) * (
        1 - np.stack([used.real, used.imag])
    )

    in_range = projections = leftovers = square = None
    for chunk, content in enumerate(upload):
        received = ckks.load(content, 0, ckks.parameters.scale)
        real, imaginary = parts = ckks.split_complex(ckks.doubled(received))
        a, b = first[chunk], second[chunk]
        in_range = ckks.add(in_range, ckks.multiply_plain(received, _range_factor(ckks)))
        projections = ckks.add(
            projections, _project(ckks, received, parts, (a.real + 1j * b.real, b.imag - 1j * a.imag))
        )
        leftovers = ckks.add(leftovers, _project(ckks, received, parts, tuple(unused[:, chunk])))
        # Slots are complex: a + ai times itself would pass the norm check as zero.
        square = ckks.add_inplace(
            square, ckks.multiply(ckks.add(real, imaginary), ckks.subtract(real, imaginary))
        )
    in_range = ckks.rescale(in_range)
    in_range.scale = RANGE_SCALE
    return Probes(
        add_mask(ckks, in_range, random_mask(ckks.slots)),
        mask_total(ckks, ckks.rescale(projections), both=True),
        mask_total(ckks, ckks.rescale(leftovers), both=True),
        mask_total(ckks, ckks.rescale(square)),
    )


def _range_factor(ckks: Ckks) -> Plaintext:
    degree = ckks.parameters.degree
    coefficients = _random.integers(_NARROW, degree)
    # In every slot X^(N/2) is ±i, so these two are the slot's real and imaginary part, give or take the rest.
    coefficients[[0, degree // 2]] = _random.integers(_WIDE, 2)
    return ckks.encode_integers(coefficients, 0, RANGE_SCALE)


def _project(
    ckks: Ckks, received: Ciphertext, parts: Sequence[Ciphertext], directions: Sequence[Values]
) -> Ciphertext | None:
    """Each part times its direction, plus the ciphertext as received times a dither."""
    scale = parts[0].scale * _DIRECTION_SCALE
    terms = [
        ckks.multiply_plain(part, ckks.encode_factor(direction, 0, _DIRECTION_SCALE))
        for part, direction in zip(parts, directions, strict=True)
    ]
    return ckks.add_many([*terms, ckks.multiply_plain(received, _dither(ckks, scale / received.scale))])


def _dither(ckks: Ckks, scale: float) -> Plaintext:
    """A secret integer. It is never zero, which SEAL cannot multiply by."""
    drawn = int(_random.integers(_DITHER, 1)[0])
    return ckks.encode_integers(drawn or _DITHER // 2, 0, scale)
