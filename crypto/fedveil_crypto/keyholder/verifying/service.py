"""A verifying holder's calls. None of them takes a ciphertext to decrypt."""

import hmac
import itertools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_core.statistics import Statistic
from fedveil_crypto.keyholder.base import BaseKeyHolder, Operations
from fedveil_crypto.keyholder.policy import key_rounds, require
from fedveil_crypto.keyholder.verifying.held_uploads import HeldUploads
from fedveil_crypto.keyholder.verifying.key_making import KeyMaking
from fedveil_crypto.keyholder.verifying.key_share import KeyShare
from fedveil_crypto.keyholder.verifying.policy import VerifyingPolicy
from fedveil_crypto.pki.signed_keys import RUN_NAME_BYTES
from fedveil_crypto.threshold import keys, proofs, ring, shares, uploads
from fedveil_crypto.threshold.encoding import MOST_PARAMETERS, Encoding
from fedveil_crypto.threshold.share_checks import TESTS, ProductTest, ShareTest, SumTest, commit
from fedveil_crypto.threshold.terms import mismatch
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.channels import Credentials
from fedveil_proto.transport.chunks import TRANSFER_BYTES
from fedveil_proto.transport.errors import Code, Refused
from fedveil_proto.transport.service import SMALL_BYTES, require_protocol

_KEY_SHARE_BYTES = keys.SHARE_POLYNOMIALS * ring.POLYNOMIAL_BYTES + proofs.proof_bytes(keys.SHARE_NORMS) + 64


class VerifyingKeyHolder(BaseKeyHolder):
    """`name` is this one among the `holders`. `terms` gives the settings that it signs into a key."""

    def __init__(
        self,
        policy: VerifyingPolicy,
        name: str,
        holders: Sequence[str],
        terms: Callable[[Encoding], str],
        rotate_every: int,
        credentials: Credentials,
        log: Path | None,
    ) -> None:
        self._policy, self._holders, self._place = policy, holders, holders.index(name)
        self._terms, self._rotate_every, self._credentials = terms, rotate_every, credentials
        self._share: KeyShare | None = None
        self._making: KeyMaking | None = None
        self._held: HeldUploads | None = None
        self._pending: tuple[ShareTest, bytes, pb.TestAnswer] | None = None
        self._purpose: tuple[pb.KeyScope, Encoding] | None = None
        names_bytes = SMALL_BYTES + 80 * len(policy.clients)
        operations: Operations = {
            "OpenRound": (pb.RoundOpening, self._open_round, "keys", SMALL_BYTES),
            "CommitKey": (pb.KeyOffers, self._commit_key, "keys", SMALL_BYTES),
            "RevealKey": (pb.KeyCommitments, self._reveal_key, "keys", SMALL_BYTES),
            "SignKey": (pb.KeyShares, self._sign_key, "keys", len(holders) * _KEY_SHARE_BYTES),
            "CheckUpload": (pb.SignedUpload, self._check_upload, "admission", TRANSFER_BYTES),
            "ShareProducts": (pb.ProductRequest, self._share_products, "planes", TRANSFER_BYTES),
            "ShareDistances": (pb.Clients, self._share_distances, "distances", names_bytes),
            "ShareSum": (pb.SumRequest, self._share_sum, "aggregation", TRANSFER_BYTES),
            "ShareStatistic": (pb.StatisticRequest, self._share_statistic, "aggregation", names_bytes),
            "AnswerTest": (pb.TestSeed, self._answer_test, "aggregation", SMALL_BYTES),
            "CloseRound": (pb.Epoch, self._close_round, "aggregation", SMALL_BYTES),
            "Leave": (pb.Nothing, self._leave, "aggregation", SMALL_BYTES),
        }
        super().__init__("VerifyingKeyHolder", operations, log)

    @property
    def key_share(self) -> KeyShare:
        """The audit uses it to play a holder that sides with the server."""
        assert self._share is not None
        return self._share

    def _epoch(self) -> bytes | None:
        return self._share.key.epoch if self._share and self._held else None

    def _open_round(self, request: pb.RoundOpening) -> pb.KeyOffer:
        require_protocol(request.protocol)
        require(len(request.run) == RUN_NAME_BYTES, "bad name of the run")
        require(0 < request.predictor_size <= request.size <= MOST_PARAMETERS, "bad size of the model")
        encoding, before = Encoding(request.size, request.predictor_size), self._disclosures
        if difference := mismatch(request.terms, self._terms(encoding), "the server", "the key holder"):
            raise Refused(Code.FAILED_PRECONDITION, difference)
        self._end_round()
        if not self._policy.open_round(request.round, encoding):
            return pb.KeyOffer(spent=True)
        first, last = key_rounds(request.round, self._rotate_every, self._policy.rounds)
        purpose = pb.KeyScope(run=request.run, first_round=first, last_round=last), encoding
        # A key never serves a round twice, so no ciphertext is ever answered for twice.
        if request.round <= before.round or purpose != self._purpose:
            self._share, self._purpose = None, purpose
        attempt = before.attempt + 1 if request.round == before.round else 1
        self._disclosures = replace(before, round=request.round, attempt=attempt)
        self._making, self._held = KeyMaking(self._holders, self._place), HeldUploads()
        return pb.KeyOffer(epoch=self._epoch(), nonce=self._making.nonce)

    def _key_making(self) -> KeyMaking:
        if self._making is None:
            raise Refused(Code.ABORTED, "the key holder is not making a key; begin the round again")
        self._share = None
        return self._making

    def _commit_key(self, request: pb.KeyOffers) -> pb.KeyCommitment:
        return self._key_making().commit([offer.nonce for offer in request.offers])

    def _reveal_key(self, request: pb.KeyCommitments) -> pb.KeyShare:
        return self._key_making().reveal(request.commitments)

    def _sign_key(self, request: pb.KeyShares) -> pb.SignedKey:
        self._share, self._making = self._key_making().finish(request.shares), None
        assert self._purpose is not None
        scope, encoding = self._purpose
        return keys.endorse(self._share.key, scope, self._terms(encoding), self._credentials)

    def _check_upload(self, request: pb.SignedUpload) -> pb.UploadVerdict:
        # From here on the round has its key.
        self._making, client, encoding = None, request.client, self._encoding
        if not self._policy.allow_upload(client, request.model):
            return pb.UploadVerdict(failed="budget")
        turn = uploads.Turn(client, self._policy.round.number, request.model, request.samples)
        authority = self._credentials.authority
        if failed := uploads.check_upload(self.key_share.key, encoding, request.parts, turn, authority):
            return pb.UploadVerdict(failed=failed)
        assert self._held is not None
        self._held.add(client, request.parts[:-1])
        self._policy.admit(client, uploads.declared_norm(request.parts, encoding), request.samples)
        self._disclosures.record("admission", released=1, seen=1, client=client)
        share = self.key_share.of_inner_products(self._uploads([client]), encoding, [(client, client)])
        return pb.UploadVerdict(share=share)

    def _share_products(self, request: pb.ProductRequest) -> pb.Shares:
        encoding, names = self._encoding, list(request.names)
        require({len(each) for each in request.vectors} == {4 * encoding.size}, "bad length of a vector")
        vectors = np.array([np.frombuffer(each, "<f4") for each in request.vectors])
        noise = self._policy.allow_products(names, vectors, planes=request.planes)
        kind, held = "plane-products" if request.planes else "inner-products", self._uploads(names)
        for name in names:
            self._disclosures.record(kind, released=len(vectors), seen=0, client=name)
        values = self.key_share.of_products(held, encoding, vectors, np.hypot(noise, shares.LINEAR_FLOODING))
        test = ProductTest(self.key_share.key, encoding, held, vectors)
        return pb.Shares(values=values.tobytes(), commitment=self._commit(test, request.tests), noise=noise)

    def _share_distances(self, request: pb.Clients) -> pb.Shares:
        self._policy.allow_distances(names := list(request.names))
        pairs = list(itertools.combinations(names, 2))
        require(bool(pairs), "a distance takes two clients")
        self._disclosures.record("distances", released=len(pairs), seen=0)
        return pb.Shares(values=self.key_share.of_inner_products(self._uploads(names), self._encoding, pairs))

    def _share_sum(self, request: pb.SumRequest) -> pb.Shares:
        encoding, names = self._encoding, list(request.names)
        asked = [
            (part, each)
            for part, each in zip(encoding.parts, request.parts, strict=False)
            if part and each.factors
        ]
        require(bool(asked), "no part has weights")
        weights = [(np.array(each.chosen), np.array(each.factors, np.int64)) for _, each in asked]
        noise, held = self._policy.allow_sum(names, weights), self._uploads(names)
        parts = [(part, factors) for (part, _), (_, factors) in zip(asked, weights, strict=True)]
        self._disclosures.record("aggregate", released=sum(len(part) for part, _ in parts), seen=0)
        values = b"".join(
            self.key_share.of_sum(held, encoding, *part, math.hypot(sigma, shares.LINEAR_FLOODING)).tobytes()
            for part, sigma in zip(parts, noise, strict=True)
        )
        test = SumTest(self.key_share.key, encoding, held, parts)
        return pb.Shares(values=values, commitment=self._commit(test, request.tests), noise=noise)

    def _share_statistic(self, request: pb.StatisticRequest) -> pb.Shares:
        names, statistic, now = (
            list(request.names),
            Statistic(request.statistic, request.count),
            self._policy.round,
        )
        self._policy.allow_statistic(names, statistic, request.chunk)
        weights, _ = shares.statistic_weights(np.array([now.norms[name] for name in names]))
        values = self.key_share.of_shuffled(
            self._uploads(names), now.encoding, weights, now.number, request.chunk
        )
        if len(self._holders) > 1:
            self._disclosures.record("shuffled-values", released=values.size, seen=0)
            return pb.Shares(values=values.tobytes())
        # The only holder's share is the plaintext, so the server need not see more than the statistic.
        self._disclosures.record("statistic", released=values.shape[1], seen=values.size)
        result: Floats = np.rint(statistic(values.view(np.int64).astype(float)))
        return pb.Shares(values=result.astype("<i8").tobytes())

    def _commit(self, test: ShareTest, ciphertexts: bytes) -> bytes:
        """An answer is flooded but not noised, so under differential privacy none is given."""
        if not ciphertexts or self._policy.noise is not None:
            return b""
        polynomials = ring.from_bytes(ciphertexts, TESTS, shares.LINEAR_PRIMES).astype(np.int64)
        values = self.key_share.of_tests(polynomials, test.encoding, test.sigma)
        answer = pb.TestAnswer(values=values.tobytes(), salt=os.urandom(32))
        self._pending = test, ciphertexts, answer
        return commit(answer.values, answer.salt)

    def _answer_test(self, request: pb.TestSeed) -> pb.TestAnswer:
        require(self._pending is not None, "no test is waiting for its seed")
        assert self._pending is not None
        (test, ciphertexts, answer), self._pending = self._pending, None
        self._require_rebuilt(test, request.seed, ciphertexts)
        return answer

    def _require_rebuilt(self, test: ShareTest, seed: bytes, ciphertexts: bytes) -> None:
        if not hmac.compare_digest(test.ciphertexts(seed)[1], ciphertexts):
            raise Refused(Code.PERMISSION_DENIED, "the test is not the combination that its seed gives")

    def _close_round(self, _: pb.Epoch) -> pb.Costs:
        self._end_round()
        return self._take_costs()

    def _leave(self, _: pb.Nothing) -> pb.Nothing:
        self._end_round()
        self._share = None
        self.finished.set()
        return pb.Nothing()

    def _end_round(self) -> None:
        if self._held is not None:
            self._held.close()
        self._held = self._making = self._pending = None

    @property
    def _encoding(self) -> Encoding:
        return self._policy.round.encoding

    def _uploads(self, names: Sequence[str]) -> uploads.Uploads:
        assert self._held is not None
        return self._held.of(names)
