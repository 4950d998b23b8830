"""Key holders and clients in this process, with a server that a test can play by hand."""

import os
from dataclasses import replace
from functools import reduce
from unittest.mock import patch

import numpy as np

from fedveil_bench.bare_round import NO_MODEL, BareRound
from fedveil_core.config import Needs, build_config
from fedveil_core.storage.folders import keyholder_folder
from fedveil_crypto import ring
from fedveil_crypto.keyholder.service import KeyHolder
from fedveil_crypto.protocol import common
from fedveil_crypto.protocol.announcements import commit, identity_of
from fedveil_crypto.protocol.chunks import CHUNK_BYTES, ZEROS, unpack_first
from fedveil_crypto.protocol.noise import SUM_BITS, lengthened
from fedveil_crypto.protocol.shares import ADMISSION_WORDS
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.service import Peer
from fedveil_server.rules import needs_of

SIZE = 2000
LINEAR = Needs(distances=True, inner_products=8)


def some_updates(count=3, size=SIZE, seed=0):
    """Of norm 1."""
    updates = np.random.default_rng(seed).normal(size=(count, size))
    return updates / np.linalg.norm(updates, axis=1, keepdims=True)


def cosine(a, b):
    return abs(a @ b) / np.linalg.norm(a) / np.linalg.norm(b)


def divided(x, y):
    """For polynomials in NTT form."""
    return ring.multiply(x, np.array([pow(value, -1, ring.PRIME) for value in y.tolist()], np.uint64))


class Parties(BareRound):
    """Round 1 has begun. `needs` stand in for those of the rule, and `calls` has all that the holders got."""

    def __init__(self, settings=None, size=SIZE, needs=None, *, predictor_size=None, folder=None):
        self.config = build_config({"clients": 3, "rounds": 20, "encryption.workers": 0}, settings or {})
        self.needs, self.folder, self.calls = needs or needs_of(self.config), folder, []
        with patch("fedveil_bench.bare_round.needs_of", return_value=self.needs):
            super().__init__(self.config, size, tap=lambda _, *call: self.calls.append(call))
        if folder:
            self.restart()
        if predictor_size:
            self.terms = self.backend.terms = replace(self.terms, predictor_size=predictor_size)
        self.begin(1)

    def send(self, updates, samples=None):
        """The first clients upload these."""
        rows = zip(self.names, updates, samples or [1] * len(updates), strict=False)
        self.uploads = {name: self.upload(name, *rest) for name, *rest in rows}
        return self.uploads.items()

    def cohort(self, updates, samples=None):
        cohort, drops = self.admit(self.send(updates, samples))
        assert not drops
        return cohort

    def restart(self):
        """The holders keep only what is in their folders."""
        for name, link in self.holders._links.items():
            credentials, folder = (
                self.authority.issue(Peer("keyholder", name)),
                keyholder_folder(self.folder, name),
            )
            self.keyholders[name] = KeyHolder(self.config, self.needs, name, credentials, folder)
            link._service = self.keyholders[name].service

    def tamper(self, method, edit):
        """Let `edit` change the last holder's replies to `method`."""
        *_, link = self.holders._links.values()
        honest = link.call

        def call(called, *arguments):
            reply = honest(called, *arguments)
            if called == method:
                edit(reply)
            return reply

        link.call = call

    def requests(self, method, kind):
        return [kind.FromString(request) for called, request, _ in self.calls if called == method]

    def header(self, name):
        return pb.Header.FromString(self.uploads[name].update[CHUNK_BYTES * self.terms.chunks.count :])

    def freeze(self, headers=None):
        """Return why the holders refuse any of these headers. `challenge` can then be asked."""
        headers, nonce = headers or {name: self.header(name) for name in self.uploads}, os.urandom(32)
        request = pb.Uploads(
            announcements=self.announcements, model=NO_MODEL, commitment=commit(nonce), headers=headers
        )
        frozen = self.holders.ask("Freeze", request, pb.Frozen)
        self.nonces = [nonce, *(each.nonce for each in frozen)]
        return {name: check for each in frozen for name, check in each.failed.items()}

    def challenge(self, names, point=1):
        """Each client's y = point·s + b."""
        request = pb.Challenge(names=names, nonces=self.nonces, point=point.to_bytes(15))
        shares = self.holders.shares("Admit", request, "<u8", len(names), 2, ADMISSION_WORDS)
        return reduce(ring.add, (share[:, 0, : ring.N] for share in shares))

    # The rest is for updates of one chunk, and works modulo the first prime.

    def polynomials(self):
        return common.polynomials(identity_of(self.announcements), range(ZEROS + 1))

    def stored(self, name):
        return self.uploads[name].update[self.terms.chunks.first_bytes(range(ZEROS, ZEROS + 1))]

    def ciphertext(self, name):
        return unpack_first(self.stored(name))[0]

    def key(self, name):
        """As all holders together know it."""
        return reduce(ring.add, (each.attempt.shares._key(name) for each in self.keyholders.values()))

    def decrypt(self, ciphertext, key):
        message = ring.coefficients(ring.add(ciphertext, ring.multiply(self.polynomials()[ZEROS], key)))
        return ring.signed(message)[: self.terms.size] / self.terms.scales.gain

    def raw_sum(self, weights, names=None, ciphertext=None):
        """Σ weight × update ÷ norm, for any weights that the holders allow."""
        names, integers = (
            names or self.names[: len(weights)],
            np.rint(np.multiply(weights, 2**24)).astype(int),
        )
        shares = self.holders.shares(
            "ShareSum", pb.Sum(names=names, weights=integers), "<u4", self.terms.size
        )
        if ciphertext is None:
            ciphertext = ring.combine(np.array(list(map(self.ciphertext, names))), integers.tolist())
        known = ring.coefficients(ciphertext)[: self.terms.size]
        total = reduce(ring.add, (lengthened(share, SUM_BITS) for share in shares), known)
        return ring.signed(total) / self.terms.scales.gain / 2**24
