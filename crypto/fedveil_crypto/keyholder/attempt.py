"""A holder's answers in one attempt at a round, in the order of docs/security/protocol.md."""

import hashlib
import math
import os
from collections.abc import Sequence

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedveil_core.arrays import Floats
from fedveil_core.errors import FedveilError
from fedveil_core.statistics import Statistic
from fedveil_crypto import ring
from fedveil_crypto.keyholder.circuits import CircuitOpener
from fedveil_crypto.keyholder.disclosure_log import DisclosureLog
from fedveil_crypto.keyholder.key_shares import KeyShares
from fedveil_crypto.keyholder.policy import Policy, deny_unless, require
from fedveil_crypto.keyholder.shuffle import Shuffle
from fedveil_crypto.pki.signatures import is_signed_by
from fedveil_crypto.protocol.announcements import announce, commit, identity_of, require_announced
from fedveil_crypto.protocol.chunks import ZEROS, overlap, unpack_first
from fedveil_crypto.protocol.common import RangeRows
from fedveil_crypto.protocol.shares import Share, statement
from fedveil_crypto.protocol.upload import DIGEST_BYTES, is_possible_norm
from fedveil_crypto.ring import N, Residues
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.arrays import unpack_array
from fedveil_proto.transport.channels import Credentials
from fedveil_proto.transport.errors import Code, Refused
from fedveil_proto.transport.service import Peer


class Attempt:
    """Of the holder with this `name`. All its secrets go when this object does."""

    def __init__(self, policy: Policy, name: str, credentials: Credentials, log: DisclosureLog) -> None:
        self._policy, self._terms, self._log = policy, policy.terms, log
        self._place, self._trusted = policy.terms.holders.index(name), credentials.trusted
        self._key: X25519PrivateKey | None = X25519PrivateKey.generate()
        self._nonce, public = os.urandom(32), self._key.public_key().public_bytes_raw()
        self.announcement = announce(policy.round, policy.terms, public, self._nonce, credentials)
        self.circuits = CircuitOpener(policy, log)
        self._identity, self._commitments = b"", [b""]
        self.shares = KeyShares(self._terms, b"", {})
        self._shuffle: Shuffle | None = None
        self._vectors: tuple[int, Residues, Floats] | None = None
        """If this holder verifies: how many spans have come, and their questions and products so far."""

    def freeze(self, request: pb.Uploads) -> pb.Frozen:
        """Fix the uploads, and only then reveal the nonce: an update that knew a row could align with it."""
        self._policy.allow_freeze()
        key, self._key, announcements = self._key, None, request.announcements
        assert key is not None
        try:
            require_announced(announcements, self._policy.round, self._terms, self._trusted, "this holder")
        except FedveilError as error:
            raise Refused(Code.FAILED_PRECONDITION, str(error)) from None
        deny_unless(announcements[self._place] == self.announcement, "the round has another key in its place")
        self._identity = identity_of(announcements)
        self._commitments = [request.commitment, *(each.commitment for each in announcements)]
        reply, shares = pb.Frozen(nonce=self._nonce), {}
        for client, header in request.headers.items():
            if isinstance(share := self._open(key, client, header, request.model), str):
                reply.failed[client] = share
            else:
                shares[client], self._policy.headers[client] = share, header
        self.shares = KeyShares(self._terms, self._identity, shares)
        if self._terms.shuffles:
            self._shuffle = Shuffle(key, [each.key for each in announcements], self._place, self._identity)
            reply.envelopes.extend(self._shuffle.envelopes())
        return reply

    def _open(self, key: X25519PrivateKey, client: str, header: pb.Header, model: bytes) -> Share | str:
        """The client's share, or the check that its header fails."""
        signed = statement(header, self._identity, client, model)
        known = client in self._terms.clients
        if not (known and is_signed_by(Peer("client", client), signed, header.signature, self._trusted)):
            return "signature"
        if len(header.shares) != len(self._terms.holders) or not is_possible_norm(header.norm):
            return "form"
        if not self._policy.ledger.covers(client):
            return "budget"
        try:
            return Share.unseal(header.shares[self._place], key, self._identity, client)
        except (InvalidTag, ValueError):
            return "share"

    def admit(self, request: pb.Challenge) -> pb.Shares:
        names, nonces = list(request.names), list(request.nonces)
        deny_unless(list(map(commit, nonces)) == self._commitments, "the nonces are not those committed to")
        if self._shuffle is not None:
            self._shuffle.adopt(request.envelopes)
        require(len(request.point) <= 16, "bad point")
        self._policy.allow_admission(names, (nonces, request.point))
        # Both learn the signed norm and the row count. The projections are lost in their noise.
        self._log.record("admission", released=2, seen=2, clients=names)
        rows = RangeRows.tossed(self._identity, nonces, self._terms.chunks)
        point = int.from_bytes(request.point)
        return _shares(np.array([self.shares.admission(name, rows, point) for name in names]))

    def take_vectors(self, request: pb.Vectors) -> pb.Nothing:
        """The spans come in order, and the first one starts a new set of vectors."""
        terms, spans, count = self._terms, self._terms.chunks.spans, request.count
        deny_unless(terms.verify, "the terms keep the vectors from the key holders")
        require(0 < count <= max(terms.plane_products, terms.inner_products), "bad number of vectors")
        if request.span == 0:
            self._vectors = 0, np.zeros((count, N), np.uint64), np.zeros((count, count))
        done, questions, gram = self._vectors or (-1, np.zeros(0, np.uint64), np.zeros(0))
        require(request.span == done < len(spans) and count == len(gram), "a span is out of turn")
        span = spans[done]
        vectors = unpack_array(request.values, "<i4", count, len(terms.chunks.coordinates(span)))
        questions, floats = ring.add(questions, self.shares.questions(span, vectors)), vectors.astype(float)
        self._vectors = done + 1, questions, gram + floats @ floats.T
        return pb.Nothing()

    def share_products(self, request: pb.Questions) -> pb.Shares:
        names, gram = list(request.names), None
        if self._terms.verify:
            whole = self._vectors is not None and self._vectors[0] == len(self._terms.chunks.spans)
            deny_unless(whole, "this holder answers only for vectors that it has seen")
            assert self._vectors is not None
            (_, questions, gram), self._vectors = self._vectors, None
        else:
            questions = ring.received(request.questions, -1, N)
        sigmas = self._policy.allow_products(names, len(questions), gram, planes=request.planes)
        if gram is not None:
            self._log.record("vectors", released=0, seen=len(questions) * self._terms.size)
        kind = "plane-products" if request.planes else "inner-products"
        self._log.record(kind, released=len(questions), seen=0, clients=names)
        return pb.Shares(values=self.shares.products(names, questions, sigmas))

    def blind_keys(self, request: pb.Clients) -> pb.Shares:
        self._policy.allow_blinding(names := list(request.names))
        return _shares(self.shares.blinded_keys(names))

    def share_pairs(self, request: pb.Questions) -> pb.Shares:
        self._policy.allow_pairs(names := list(request.names))
        questions = ring.received(request.questions, len(names), N)
        zeros = ring.received(request.zeros, len(names), ZEROS * N)
        self._log.record("distances", released=math.comb(len(names), 2), seen=0)
        return pb.Shares(values=self.shares.pairs(names, questions, zeros))

    def share_sum(self, request: pb.Sum) -> pb.Shares:
        names, weights, chunks = list(request.names), np.array(request.weights, np.int64), self._terms.chunks
        part = self._terms.part(generator=request.generator)
        require(request.span < len(chunks.spans), "no such span")
        coordinates = overlap(chunks.coordinates(chunks.spans[request.span]), part)
        require(bool(coordinates), "that span holds nothing of the part")
        sigma = self._policy.allow_sum(names, weights, generator=request.generator, span=request.span)
        self._log.record_once("aggregate", released=len(part), seen=len(names), generator=request.generator)
        return pb.Shares(values=self.shares.weighted_sum(names, weights, coordinates, sigma))

    def share_shuffled(self, request: pb.Shuffle) -> pb.Shares:
        names, chunk = list(request.names), request.chunk
        coordinates = self._terms.chunks.coordinates(range(chunk, chunk + 1))
        require(bool(coordinates), "no such chunk")
        self._policy.allow_shuffle(names, Statistic(request.statistic, request.count), chunk)
        assert self._shuffle is not None
        headers = [self._policy.headers[name] for name in names]
        shares = self.shares.masks(names, coordinates)
        if self._place == 0:
            # A server that could alter a ciphertext would mark its values, and find them again.
            signed = [header.digests[DIGEST_BYTES * chunk :][:DIGEST_BYTES] for header in headers]
            shown = _digests(request.ciphertexts)
            deny_unless(shown == signed, "a ciphertext is not the one that was signed")
            values = ring.coefficients(np.concatenate(list(map(unpack_first, request.ciphertexts))))
            shares = ring.add(shares, values[:, : len(coordinates)])
        self._log.record_once("shuffled-values", released=len(names) * self._terms.size, seen=0)
        return _shares(self._shuffle.of(shares, headers, chunk))

    def reencrypt(self, request: pb.Masked) -> pb.Ciphertexts:
        return self.circuits.reencrypt(request, self.shares)


def _digests(contents: Sequence[bytes]) -> list[bytes]:
    return [hashlib.sha256(content).digest() if len(content) == 8 * N else b"?" for content in contents]


def _shares(values: Residues) -> pb.Shares:
    return pb.Shares(values=values.astype("<u8", copy=False).tobytes())
