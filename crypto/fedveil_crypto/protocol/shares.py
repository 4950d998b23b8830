"""One holder's share of one upload's secrets: how it is sealed, and what the holder answers in admission."""

import os
import secrets
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from fedveil_crypto import ring
from fedveil_crypto.protocol.announcements import digest
from fedveil_crypto.protocol.common import ROWS
from fedveil_crypto.randomness import SecureRandom
from fedveil_crypto.ring import PRIME, PRIMES, N, Q, Residues
from fedveil_proto import fedveil_pb2 as pb

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)
_SEED_BYTES, _NUMBER_BYTES = 32, 15

ADMISSION_WORDS = N + ROWS + 2
"""For each prime, a holder answers with its shares of y, of the projections, of P(λ) and of n."""


@dataclass(frozen=True)
class Share:
    """The `seed` expands to shares of the key s and the pad b. `quadratic` has shares of n, g and h."""

    seed: bytes
    quadratic: Sequence[int] = ()

    @classmethod
    def draw(cls) -> "Share":
        return cls(os.urandom(_SEED_BYTES))

    def key(self, prime: int = PRIME) -> Residues:
        return SecureRandom(digest("key", self.seed, prime)).residues(prime, N)

    def pad(self, prime: int) -> Residues:
        return SecureRandom(digest("pad", self.seed, prime)).residues(prime, N)

    def seal(self, key: bytes, identity: bytes, client: str) -> bytes:
        content = self.seed + b"".join(number.to_bytes(_NUMBER_BYTES) for number in self.quadratic)
        return _SUITE.encrypt(content, X25519PublicKey.from_public_bytes(key), _label(identity, client))

    @classmethod
    def unseal(cls, sealed: bytes, key: X25519PrivateKey, identity: bytes, client: str) -> "Share":
        """Raises `InvalidTag` for a share that was sealed for another round, client or holder."""
        content = _SUITE.decrypt(sealed, key, _label(identity, client))
        starts = range(_SEED_BYTES, _SEED_BYTES + 3 * _NUMBER_BYTES, _NUMBER_BYTES)
        return cls(content[:_SEED_BYTES], [int.from_bytes(content[at : at + _NUMBER_BYTES]) for at in starts])


def joined(shares: Sequence[Share]) -> tuple[Residues, Residues]:
    """The key and the pad, each of shape (primes, N)."""
    ones = [1] * len(shares)
    both = [
        ring.combine(np.array([(share.key(prime), share.pad(prime)) for share in shares]), ones, prime)
        for prime in PRIMES
    ]
    return np.array([each[0] for each in both]), np.array([each[1] for each in both])


def with_quadratic(shares: Sequence[Share], quadratic: Sequence[int]) -> list[Share]:
    """The `shares`, with uniform parts that add up to each of these coefficients."""
    others = [[secrets.randbelow(Q) for _ in quadratic] for _ in shares[1:]]
    first = [(total - sum(parts)) % Q for total, *parts in zip(quadratic, *others, strict=True)]
    return [Share(share.seed, parts) for share, parts in zip(shares, [first, *others], strict=True)]


def statement(header: pb.Header, identity: bytes, client: str, model: bytes) -> bytes:
    """What a client signs. `model` is the hash of the model that it was sent."""
    claims = header.samples, struct.pack("<d", header.norm), header.digests
    return digest("upload", identity, client, model, *claims, *header.shares)


def _label(identity: bytes, client: str) -> bytes:
    return digest("share", identity, client)
