"""The client's side of an encrypted upload, and the challenge that both sides expand from a seed."""

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_crypto.ckks import wire
from fedveil_crypto.ckks.packing import Layout
from fedveil_crypto.ckks.scheme import Ckks
from fedveil_crypto.randomness import SecureRandom

LARGEST_NORM = 2.0**19
"""A larger update would look like a forgery to the key holder, so a client declines to send it."""


def encrypt_update(ckks: Ckks, layout: Layout, update: Floats) -> list[bytes]:
    return [wire.to_bytes(ckks.encrypt(chunk)) for chunk in layout.pack(update)]


def random_directions(random: SecureRandom, *shape: int) -> Floats:
    """Uniform on ±[1, 2]. Unlike a Gaussian it is never near zero, so no huge slot can hide behind it."""
    values = random.symmetric(1.0, *shape)
    return values + np.sign(values)


def challenge_directions(seed: bytes, size: int) -> Floats:
    return random_directions(SecureRandom(seed), 2, size)


def answer_challenge(seed: bytes, update: Floats) -> list[float]:
    """Two projections of the update, which only someone who knows it can give."""
    projections: list[float] = (challenge_directions(seed, len(update)) @ update).tolist()
    return projections
