"""Encryption and admission as release 0.1.0 does them: nine tenths of the time of its encrypted average.

This admission has no range probe, so it is not sound. It is here only to be timed.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np

from fedveil_crypto.ckks import wire
from fedveil_crypto.ckks.packing import Span
from fedveil_crypto.ckks.scheme import Ciphertext, Ckks
from fedveil_crypto.protocol.admission import (
    Ciphertexts,
    Probes,
    SecretFactors,
    challenge_directions,
    random_directions,
)
from fedveil_crypto.protocol.masking import zero_sum_mask
from fedveil_crypto.randomness import SecureRandom


@contextmanager
def as_first_release() -> Iterator[None]:
    """Holds for runs in this process, without workers, of a paired model that fits one span."""
    with (
        patch("fedveil_crypto.circuits.evaluator.make_probes", _probes),
        patch.object(Ckks, "encrypt_directly", Ckks.encrypt),
        patch.object(SecretFactors, "draw", return_value=[]),
        # The key holder rightly warns of such a server.
        patch.object(logging.getLogger("fedveil_crypto.keyholder.service"), "disabled", True),
    ):
        yield


def _probes(ckks: Ckks, span: Span, upload: Ciphertexts, seed: bytes, _: Sequence[Any]) -> Probes:
    layout = span.layout
    first, second = map(layout.pack, challenge_directions(seed, span.total))
    used = layout.pack(np.ones(span.total))
    unused = random_directions(SecureRandom(), 2, *used.shape) * (1 - np.stack([used.real, used.imag]))
    sums: list[Ciphertext | None] = [None] * 3
    for chunk, content in enumerate(upload):
        real, imaginary = parts = ckks.split_complex(ckks.load(bytes(content), 0, ckks.parameters.scale))
        a, b = first[chunk], second[chunk]
        for at, directions in enumerate([(a.real + 1j * b.real, b.imag - 1j * a.imag), unused[:, chunk]]):
            for part, direction in zip(parts, directions, strict=True):
                sums[at] = ckks.add(sums[at], ckks.multiply_plain(part, ckks.encode_factor(direction, 0)))
        square = ckks.multiply(ckks.add(real, imaginary), ckks.subtract(real, imaginary))
        sums[2] = ckks.add_inplace(sums[2], square)
    masks = (real + 1j * imaginary for real, imaginary in zero_sum_mask(6, ckks.slots).reshape(3, 2, -1))
    masked = (ckks.rerandomise(ckks.rescale(total), mask) for total, mask in zip(sums, masks, strict=True))
    return Probes(b"", *map(wire.to_bytes, masked))
