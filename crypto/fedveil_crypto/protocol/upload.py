"""A client's side: encodes an update, has SEAL encrypt it under a one-time key, and shares that key."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fedveil_core.arrays import Floats, Ints
from fedveil_crypto import ring
from fedveil_crypto.ckks.one_time import OneTimeKey
from fedveil_crypto.pki.signatures import SIGNATURE_BYTES, sign
from fedveil_crypto.protocol import common, shares
from fedveil_crypto.protocol.announcements import identity_of
from fedveil_crypto.protocol.chunks import CHUNK_BYTES, as_slice, pack
from fedveil_crypto.protocol.noise import small_noise
from fedveil_crypto.protocol.norm_proof import Moments
from fedveil_crypto.protocol.terms import Terms
from fedveil_crypto.ring import PRIMES, N
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.channels import Credentials

SHORTEST_NORM, LARGEST_NORM = 1e-100, 1e6
"""A signed norm is zero or within these, so that no product with a weight underflows or overflows."""
DIGEST_BYTES = 32
_SEALED_BYTES = 256


@dataclass(frozen=True)
class Turn:
    """What a client answers: the round's `announcements`, once checked, and the hash of its `model`."""

    client: str
    samples: int
    model: bytes
    announcements: Sequence[pb.Announcement]


def is_possible_norm(norm: float) -> bool:
    return norm == 0 or SHORTEST_NORM <= norm <= LARGEST_NORM


def header_limit(terms: Terms) -> int:
    return SIGNATURE_BYTES + _SEALED_BYTES * len(terms.holders) + DIGEST_BYTES * terms.chunks.count


def upload_limit(terms: Terms) -> int:
    """The most bytes that `encrypt_update` gives."""
    return CHUNK_BYTES * terms.chunks.count + header_limit(terms)


def encrypt_update(terms: Terms, turn: Turn, update: Floats, credentials: Credentials) -> Iterator[bytes]:
    """Yield the ciphertext span by span, and then the header."""
    bound, norm = terms.bound(turn.announcements[0].round), float(np.linalg.norm(update))
    norm *= norm >= SHORTEST_NORM
    message = encode(terms, update, max(norm, bound or 0))
    return encrypt_message(terms, turn, message, bound or norm, credentials)


def encode(terms: Terms, update: Floats, norm: float) -> Iterator[Ints]:
    """The message m, span by span: the update over a `norm` that it does not exceed, at the length L."""
    chunks, left = terms.chunks, terms.scales.norm**2
    factor = np.float64(terms.scales.gain / norm if norm else 0)
    for span in chunks.spans:
        values = np.rint(update[as_slice(chunks.coordinates(span))] * factor).astype(np.int64)
        left -= int(values @ values)
        if span.stop == chunks.count:
            # The spare coefficient makes up the rest, so that ‖m‖ tells nothing about the update.
            # A ballot's squares overflow 64 bits, but what is left does not.
            values = np.append(values, math.isqrt(left % 2**64))
        yield chunks.place(values, span)


def encrypt_message(
    terms: Terms, turn: Turn, message: Iterator[Ints], norm: float, credentials: Credentials
) -> Iterator[bytes]:
    identity, drawn = identity_of(turn.announcements), [shares.Share.draw() for _ in terms.holders]
    key, pad = shares.joined(drawn)
    cipher, header = OneTimeKey(key), pb.Header(samples=turn.samples, norm=norm)
    moments, gram = Moments(0, np.zeros_like(key)), np.zeros_like(key)
    for span, coefficients in zip(terms.chunks.spans, message, strict=True):
        a = [common.polynomials(identity, span, prime) for prime in PRIMES]
        # SEAL's own error is too narrow to leave enough of it hidden behind the holders' answers.
        plain = ring.transform_fully(coefficients + small_noise(len(span), N))
        c = cipher.encrypt(plain, np.stack(a, axis=1))
        moments += Moments.of(a, [c[:, 0], c[:, 1]])
        gram = ring.add_fully(gram, np.array(list(map(common.gram, a, PRIMES))))
        packed = pack(c)
        if terms.shuffles:
            header.digests += chunk_digests(packed, len(span))
        yield packed
    complete = shares.with_quadratic(drawn, moments.quadratic(key, pad, gram))
    for share, announcement in zip(complete, turn.announcements, strict=True):
        header.shares.append(share.seal(announcement.key, identity, turn.client))
    header.signature.CopyFrom(sign(shares.statement(header, identity, turn.client, turn.model), credentials))
    yield header.SerializeToString()


def chunk_digests(packed: bytes, count: int) -> bytes:
    """Of the words that hold the first `count` chunks' residues modulo the first prime."""
    view = memoryview(packed)
    return b"".join(hashlib.sha256(view[8 * N * at : 8 * N * (at + 1)]).digest() for at in range(count))
