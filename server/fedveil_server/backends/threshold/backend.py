"""Joint keys and admission. The server relays, and adds up the holders' shares."""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fedveil_core.costs import Costs
from fedveil_core.errors import FedveilError
from fedveil_crypto.ckks.wire import Malformed
from fedveil_crypto.pki.signed_keys import RUN_NAME_BYTES
from fedveil_crypto.threshold import shares, uploads
from fedveil_crypto.threshold.encoding import Encoding
from fedveil_crypto.threshold.keys import PublicKey
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.arrays import pack_floats
from fedveil_proto.transport.service import PROTOCOL
from fedveil_server.admission import Drop, Submission, check_norm
from fedveil_server.backends.base import ENVELOPE_BYTES, Backend, RoundSpent
from fedveil_server.backends.ckks.keyholder_client import RoundLost
from fedveil_server.backends.threshold.cohort import ThresholdCohort
from fedveil_server.backends.threshold.holders import Holders
from fedveil_server.cohort import OpenableCohort, RoundContext
from fedveil_server.records import Record, note_costs

_FAILURES = {
    "form": "it is not a set of ciphertexts with an attestation",
    "signature": "its signature is not this client's for this key, round and model",
    "proof": "its proof is wrong",
    "budget": "the client's privacy budget is spent",
}
_FALSE_NORM = Drop(
    "declared norm", "it does not have the norm that it declares, or a key holder's share is wrong"
)
_NORM_TOLERANCE = 1e-5


@dataclass
class ThresholdBackend(Backend):
    """`terms` are those of the server's own config, which every holder compares with its own.

    `bound` gives a round's clip norm if the holders add noise for differential privacy, and otherwise None.
    """

    encoding: Encoding
    holders: Holders
    terms: str
    min_cohort: float
    max_norm: float
    bound: Callable[[int], float | None]
    run: bytes | None = None

    def __post_init__(self) -> None:
        self.run = self.run or os.urandom(RUN_NAME_BYTES)
        self.upload_limit = uploads.upload_bytes(self.encoding) + ENVELOPE_BYTES
        self._round = self._key_bytes = 0

    def begin(self, round_number: int) -> pb.SignedKey:
        self._round = round_number
        opening = pb.RoundOpening(
            protocol=PROTOCOL, round=round_number, run=self.run, terms=self.terms, **vars(self.encoding)
        )
        offers = self.holders.call("OpenRound", opening, pb.KeyOffer, retry=True)
        if any(offer.spent for offer in offers):
            raise RoundSpent(
                "the round broke off after the key holders had begun to release, and they never repeat one"
            )
        if not self.holders.epoch or any(offer.epoch != self.holders.epoch for offer in offers):
            self._make_key(offers)
        return self._signed_key

    def _make_key(self, offers: list[pb.KeyOffer]) -> None:
        holders = self.holders
        commitments = holders.call("CommitKey", pb.KeyOffers(offers=offers), pb.KeyCommitment)
        revealed = holders.call("RevealKey", pb.KeyCommitments(commitments=commitments), pb.KeyShare)
        signed, *others = holders.call("SignKey", request := pb.KeyShares(shares=revealed), pb.SignedKey)
        self._key_bytes += (len(offers) + 1) * request.ByteSize() + len(offers) * signed.ByteSize()
        if any((each.public_key, each.scope) != (signed.public_key, signed.scope) for each in others):
            raise FedveilError(
                "the key holders signed different keys. Give them the same encryption.rotate_every."
            )
        signed.endorsements.extend(endorsement for each in others for endorsement in each.endorsements)
        self._signed_key, self._key = signed, PublicKey(signed.public_key)
        holders.epoch = self._key.epoch

    def admit(
        self, submissions: Mapping[str, Submission], context: RoundContext | None
    ) -> tuple[OpenableCohort | None, dict[str, Drop]]:
        model = hashlib.sha256(b"" if context is None else pack_floats(context.model, "<f4")).digest()
        verdicts = {name: self._verdict(name, each, model) for name, each in submissions.items()}
        drops = {name: verdict for name, verdict in verdicts.items() if isinstance(verdict, Drop)}
        admitted = {name: each for name, each in submissions.items() if name not in drops}
        if not admitted:
            return None, drops
        cohort = ThresholdCohort(
            self.holders,
            self._key,
            self.encoding,
            {name: each.ciphertexts for name, each in admitted.items()},
            [each.upload.samples for each in admitted.values()],
            np.array([verdicts[name] for name in admitted]),
            context,
        )
        cohort.noisy = self.bound(self._round) is not None
        cohort.require_cohort(self.min_cohort)
        return cohort, drops

    def _verdict(self, name: str, submission: Submission, model: bytes) -> Drop | float:
        """The update's norm, or why it is dropped."""
        try:
            norm = uploads.declared_norm(submission.ciphertexts, self.encoding)
        except Malformed as error:
            return Drop("form", str(error))
        # Another machine may round a learning rate's schedule differently.
        bound = (self.bound(self._round) or self.max_norm) * (1 + 1e-12)
        if drop := check_norm(norm, min(bound, self.max_norm)):
            return drop
        parts, samples = map(bytes, submission.ciphertexts), submission.upload.samples
        request = pb.SignedUpload(client=name, model=model, samples=samples, parts=parts)
        verdicts = self.holders.ask("CheckUpload", request, pb.UploadVerdict)
        for holder, verdict in zip(self.holders.names, verdicts, strict=True):
            if verdict.failed:
                check = verdict.failed if verdict.failed in _FAILURES else "form"
                return Drop(check, f"{_FAILURES[check]}, says {holder}")
        try:
            [square] = shares.add_inner_products([verdict.share for verdict in verdicts], 1, self.encoding)
        except Malformed:
            return _FALSE_NORM
        return norm if abs(square - 1) <= _NORM_TOLERANCE else _FALSE_NORM

    def end(self, record: Record) -> None:
        # The aggregate is open by now, so the round stands even if a holder is lost.
        with suppress(RoundLost):
            total = Costs()
            for costs in self.holders.ask("CloseRound", pb.Epoch(), pb.Costs):
                total.add(Costs(dict(costs.wall), dict(costs.cpu), costs.peak_memory))
            note_costs(record, "keyholder", total)
        record["bytes"] |= self.holders.take_traffic()
        record["key_bytes"] += self._key_bytes
        self._key_bytes = 0

    def finish(self) -> None:
        # The run is complete whether or not a holder hears of it.
        for client in self.holders.clients:
            with suppress(FedveilError):
                client.call("Leave", pb.Nothing(), pb.Nothing)
