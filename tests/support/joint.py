"""Verifying key holders and clients in this process, with a server that a test can play by hand."""

import hashlib
from functools import partial

import numpy as np

from fedveil._parties.serving import keyholders_of
from fedveil_client.joint_encryption import JointEncryption
from fedveil_core.config import Needs, build_config
from fedveil_core.costs import CostMeter
from fedveil_core.privacy.keyholder_noise import update_bound
from fedveil_crypto.keyholder.assembly import build_verifying_keyholder
from fedveil_crypto.pki.certificates import Authority
from fedveil_crypto.threshold.encoding import Encoding
from fedveil_crypto.threshold.terms import terms_of
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.service import SERVER, LocalLink, Peer
from fedveil_server.admission import Submission
from fedveil_server.backends.threshold.backend import ThresholdBackend
from fedveil_server.backends.threshold.holders import Holders

EVERYTHING = Needs(planes=True, first_order=True, distances=True, statistic=True, inner_products=8)
NO_MODEL = hashlib.sha256(b"").digest()


class Joint:
    def __init__(self, settings=None, size=300, predictor_size=None, needs=EVERYTHING, folder=None):
        base = {"clients": 3, "rounds": 1000, "encryption": {"verify": True, "rotate_every": 1000}}
        self.config = config = build_config(base, settings or {})
        self.needs, self.folder, self.authority = needs, folder, Authority()
        self.encoding, self.peers = Encoding(size, predictor_size or size), keyholders_of(config)
        self.holders = {peer.name: self.new_holder(peer) for peer in self.peers}
        self.links = {name: LocalLink(each.service, SERVER) for name, each in self.holders.items()}
        terms, bound = terms_of(config, needs, self.encoding), partial(update_bound, config)
        self.calls = Holders(self.links, CostMeter())
        self.backend = ThresholdBackend(self.encoding, self.calls, terms, config.min_cohort, 1e5, bound)
        self.clients = {
            name: JointEncryption(
                name, self.authority.issue(Peer("client", name)), self.peers, self.encoding, terms, bound
            )
            for name in config.client_names
        }
        self.names, self.round = list(self.clients), 0

    def new_holder(self, peer):
        folder = self.folder and self.folder / peer.name
        return build_verifying_keyholder(
            self.config, self.needs, peer.name, self.authority.issue(peer), folder
        )

    def restart(self, at):
        peer = self.peers[at]
        self.holders[peer.name] = self.new_holder(peer)
        self.links[peer.name]._service = self.holders[peer.name].service

    def begin(self, number=None):
        self.round = number or self.round + 1
        self.key = self.backend.begin(self.round)
        for client in self.clients.values():
            client.adopt(self.key)
        return self

    def encrypt(self, name, update, model=b"", samples=10):
        return list(self.clients[name].encrypt(pb.Task(round=self.round, model=model), update, samples))

    def admit(self, uploads, samples=None):
        submissions = {
            name: Submission(pb.Upload(samples=(samples or {}).get(name, 10)), parts)
            for name, parts in uploads.items()
        }
        return self.backend.admit(submissions, None)

    def cohort(self, updates, samples=None):
        """Begin the next round, and have these updates admitted."""
        self.begin()
        counts = dict(zip(self.names, samples or [10] * len(updates), strict=False))
        pairs = zip(self.names, updates, strict=False)
        self.uploads = {name: self.encrypt(name, update, samples=counts[name]) for name, update in pairs}
        cohort, drops = self.admit(self.uploads, counts)
        assert not drops
        return cohort

    def tamper(self, at, method, edit):
        """Let `edit` change that holder's replies to `method`."""
        link = self.links[self.peers[at].name]

        def call(called, *arguments):
            reply = LocalLink.call(link, called, *arguments)
            if called == method:
                edit(reply)
            return reply

        link.call = call

    def stop_tampering(self):
        for link in self.links.values():
            vars(link).pop("call", None)


def some_updates(count=3, size=300, seed=0):
    return np.random.default_rng(seed).normal(size=(count, size)) / np.sqrt(size)
