"""Cryptographic randomness for masks, challenges and DP noise."""

import hashlib
import math
import os

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from numpy.typing import NDArray

from fedveil_core.arrays import Floats, Ints


class SecureRandom:
    """ChaCha20 under a fresh key from the operating system for every draw.

    Nothing is kept between draws, so forked processes are independent. With `key`, the draws are a
    reproducible function of it, and only as secret as it is.
    """

    def __init__(self, key: bytes | None = None) -> None:
        self._key = key
        self._draws = 0

    def uniform(self, *shape: int, skip: int = 0) -> Floats:
        """Uniform on the open interval (0, 1), with 52 random bits. `skip` values are passed over."""
        words = np.frombuffer(self._bytes(8 * math.prod(shape), 8 * skip), dtype="<u8")
        return ((words >> np.uint64(12)) + 0.5).reshape(shape) * 2.0**-52

    def symmetric(self, bound: float, *shape: int, skip: int = 0) -> Floats:
        """Uniform on (−bound, bound)."""
        return (2 * self.uniform(*shape, skip=skip) - 1) * bound

    def residues(self, modulus: int, count: int) -> NDArray[np.uint64]:
        """Exactly uniform on 0 … modulus − 1, by rejection. `modulus` is from 2 to 2⁶³."""
        spare_bits, kept = np.uint64(64 - (modulus - 1).bit_length()), np.empty(0, np.uint64)
        while len(kept) < count:
            words = np.frombuffer(self._bytes(8 * (count - len(kept))), dtype="<u8") >> spare_bits
            kept = np.concatenate([kept, words[words < modulus]])
        return kept

    def integers(self, width: int, count: int) -> Ints:
        """Exactly uniform on `width` consecutive integers around zero."""
        return self.residues(width, count).astype(np.int64) - width // 2

    def normal(self, *shape: int) -> Floats:
        """Standard normal, by the Box–Muller transform."""
        radius, angle = self.uniform(2, *shape)
        return np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)

    def normal_pairs(self, count: int) -> Floats:
        """As `normal`, for half the randomness, but not the same values under one key."""
        radius, angle = self.uniform(2, (count + 1) // 2)
        return (np.sqrt(-2 * np.log(radius)) * np.exp(2j * np.pi * angle)).view(float)[:count]

    def permutations(self, length: int, count: int) -> Ints:
        """`count` independent permutations of `range(length)`, one in each column."""
        return np.argsort(self.uniform(length, count), axis=0)

    def rotation(self, size: int) -> Floats:
        """An orthogonal matrix, uniform among all of that size."""
        basis, triangle = np.linalg.qr(self.normal(size, size))
        return basis * np.sign(np.diag(triangle))

    def _bytes(self, count: int, skip: int = 0) -> bytes:
        if self._key is None:
            key = os.urandom(32)
        else:
            key = hashlib.sha256(self._key + self._draws.to_bytes(8)).digest()
            self._draws += 1
        # The nonce begins with the number of the stream's first block of 64 bytes.
        block, within = divmod(skip, 64)
        stream = Cipher(algorithms.ChaCha20(key, block.to_bytes(16, "little")), mode=None).encryptor()
        stream.update(bytes(within))
        return stream.update(bytes(count))
