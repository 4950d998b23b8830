"""How an admitted upload becomes a CKKS ciphertext under the holder's key, which a circuit can work on.

The server adds a wide mask to the upload. The holder decrypts that, and encrypts it again in slots. The
server then subtracts the same mask there. So no ciphertext that a client made ever reaches a circuit.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedveil_core.arrays import Floats, Ints
from fedveil_crypto.ckks.parameters import Parameters
from fedveil_crypto.ckks.scheme import Ciphertext, Ckks, Values
from fedveil_crypto.randomness import SecureRandom

_MASK_SIGMA = 2.0**50
"""2²¹ times an update's message, or 2¹⁶ times a ballot's. Doubles still hold every masked value exactly."""
_LOW_BITS = 2**16

Positions = NDArray[np.integer[Any]] | None
"""The real slot of each coordinate, for exact planes. With None, they fill both parts of one ciphertext."""


def wide_mask(seed: bytes, count: int) -> Ints:
    """A double is too coarse for a Gaussian's lowest bits, so those are drawn apart."""
    random = SecureRandom(seed)
    coarse = np.rint(_MASK_SIGMA * random.normal_pairs(count)).astype(np.int64)
    return coarse + random.integers(_LOW_BITS, count)


def starting_depth(parameters: Parameters, positions: Positions) -> int:
    """The planes need all primes. A statistic takes one product, after which two primes must be left."""
    return len(parameters.prime_bits) - 4 if positions is None else 0


def to_slots(values: Floats, parameters: Parameters, positions: Positions) -> Values:
    """Shape (ciphertexts, slots), with zeros as padding."""
    if positions is None:
        return np.pad(values, (0, parameters.degree - len(values))).view(complex)[None]
    slots = np.zeros((math.ceil((int(positions.max()) + 1) / parameters.slots), parameters.slots), complex)
    slots.ravel()[positions] = values
    return slots


@dataclass(frozen=True)
class Reencrypted:
    """What the holder made of `count` coordinates of one upload, under the mask from `seed`.

    `unit` is what one step of the upload's integers is worth.
    """

    ciphertexts: list[bytes]
    seed: bytes
    count: int
    unit: float

    def unmasked(self, ckks: Ckks, positions: Positions = None) -> list[Ciphertext]:
        parameters = ckks.parameters
        masks = to_slots(wide_mask(self.seed, self.count) * self.unit, parameters, positions)
        depth = starting_depth(parameters, positions)
        return [
            ckks.add_values(ckks.load(content, depth, parameters.scale), -mask)
            for content, mask in zip(self.ciphertexts, masks, strict=True)
        ]
