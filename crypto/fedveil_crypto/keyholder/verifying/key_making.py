"""One holder's part in making a joint key: offer a nonce, commit, reveal, and check the others' shares."""

import os
from collections.abc import Sequence

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from fedveil_crypto.keyholder.policy import require
from fedveil_crypto.keyholder.verifying.key_share import KeyShare
from fedveil_crypto.randomness import SecureRandom
from fedveil_crypto.threshold import keys, noise, proofs, ring
from fedveil_crypto.threshold.keys import SHARE_POLYNOMIALS, PublicKey, digest_of
from fedveil_proto import fedveil_pb2 as pb

_ONLY_USE = bytes(12)
"""The nonce of a cipher whose key encrypts one message."""


class KeyMaking:
    """Each step can be taken once, in order. `place` is this holder's position among `names`.

    The messages need no signatures. A server that forges one only plays the part of a dishonest holder, and
    the true one then does not sign the key, so no client uses it.
    """

    def __init__(self, names: Sequence[str], place: int) -> None:
        self._names, self._place, self._step = names, place, 0
        self._exchange = X25519PrivateKey.generate()
        self.nonce = self._exchange.public_key().public_bytes_raw()

    def commit(self, nonces: Sequence[bytes]) -> pb.KeyCommitment:
        self._advance(1, nonces, self.nonce)
        random, self._nonces = SecureRandom(), list(nonces)
        self._seed = keys.common_seed(nonces)
        self._relation = keys.share_relation(keys.common_polynomial(self._seed))
        self._secrets = np.concatenate(
            [draw(random, SHARE_POLYNOMIALS) for draw in (noise.ternary, noise.errors)]
        )
        self._share = ring.to_bytes(ring.reduce(self._relation.image(self._secrets)))
        self._shuffle_secret = os.urandom(32)
        others = range(1, len(nonces)) if self._place == 0 else ()
        envelopes = [self._cipher(at).encrypt(_ONLY_USE, self._shuffle_secret, None) for at in others]
        return pb.KeyCommitment(digest=self._statement(self._place, self._share), envelopes=envelopes)

    def reveal(self, commitments: Sequence[pb.KeyCommitment]) -> pb.KeyShare:
        self._digests = [commitment.digest for commitment in commitments] if self._step == 1 else []
        own = self._statement(self._place, self._share) if self._step == 1 else b""
        self._advance(2, self._digests, own)
        if self._place:
            try:
                envelope = commitments[0].envelopes[self._place - 1]
                self._shuffle_secret = self._cipher(0).decrypt(_ONLY_USE, envelope, None)
            except (IndexError, InvalidTag):
                require(False, f"the secret of the shuffles from {self._names[0]} cannot be read")
        return pb.KeyShare(polynomials=self._share, proof=proofs.prove(self._relation, [self._secrets], own))

    def finish(self, shares: Sequence[pb.KeyShare]) -> KeyShare:
        require(self._step == 2 and len(shares) == len(self._names), "the key is not made in this order")
        self._step = 3
        total = ring.reduce(sum(self._checked(at, share) for at, share in enumerate(shares)))  # type: ignore[arg-type]
        key = PublicKey(self._seed + ring.to_bytes(total[0]))
        secret, *helpers = ring.spectrum(self._secrets[:SHARE_POLYNOMIALS])
        by_helpers = np.array([ring.multiply_ternary(key.b, helper.conj()) for helper in helpers])
        square = ring.reduce(ring.multiply_ternary(ring.mirror(total[1:]), secret) + by_helpers)
        return KeyShare(key, secret, square, self._shuffle_secret, first=self._place == 0)

    def _checked(self, at: int, share: pb.KeyShare) -> ring.Residues:
        statement, name = self._statement(at, share.polynomials), self._names[at]
        require(statement == self._digests[at], f"{name}'s share of the key is not the one it committed to")
        polynomials = ring.from_bytes(share.polynomials, SHARE_POLYNOMIALS)
        proven = at == self._place or proofs.verify(self._relation, [polynomials], statement, share.proof)
        require(proven, f"the proof of {name}'s share of the key is wrong")
        return polynomials.astype(np.int64)

    def _advance(self, step: int, parts: Sequence[bytes], own: bytes) -> None:
        require(self._step == step - 1, "the key is not made in this order")
        self._step = -1
        require(len(parts) == len(self._names) and parts[self._place] == own, "this holder's part is missing")
        self._step = step

    def _statement(self, place: int, share: bytes) -> bytes:
        return digest_of(b"fedveil key share 1", self._seed, bytes([place]), share)

    def _cipher(self, other: int) -> ChaCha20Poly1305:
        try:
            shared = self._exchange.exchange(X25519PublicKey.from_public_bytes(self._nonces[other]))
        except ValueError:
            require(False, f"the nonce of {self._names[other]} is not a public key")
        return ChaCha20Poly1305(
            digest_of(b"fedveil shuffle secret 1", self._seed, bytes([other + self._place]), shared)
        )
