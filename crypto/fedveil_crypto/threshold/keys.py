"""The joint public key: each holder's public share of it, and the signatures with which clients get it."""

import hashlib
import math
import struct
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fedveil_core.arrays import Ints
from fedveil_core.errors import FedveilError
from fedveil_crypto.pki.signatures import is_signed_by, sign
from fedveil_crypto.randomness import SecureRandom
from fedveil_crypto.threshold import ring
from fedveil_crypto.threshold.noise import ERROR_SIGMA, TERNARY_SIGMA
from fedveil_crypto.threshold.proofs import Relation
from fedveil_crypto.threshold.ring import N, Residues, Spectrum
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.channels import Credentials
from fedveil_proto.transport.service import Peer

SEED_BYTES = 32
DIGITS = (range(5), range(5, 9), range(9, 13))
"""Groups of primes. A polynomial modulo one group is short enough to multiply the errors of a share."""
SHARE_POLYNOMIALS = 1 + len(DIGITS)
"""b, and an h for each digit."""
SHARE_NORMS = [
    sigma * math.sqrt(N) for sigma in (TERNARY_SIGMA, ERROR_SIGMA) for _ in range(SHARE_POLYNOMIALS)
]
"""Of a share's secrets: s and the u's, and then the errors."""


def common_seed(nonces: Sequence[bytes]) -> bytes:
    return digest_of(b"fedveil common polynomial 1", *nonces)


def common_polynomial(seed: bytes) -> Spectrum:
    """The limb spectra of a."""
    return ring.limb_spectra(ring.uniform(SecureRandom(seed)))


def share_relation(a: Spectrum) -> Relation:
    """b = −a·s + e, and for each digit, h = a(X⁻¹)·u + g·s + e, where g is 1 at its primes alone."""
    mirrored = a.conj()

    def image(secrets: Ints) -> Ints:
        factors, errors = np.split(secrets, 2)
        secret, *helpers = ring.spectrum(factors)
        share = np.array([-ring.multiply(a, secret), *(ring.multiply(mirrored, each) for each in helpers)])
        for h, digit in zip(share[1:], DIGITS, strict=True):
            h[digit] += factors[0]
        return share + errors[:, None]

    return Relation(image, SHARE_NORMS)


class PublicKey:
    """(a, b), read from the seed of a and the residues of b."""

    def __init__(self, content: bytes) -> None:
        self.content, self.epoch = content, hashlib.sha256(content).digest()
        self.b: Residues = ring.from_bytes(content[SEED_BYTES:], 1)[0].astype(np.int64)

    @cached_property
    def spectra(self) -> Spectrum:
        """The limb spectra of b and of a, of shape (2 limbs, 2, primes, N/2)."""
        return np.stack([ring.limb_spectra(self.b), common_polynomial(self.content[:SEED_BYTES])], axis=1)


def endorse(key: PublicKey, scope: pb.KeyScope, terms: str, credentials: Credentials) -> pb.SignedKey:
    """The key with one holder's signature. The server adds the others'."""
    signed = pb.SignedKey(epoch=key.epoch, public_key=key.content, scope=scope, terms=terms)
    signed.endorsements.append(sign(_statement(signed), credentials))
    return signed


def require_endorsed(signed: pb.SignedKey, holders: Sequence[Peer], authority: bytes) -> None:
    """Refuse a key unless each of the `holders` signed it, with its scope and terms."""
    statement = _statement(signed)
    for at, holder in enumerate(holders):
        if not any(is_signed_by(holder, statement, each, authority) for each in signed.endorsements[at:][:1]):
            raise FedveilError(
                f"the public key is not signed by {holder.name} as a verifying key holder; nothing was "
                "encrypted under it."
            )


def digest_of(*parts: bytes) -> bytes:
    """No two sequences of parts give the same digest."""
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()


def _statement(signed: pb.SignedKey) -> bytes:
    scope = signed.scope
    rounds = struct.pack("<II", scope.first_round, scope.last_round)
    return digest_of(b"fedveil joint key 1", signed.public_key, scope.run, rounds, signed.terms.encode())
