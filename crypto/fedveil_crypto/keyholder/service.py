"""The key holder's service: one call at a time, for the current attempt at a round, metered and logged."""

import threading
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from fedveil_core.config import Config, Needs
from fedveil_core.costs import CostMeter
from fedveil_core.errors import FedveilError
from fedveil_core.privacy import plan_privacy
from fedveil_core.storage.files import writing
from fedveil_core.storage.folders import DISCLOSURES, RELEASES
from fedveil_core.voting import STATISTICS_ROUND
from fedveil_crypto.ckks.wire import Malformed
from fedveil_crypto.keyholder.attempt import Attempt
from fedveil_crypto.keyholder.disclosure_log import DisclosureLog
from fedveil_crypto.keyholder.ledger import ReleaseLedger
from fedveil_crypto.keyholder.policy import Policy, require
from fedveil_crypto.protocol.terms import MOST_PARAMETERS, Terms
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.channels import Credentials
from fedveil_proto.transport.chunks import TRANSFER_BYTES, Transfer
from fedveil_proto.transport.errors import Code, Refused
from fedveil_proto.transport.service import Peer, Service, require_protocol

_CALLS: dict[str, tuple[type[Message], str, str]] = {
    "BeginRound": (pb.Beginning, "_begin_round", "keys"),
    "Freeze": (pb.Uploads, "attempt.freeze", "admission"),
    "Admit": (pb.Challenge, "attempt.admit", "admission"),
    "TakeVectors": (pb.Vectors, "attempt.take_vectors", "planes"),
    "ShareProducts": (pb.Questions, "attempt.share_products", "planes"),
    "BlindKeys": (pb.Clients, "attempt.blind_keys", "distances"),
    "SharePairs": (pb.Questions, "attempt.share_pairs", "distances"),
    "ShareSum": (pb.Sum, "attempt.share_sum", "aggregation"),
    "ShareShuffled": (pb.Shuffle, "attempt.share_shuffled", "aggregation"),
    "FetchKeys": (pb.Clients, "attempt.circuits.fetch_keys", "keys"),
    "Reencrypt": (pb.Masked, "attempt.reencrypt", "encryption"),
    "ReadRows": (pb.RowValues, "attempt.circuits.read_rows", "planes"),
    "CompareRows": (pb.Clients, "attempt.circuits.compare_rows", "planes"),
    "ReadSums": (pb.Sums, "attempt.circuits.read_sums", "planes"),
    "OpenStatistic": (pb.Blinded, "attempt.circuits.open_statistic", "aggregation"),
    "EndRound": (pb.Clients, "_end_round", "aggregation"),
    "Finish": (pb.Nothing, "_finish", "aggregation"),
}
"""For each call: its request, the method of `KeyHolder` that answers, and the phase that pays."""
_NO_DISK = "the key holder cannot write to its disk"


class KeyHolder:
    """The holder with this `name`. Its ledger and its disclosure log lie in `folder`, if it has one."""

    def __init__(
        self, config: Config, needs: Needs, name: str, credentials: Credentials, folder: Path | None
    ) -> None:
        self._config, self._name, self._credentials = config, name, credentials
        self._terms_for = partial(Terms.of, config, needs)
        if folder is not None:
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
        plan = plan_privacy(config) if config.dp.at_keyholders else None
        self._ledger = ReleaseLedger(folder and folder / RELEASES, plan)
        self._log = DisclosureLog(folder and folder / DISCLOSURES)
        self._meter, self._lock = CostMeter(), threading.Lock()
        self.attempt: Attempt | None = None
        self.finished = threading.Event()
        self.failure: FedveilError | None = None
        self.service = Service("KeyHolder", "server", {call: partial(self._handle, call) for call in _CALLS})

    def _handle(self, call: str, _: Peer, transfer: Transfer) -> Message:
        kind, method, phase = _CALLS[call]
        request: Any = transfer.message(kind, TRANSFER_BYTES)
        with self._lock, self._meter.phase(phase):
            if self.failure is not None:
                raise Refused(Code.UNAVAILABLE, _NO_DISK)
            key = self.attempt.announcement.key if self.attempt else None
            if method.startswith("attempt.") and request.key != key:
                raise Refused(Code.ABORTED, "the key holder has another key now; begin the round again")
            try:
                answer: Message = attrgetter(method)(self)(request)
            except Malformed as error:
                raise Refused(Code.INVALID_ARGUMENT, f"bad ciphertext: {error}") from None
            except FedveilError as error:
                # Nothing may be released that the ledger and the disclosure log do not show.
                self.failure = error
                self.finished.set()
                raise Refused(Code.UNAVAILABLE, _NO_DISK) from None
        return answer

    def _begin_round(self, request: pb.Beginning) -> pb.Announcement:
        require_protocol(request.protocol)
        config, number = self._config, request.round
        require(0 < request.predictor_size <= request.size <= MOST_PARAMETERS, "bad size of the model")
        require(number <= config.rounds, "the run has fewer rounds than that")
        if number != STATISTICS_ROUND:
            terms = self._terms_for(request.size, request.predictor_size)
        elif config.data.synthetic_validation:
            terms = Terms.of_votes(config, request.size)
        else:
            raise Refused(
                Code.FAILED_PRECONDITION, 'round 0 needs data.validation = "synthetic" at the key holder'
            )
        if difference := terms.mismatch(request.terms, "the server", "the key holder"):
            raise Refused(Code.FAILED_PRECONDITION, difference)
        require(self._name in terms.holders, "only the first holder takes part in this round")
        if number < self._ledger.round:
            raise Refused(
                Code.FAILED_PRECONDITION,
                f"it has already released round {self._ledger.round}, and never goes back. A kit serves one "
                "run, so provision new kits for another",
            )
        self.attempt = None
        # A run cannot do without its class statistics, so their round may be repeated until training begins.
        if number == self._ledger.round != STATISTICS_ROUND:
            return pb.Announcement()
        earlier = self._log.attempt if number == self._log.round else 0
        self._log = replace(self._log, round=number, attempt=earlier + 1)
        self.attempt = Attempt(Policy(terms, number, self._ledger), self._name, self._credentials, self._log)
        return self.attempt.announcement

    def _end_round(self, _: pb.Clients) -> pb.Costs:
        self.attempt, costs = None, self._meter.take()
        return pb.Costs(wall=costs.wall, cpu=costs.cpu, peak_memory=costs.peak_memory)

    def _finish(self, _: pb.Nothing) -> pb.Nothing:
        self.attempt = None
        self.finished.set()
        return pb.Nothing()
