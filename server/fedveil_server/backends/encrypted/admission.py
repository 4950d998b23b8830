"""Steps 3 and 4 of the protocol: the holders freeze the uploads, and help to show that each is short."""

import operator
import os
import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from fedveil_crypto import ring
from fedveil_crypto.protocol import ciphertexts
from fedveil_crypto.protocol.announcements import commit
from fedveil_crypto.protocol.chunks import CHUNK_BYTES
from fedveil_crypto.protocol.ciphertexts import Examined
from fedveil_crypto.protocol.common import RangeRows
from fedveil_crypto.protocol.shares import ADMISSION_WORDS
from fedveil_crypto.protocol.upload import header_limit, is_possible_norm
from fedveil_crypto.ring import PRIMES, Q
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.chunks import parse
from fedveil_proto.transport.errors import Refused
from fedveil_server.admission import Drop, Submission, check_norm
from fedveil_server.backends.encrypted.uploads import Attempt, EncryptedUpload, in_groups

_REASONS = {
    "form": "it is not an encrypted update of this model, followed by a header",
    "signature": "its signature is not this client's for this round and model",
    "share": "its share of the key cannot be opened",
    "budget": "the client's privacy budget is spent",
    "range": "it decrypts to huge values: a forgery, another key, a damaged bit, or a holder's wrong share",
    "proof": "the proof of its norm is wrong, or a key holder's share is",
    "declared norm": "it does not have the norm that it declares, or a key holder's share is wrong",
}
_BATCH = 64
"""So many uploads are admitted at a time, so that memory does not grow with their number."""


def read_upload(attempt: Attempt, name: str, submission: Submission, cap: float) -> EncryptedUpload | Drop:
    """The checks that need no key holder. `cap` is the largest norm to admit."""
    terms, body = attempt.terms, submission.update
    length = CHUNK_BYTES * terms.chunks.count
    try:
        header = parse(bytes(body[length : length + header_limit(terms)]), pb.Header)
    except Refused:
        return _drop("form")
    # The header goes on to the holders, where deeply nested fields would spoil the whole request.
    header.DiscardUnknownFields()
    # Another machine may round a learning rate's schedule differently.
    if drop := check_norm(header.norm, min(terms.bound(attempt.number) or cap, cap) * (1 + 1e-12)):
        return drop
    if header.samples != submission.upload.samples or not is_possible_norm(header.norm):
        return _drop("form")
    return EncryptedUpload(name, header, body[:length])


def admit(
    attempt: Attempt, uploads: Sequence[EncryptedUpload], model: bytes
) -> tuple[list[EncryptedUpload], dict[str, Drop]]:
    """Return the admitted uploads, and why the others are not. `model` is the hash of the round's model."""
    holders, nonce = attempt.holders, os.urandom(32)
    headers, announcements = {each.name: each.header for each in uploads}, holders.announcements.values()
    request = pb.Uploads(announcements=announcements, model=model, commitment=commit(nonce), headers=headers)
    frozen = holders.ask("Freeze", request, pb.Frozen)
    drops = {
        client: _drop(check if check in _REASONS else "form", f", says {holder}")
        for holder, reply in zip(holders.announcements, frozen, strict=True)
        for client, check in reply.failed.items()
        if client in headers
    }

    # The uploads are fixed, here and at the holders, so the rows and the point may now be known.
    nonces, point = [nonce, *(each.nonce for each in frozen)], secrets.randbelow(Q)
    rows = RangeRows.tossed(attempt.identity, nonces, attempt.terms.chunks)
    challenge = partial(pb.Challenge, nonces=nonces, point=point.to_bytes(15), envelopes=frozen[0].envelopes)
    [gram] = attempt.sum_over_spans(
        "admission", ciphertexts.grams, lambda _, span: (attempt.identity, span), [None], ring.add_fully
    )
    admitted = []
    for batch in in_groups([each for each in uploads if each.name not in drops], _BATCH):
        asked = challenge(names=[each.name for each in batch])
        shares = holders.shares("Admit", asked, "<u8", len(batch), len(PRIMES), ADMISSION_WORDS)
        answers = reduce(ring.add_fully, (share % np.array(PRIMES, np.uint64)[:, None] for share in shares))
        for upload, seen, answer in zip(batch, _examine(attempt, rows, batch), answers, strict=True):
            check = seen.failure(answer, point, gram, attempt.terms.scales)
            if check or seen.digests != upload.header.digests:
                drops[upload.name] = _drop(check or "form")
            else:
                digest = seen.moments.digest[0].copy() if attempt.terms.peers else None
                admitted.append(replace(upload, digest=digest))
    return admitted, drops


def _examine(attempt: Attempt, rows: RangeRows, uploads: Sequence[EncryptedUpload]) -> list[Examined]:
    def arguments(group: Sequence[EncryptedUpload], span: range) -> tuple[object, ...]:
        stored = [each.ciphertext[attempt.terms.chunks.whole_bytes(span)] for each in group]
        return attempt.identity, rows, span, stored, attempt.terms.shuffles

    def add(a: list[Examined], b: list[Examined]) -> list[Examined]:
        return list(map(operator.add, a, b))

    # Small groups, so that a model of one span keeps several workers busy too.
    groups = attempt.sum_over_spans("admission", ciphertexts.examine, arguments, in_groups(uploads, 4), add)
    return [each for group in groups for each in group]


def _drop(check: str, source: str = "") -> Drop:
    return Drop(check, _REASONS[check] + source)
