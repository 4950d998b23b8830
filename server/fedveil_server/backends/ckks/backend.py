"""Keys, workers and admission for encrypted rounds."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_core.config.schema import EncryptionConfig
from fedveil_core.costs import CostMeter, Costs
from fedveil_core.errors import FedveilError
from fedveil_core.parallel.local import usable_cores
from fedveil_core.planes.readouts import Part
from fedveil_crypto.circuits.evaluator import Evaluator, EvaluatorSetup
from fedveil_crypto.circuits.quadratic import largest_safe_norm
from fedveil_crypto.ckks.packing import Layout, Span
from fedveil_crypto.ckks.parameters import KeyPlan
from fedveil_crypto.ckks.scheme import Context, PublicKeys
from fedveil_crypto.ckks.wire import SEAL_VERSION, Malformed
from fedveil_crypto.pki.signed_keys import RUN_NAME_BYTES
from fedveil_crypto.protocol.admission import Probes, add_probes
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.service import PROTOCOL, REVISION
from fedveil_server.admission import Drop, Submission, check_norm
from fedveil_server.backends.base import ENVELOPE_BYTES, Backend
from fedveil_server.backends.ckks.batches import client_groups, sum_over_spans
from fedveil_server.backends.ckks.cohort import EncryptedCohort
from fedveil_server.backends.ckks.keyholder_client import KeyHolderClient, RoundLost
from fedveil_server.backends.ckks.pool import EvaluatorPool
from fedveil_server.cohort import OpenableCohort, RoundContext
from fedveil_server.records import Record, note_costs

_FAILURES = {
    "range": (
        "it decrypts to huge values: a forgery, another key, a damaged bit, or a norm that wraps the modulus"
    ),
    "knowledge": "the client does not know what its ciphertext holds",
    "imaginary": "it has imaginary parts",
    "padding": "its padding is not zero",
}
_MOST_WORKERS = 8
_PROBED_CHUNKS, _PROBED_CLIENTS = 64, 10
"""The most in one job of admission."""
_LEAST_ROOM = 10
_NORM_ALLOWANCE = 2e-5
"""A squared norm is released with noise, which must not push an honest update over the cap."""

_log = logging.getLogger(__name__)


def upload_limit(plan: KeyPlan, layout: Layout) -> int:
    """The most bytes that one encrypted upload may take."""
    return layout.chunks * Context(plan.parameters).form(0, None).most_bytes + ENVELOPE_BYTES


@dataclass
class EncryptedBackend(Backend):
    """Admits ciphertexts with the key holder's help, and holds the workers that compute on them."""

    plan: KeyPlan
    layout: Layout
    inputs: dict[Part, Floats]
    """The validation rows as each network takes them; empty if no model is evaluated."""
    keyholder: KeyHolderClient
    meter: CostMeter
    settings: EncryptionConfig
    max_norm: float
    clients: int
    """How many take part in a round; more workers than that would be idle."""
    run: bytes | None = None
    """The name that the key holder signs into its keys; by default a fresh one."""

    def __post_init__(self) -> None:
        self.run = self.run or os.urandom(RUN_NAME_BYTES)
        self.upload_limit = upload_limit(self.plan, self.layout)
        self._pool: EvaluatorPool | None = None
        self._key_bytes = 0

    def begin(self, round_number: int) -> pb.SignedKey:
        beginning = pb.Beginning(
            protocol=PROTOCOL,
            round=round_number,
            chunks=self.layout.chunks,
            parameters=self.plan.describe_keys(),
            run=self.run,
            seal=SEAL_VERSION,
        )
        epoch = self.keyholder.call("BeginRound", beginning, pb.Epoch, retry=True)
        if epoch.revision < REVISION <= self.keyholder.revision:
            _log.warning(
                "warning: the key holder skips the range probe, so a forged upload can pass. Upgrade it."
            )
        self.keyholder.revision = epoch.revision
        if epoch.epoch != self.keyholder.epoch:
            self.close()
            keys = self.keyholder.call("FetchKeys", epoch, pb.Keys)
            self._key_bytes += keys.ByteSize()
            # A copy, so that the large message around it can be freed.
            self._signed_key = pb.SignedKey.FromString(keys.public_key.SerializeToString())
            public = PublicKeys(
                self._signed_key.public_key, keys.relinearisation, keys.galois, self.plan.rotations
            )
            setup = EvaluatorSetup(self.plan, public, self.layout, self.inputs)
            workers = _worker_count(self.settings, self.clients)
            self._pool = EvaluatorPool(setup, workers, self.meter, self.settings.scheduler)
            self.keyholder.epoch = epoch.epoch
        return self._signed_key

    def check_model(self, context: RoundContext) -> None:
        self._norm_cap(context)

    def admit(
        self, submissions: Mapping[str, Submission], context: RoundContext | None
    ) -> tuple[OpenableCohort | None, dict[str, Drop]]:
        assert self._pool is not None
        cap = self._norm_cap(context)
        chunks, norms = self.layout.chunks, {}
        drops = {
            name: Drop("form", f"{len(each.ciphertexts)} ciphertexts instead of {chunks}")
            for name, each in submissions.items()
            if len(each.ciphertexts) != chunks
        }
        whole = {name: each for name, each in submissions.items() if name not in drops}
        for name, probes in zip(whole, _probes(self._pool, list(whole.values())), strict=True):
            verdict = self._verdict(name, submissions[name], probes)
            if isinstance(verdict, Drop):
                drops[name] = verdict
            elif drop := check_norm(verdict, np.sqrt(cap**2 * (1 + 1e-6) + _NORM_ALLOWANCE)):
                drops[name] = drop
            else:
                norms[name] = verdict
        if not norms:
            return None, drops
        uploads = {name: submissions[name].ciphertexts for name in norms}
        samples = [submissions[name].upload.samples for name in norms]
        lengths = np.array(list(norms.values()))
        cohort = EncryptedCohort(self._pool, self.keyholder, uploads, samples, lengths, context)
        cohort.require_cohort(self.settings.min_cohort)
        return cohort, drops

    def end(self, record: Record) -> None:
        assert self._pool is not None
        # The aggregate is open by now. Playing the round again for want of its costs would open a second.
        with suppress(RoundLost):
            costs = self.keyholder.ask("EndRound", pb.Epoch(), pb.Costs)
            note_costs(record, "keyholder", Costs(dict(costs.wall), dict(costs.cpu), costs.peak_memory))
            record["peak_memory"]["workers"] = self._pool.peak_memory
        record["bytes"] |= self.keyholder.take_traffic()
        record["key_bytes"] += self._key_bytes
        self._key_bytes = 0

    def finish(self) -> None:
        # The run is complete whether or not the key holder hears of it.
        with suppress(FedveilError):
            self.keyholder.call("Finish", pb.Nothing(), pb.Nothing)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None

    def _verdict(self, name: str, submission: Submission, probes: Probes | Malformed) -> Drop | float:
        if isinstance(probes, Malformed):
            return Drop("form", str(probes))
        request = pb.Probes(client=name, claimed=submission.projections, **vars(probes))
        verdict = self.keyholder.ask("Admit", request, pb.Verdict)
        # Each of these verdicts tells one bit about a decryption, so a client gets to fail only once.
        failed = verdict.failed
        return Drop(failed, _FAILURES[failed], evicts=True) if failed else verdict.norm

    def _norm_cap(self, context: RoundContext | None) -> float:
        if context is None or not self.inputs:
            return self.max_norm
        safe = largest_safe_norm(self.plan, self.inputs, context.model)
        if safe < _LEAST_ROOM:
            raise FedveilError(
                f"the global model's norm has grown to {np.linalg.norm(context.model):.4g}, and evaluating "
                "it under encryption could overflow.\nStart a new run with a lower training.learning_rate, "
                "less noise, or a robust aggregation.rule."
            )
        return min(self.max_norm, safe)


def _probes(pool: EvaluatorPool, submissions: Sequence[Submission]) -> Iterator[Probes | Malformed]:
    def arguments(group: range, span: Span) -> tuple[Any, ...]:
        uploads = [submissions[at].ciphertexts[span.chunks] for at in group]
        return span, uploads, [submissions[at].seed for at in group]

    def add(a: Probes | Malformed, b: Probes | Malformed) -> Probes | Malformed:
        if isinstance(a, Malformed):
            return a
        return b if isinstance(b, Malformed) else add_probes(pool.ckks, a, b)

    spans = pool.setup.layout.spans(_PROBED_CHUNKS)
    groups = client_groups(pool, len(submissions), spans, _PROBED_CLIENTS)
    return sum_over_spans(pool, "admission", Evaluator.probes, arguments, groups, spans, add)


def _worker_count(settings: EncryptionConfig, clients: int) -> int:
    if settings.workers is not None:
        return settings.workers
    if settings.scheduler is not None:
        return _MOST_WORKERS
    workers = min(usable_cores(), clients, _MOST_WORKERS)
    return workers if workers > 1 else 0
