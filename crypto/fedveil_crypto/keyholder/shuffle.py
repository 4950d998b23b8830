"""How several holders give the server each coordinate's values in an order that only they know."""

import os
from collections.abc import Sequence

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from fedveil_crypto import ring
from fedveil_crypto.keyholder.policy import deny_unless
from fedveil_crypto.protocol.announcements import digest
from fedveil_crypto.protocol.noise import HINT_FACTOR, gaussian, shuffle_weights
from fedveil_crypto.randomness import SecureRandom
from fedveil_crypto.ring import PRIME, Residues
from fedveil_proto import fedveil_pb2 as pb

_NONCE = bytes(12)
"""Each key encrypts one message."""


class Shuffle:
    """For the holder at `place` among those who announced the `keys`. The first draws the common secret."""

    def __init__(self, own: X25519PrivateKey, keys: Sequence[bytes], place: int, identity: bytes) -> None:
        self._place, self._holders, self._secret = place, len(keys), os.urandom(32) if place == 0 else b""
        others = map(X25519PublicKey.from_public_bytes, keys[:1] if place else keys[1:])
        self._channels = [ChaCha20Poly1305(digest("shuffle", identity, own.exchange(key))) for key in others]

    def envelopes(self) -> list[bytes]:
        return [] if self._place else [each.encrypt(_NONCE, self._secret, None) for each in self._channels]

    def adopt(self, envelopes: Sequence[bytes]) -> None:
        try:
            self._secret = self._secret or self._channels[0].decrypt(_NONCE, envelopes[self._place - 1], None)
        except (InvalidTag, IndexError):
            deny_unless(False, "the secret of the shuffle is not the first holder's")

    def of(self, shares: Residues, headers: Sequence[pb.Header], chunk: int) -> Residues:
        """From this holder's `shares` of the members' messages, of shape (members, coordinates).

        The masks cancel only if all holders were asked about the same uploads, in the same order. Otherwise
        the server could make their shares fit for one member alone, and so find that member's values.
        """
        seed = digest("order", self._secret, chunk, *(header.SerializeToString() for header in headers))
        weights = shuffle_weights(np.array([header.norm for header in headers]))
        scaled = np.array([ring.combine(row[None], [int(w)]) for row, w in zip(shares, weights, strict=True)])
        noise = gaussian(HINT_FACTOR * weights[:, None].astype(float), *shares.shape)
        noisy = ring.add(scaled, ring.residues(noise))
        ordered = np.take_along_axis(noisy, SecureRandom(seed).permutations(*shares.shape), axis=0)
        own, following = (
            SecureRandom(digest("mask", seed, place % self._holders)).residues(PRIME, shares.size)
            for place in (self._place, self._place + 1)
        )
        return ring.add(ordered, ring.subtract(own, following).reshape(shares.shape))
