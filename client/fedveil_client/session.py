"""A client's side of the protocol. What it reveals follows from its own config, never from the server."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from google.protobuf.message import Message

from fedveil_client.dp.ledger import BudgetExhausted
from fedveil_client.joint_encryption import JointEncryption
from fedveil_client.key_history import KeyHistory
from fedveil_client.spool import Spool
from fedveil_client.training.local import Trainer
from fedveil_core.arrays import Floats
from fedveil_core.costs import CostMeter, Costs
from fedveil_core.errors import FedveilError, InputError, as_input_error
from fedveil_crypto.ckks.packing import Layout
from fedveil_crypto.ckks.parameters import Parameters
from fedveil_crypto.ckks.scheme import Ckks, PublicKeys
from fedveil_crypto.ckks.wire import Malformed
from fedveil_crypto.pki.signed_keys import verified_public_key
from fedveil_crypto.protocol.admission import LARGEST_NORM, answer_challenge, encrypt_update
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.arrays import pack_floats, unpack_floats
from fedveil_proto.transport.chunks import Payload
from fedveil_proto.transport.errors import Code, Refused, Unreachable, Untrusted
from fedveil_proto.transport.retry import patiently
from fedveil_proto.transport.service import SMALL_BYTES, Link

M = TypeVar("M", bound=Message)

_PUBLIC_KEY_BYTES = 4 << 20
_SPAN_CHUNKS = 32
_TOO_LATE = (Code.ABORTED, Code.ALREADY_EXISTS)
_UPLOADS_PER_ROUND = 5
"""Each answer to a challenge gives away two projections of the update, so repeats cannot be endless."""

_log = logging.getLogger(__name__)

Observe = Callable[[int, Floats, Floats, Costs], None]
"""Is shown the round, the global model, the update and the costs. None of it goes to the server."""


@dataclass(kw_only=True)
class Client:
    """Fetches tasks from the server at `link`, and answers each with an upload.

    Attributes:
        authority: The certificate that must vouch for the key holder.
        parameters: The CKKS parameters, or None to send updates in the clear.
        joint: Takes their place if the key holders verify.
        rounds: No later round is trained for.
        patience: Seconds for which an unreachable server is tried again.
        spent: Gives the ε used so far.
        statistics: Answers for the round of class statistics, if this client's config has one. Its own
            `first_round` is 0.
    """

    parameters: Parameters | None
    rounds: int
    patience: float
    link: Link
    hello: pb.Hello
    authority: bytes
    layout: Layout
    trainer: Trainer
    samples: int
    spent: Callable[[], float | None]
    observe: Observe
    key_history: KeyHistory = field(default_factory=KeyHistory)
    joint: JointEncryption | None = None
    statistics: "Client | None" = None
    first_round: int = 1

    def __post_init__(self) -> None:
        self._meter = CostMeter()
        self._ckks: Ckks | None = None
        self._has_key = False
        self._scope: pb.KeyScope | None = None
        self._uploads: Counter[int] = Counter()
        self._latest: tuple[int, bytes, Floats] | None = None

    def run(self) -> None:
        while self.step():
            pass

    def step(self) -> bool:
        """Ask for a task and do it; return whether the run goes on."""
        largest_task = 4 * self.layout.size + _PUBLIC_KEY_BYTES
        try:
            task = self._call("NextTask", self.hello, pb.Task, largest_task)
            if task.kind == pb.Task.EVICTED:
                raise FedveilError(
                    "the server evicted this client, for a failed upload or unanswered challenges."
                )
            if task.kind == pb.Task.TRAIN:
                session = self.statistics if self.statistics and task.round < self.first_round else self
                with closing(Spool()) as ciphertexts:
                    session.answer(task, ciphertexts)
            if task.kind == pb.Task.FINISHED:
                self.key_history.end_run()
        except Unreachable as error:
            raise FedveilError(
                f"{error}.\nIf the server is running, it may be turning away this client's certificate."
            ) from None
        except Untrusted as error:
            raise InputError(str(error)) from None
        except Refused as refusal:
            if refusal.code == Code.FAILED_PRECONDITION:
                raise InputError(f"the server turned this client away: {refusal}.") from None
            if refusal.code not in _TOO_LATE:
                raise FedveilError(f"the exchange with the server failed: {refusal}.") from None
            _log.info("the server no longer wants this upload: %s", refusal)
            return True
        return task.kind != pb.Task.FINISHED

    def answer(self, task: pb.Task, ciphertexts: Spool) -> None:
        """Make and hand in the upload that `task` asks for."""
        # Class statistics come before any model.
        model = unpack_floats(task.model, self.layout.size if self.first_round else 0, "<f4")
        if self.parameters is not None:
            with self._meter.phase("keys"):
                self._adopt_key(task, self.parameters)
        upload = pb.Upload(ticket=task.ticket, samples=self.samples)
        update: Floats = np.zeros(model.shape)
        try:
            with self._meter.phase("training"):
                update = self._update(task, model)
            self._fill(task, upload, ciphertexts, update)
        except BudgetExhausted as refusal:
            _log.info("%s", refusal)
            upload.declined = pb.Upload.BUDGET_SPENT
        if (epsilon := self.spent()) is not None:
            upload.epsilon = epsilon
        # Before the upload, since the round may close the moment that it arrives.
        self.observe(task.round, model, update, self._meter.take())

        seed = self._call("Submit", ciphertexts.payload(upload), pb.Challenge).seed
        if ciphertexts.size and self.joint is None:
            answer = pb.Answer(ticket=task.ticket, projections=answer_challenge(seed, update))
            self._call("Respond", answer, pb.Nothing)

    def _update(self, task: pb.Task, model: Floats) -> Floats:
        if not self.first_round <= task.round <= self.rounds:
            raise BudgetExhausted(f"round {task.round} is refused, as rounds = {self.rounds} here.")
        self._uploads[task.round] += 1
        if self.parameters is not None and self._uploads[task.round] > _UPLOADS_PER_ROUND:
            raise BudgetExhausted(f"round {task.round} is refused, as it was asked for too often.")
        if self._scope is not None:
            self.key_history.advance(self._scope, task.round)
        # A round that broke off is asked for again, and sending the same update spends no more privacy.
        if self._latest is None or self._latest[:2] != (task.round, task.model):
            update = np.asarray(self.trainer.update(model, task.round), dtype=np.float64)
            self._latest = task.round, task.model, update
        return self._latest[2]

    def _fill(self, task: pb.Task, upload: pb.Upload, ciphertexts: Spool, update: Floats) -> None:
        if update.shape != (expected := (self.layout.size,)):
            raise FedveilError(f"the trainer gave an update of shape {update.shape}, not {expected}.")
        if not (np.abs(update).max() <= LARGEST_NORM and np.linalg.norm(update) <= LARGEST_NORM):
            upload.declined = pb.Upload.OUT_OF_RANGE
        elif self.joint is not None:
            with self._meter.phase("encryption"):
                ciphertexts.extend(self.joint.encrypt(task, update, self.samples))
        elif self.parameters is not None:
            assert self._ckks is not None
            with self._meter.phase("encryption"):
                for span in self.layout.spans(_SPAN_CHUNKS):
                    ciphertexts.extend(encrypt_update(self._ckks, span.layout, update[span.parameters]))
        else:
            upload.plaintext = pack_floats(update, "<f4")

    def _adopt_key(self, task: pb.Task, parameters: Parameters) -> None:
        if self._has_key and task.epoch == self.hello.epoch:
            return
        if not task.HasField("key") or task.key.epoch != task.epoch:
            raise FedveilError("the server sent no public key, and this client's config requires encryption.")
        with as_input_error("the key holder's public key cannot be used", Malformed, ending="."):
            scope = self.joint.adopt(task.key) if self.joint else self._adopt_single_key(task.key, parameters)
        self.hello.epoch, self._scope, self._has_key = task.epoch, scope, True

    def _adopt_single_key(self, key: pb.SignedKey, parameters: Parameters) -> pb.KeyScope | None:
        public, scope = verified_public_key(key, self.authority)
        if scope is None and not self._has_key:
            _log.warning(
                "warning: the public key names no run, so an old one would pass. Upgrade the key holder."
            )
        self._ckks = Ckks(parameters, PublicKeys(public))
        return scope

    def _call(self, method: str, request: Message | Payload, reply: type[M], limit: int = SMALL_BYTES) -> M:
        return patiently(lambda: self.link.call(method, request, reply, limit), patience=self.patience)
