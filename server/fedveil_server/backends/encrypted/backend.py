"""Begins and ends encrypted rounds, and turns their uploads into a cohort."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from fedveil_core.config.schema import EncryptionConfig
from fedveil_core.costs import CostMeter, Costs
from fedveil_core.errors import FedveilError
from fedveil_core.parallel.jobs import Workers
from fedveil_core.parallel.local import usable_cores
from fedveil_crypto.protocol.announcements import identity_of
from fedveil_crypto.protocol.terms import Terms
from fedveil_crypto.protocol.upload import upload_limit
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.arrays import pack_floats
from fedveil_proto.transport.service import PROTOCOL
from fedveil_server.admission import Drop, Submission
from fedveil_server.backends.base import Backend, RoundLost
from fedveil_server.backends.encrypted.admission import admit, read_upload
from fedveil_server.backends.encrypted.cohort import EncryptedCohort
from fedveil_server.backends.encrypted.holders import Holders
from fedveil_server.backends.encrypted.nonlinear import Circuits
from fedveil_server.backends.encrypted.uploads import Attempt, EncryptedUpload
from fedveil_server.cohort import OpenableCohort
from fedveil_server.guards.bounds import ImpossibleResult
from fedveil_server.records import Record, note_costs
from fedveil_server.round_context import RoundContext

_MOST_WORKERS = 8


@dataclass
class EncryptedBackend(Backend):
    """`terms` are those of the server's own config, which every holder compares with its own.

    `circuits` is given if the terms call for any.
    """

    terms: Terms
    holders: Holders
    meter: CostMeter
    settings: EncryptionConfig
    max_norm: float
    circuits: Circuits | None = None

    def __post_init__(self) -> None:
        self.update_limit = upload_limit(self.terms)
        self._workers: Workers | None = None

    def begin(self, round_number: int) -> list[pb.Announcement]:
        terms, settings = self.terms, self.settings
        self._workers = self._workers or Workers(_worker_count(settings), self.meter, settings.scheduler)
        self.holders.begin(terms, round_number)
        announcements = list(self.holders.announcements.values())
        self.attempt = Attempt(terms, round_number, identity_of(announcements), self.holders, self._workers)
        if self.circuits is not None:
            self.circuits.fetch_keys(self.attempt)
        return announcements

    def check_model(self, context: RoundContext) -> None:
        self._norm_cap(context)

    def admit(
        self, submissions: Mapping[str, Submission], context: RoundContext | None
    ) -> tuple[OpenableCohort | None, dict[str, Drop]]:
        cap = self._norm_cap(context)
        read = {name: read_upload(self.attempt, name, each, cap) for name, each in submissions.items()}
        drops = {name: each for name, each in read.items() if isinstance(each, Drop)}
        if not (uploads := [each for each in read.values() if isinstance(each, EncryptedUpload)]):
            return None, drops
        model = hashlib.sha256(b"" if context is None else pack_floats(context.model, "<f4")).digest()
        try:
            admitted, failed = admit(self.attempt, uploads, (context and context.signed) or model)
        except ImpossibleResult as error:
            raise FedveilError(f"{error}.") from None
        cohort = EncryptedCohort(self.attempt, admitted, self.circuits, context) if admitted else None
        return cohort, drops | failed

    def end(self, record: Record) -> None:
        # The aggregate is open by now, so the round stands even if a holder is lost.
        with suppress(RoundLost):
            total = Costs()
            for costs in self.holders.ask("EndRound", pb.Clients(), pb.Costs):
                total.add(Costs(dict(costs.wall), dict(costs.cpu), costs.peak_memory))
            note_costs(record, "keyholder", total)
        record["peak_memory"]["workers"] = self._workers.peak_memory if self._workers else 0
        record["protocol"] = PROTOCOL
        record["bytes"] |= self.holders.take_traffic()
        record["key_bytes"] += self.circuits.take_key_bytes() if self.circuits else 0

    def finish(self) -> None:
        self.holders.finish()

    def close(self) -> None:
        for part in (self._workers, self.circuits):
            if part is not None:
                part.close()
        self._workers = None

    def _norm_cap(self, context: RoundContext | None) -> float:
        if context is None or self.circuits is None:
            return self.max_norm
        return min(self.max_norm, self.circuits.largest_norm(context.model))


def _worker_count(settings: EncryptionConfig) -> int:
    if settings.workers is not None:
        return settings.workers
    if settings.scheduler is not None:
        return _MOST_WORKERS
    workers = min(usable_cores(), _MOST_WORKERS)
    return workers if workers > 1 else 0
