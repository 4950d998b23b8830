"""Where clients fetch tasks and hand in updates: whose turn it is, and what each may still do."""

import hmac
import logging
import math
import os
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain

from fedveil_core.arrays import Floats
from fedveil_core.config.schema import NetworkConfig
from fedveil_core.errors import FedveilError
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.arrays import pack_floats
from fedveil_proto.transport.chunks import Transfer
from fedveil_proto.transport.errors import Code, Refused
from fedveil_proto.transport.service import SMALL_BYTES, Peer, Service, require_protocol
from fedveil_proto.transport.uploads import read_envelope
from fedveil_server.admission import Submission
from fedveil_server.coordinator.handover import Handover
from fedveil_server.coordinator.pauses import wait_excluding_pauses
from fedveil_server.upload_store import Cleared, UploadStore

POLL_SECONDS = 10.0
_FAREWELL_SECONDS = 15.0
_GRACE_SECONDS = 60.0
"""Ample for a running client to reconnect and make a small call, unless the deadline itself is shorter."""
_ROLL_CALLS = 3
"""For one round. A client that calls now and then, but misses each, must not hold the server for ever."""
_MISMATCHES = {
    "schema": "schema mismatch: columns, classes or scaling differ from the server's",
    "model": "config mismatch: the model or the encryption differs from the server's",
    "frozen": "model mismatch: its layers, or weights that are not trained, differ from the server's. "
    "Build it with the same code and pretrained weights everywhere",
}

_log = logging.getLogger(__name__)


@dataclass
class _Turn:
    """It is over once it has a submission."""

    ticket: bytes = field(default_factory=lambda: os.urandom(16))
    submission: Submission | None = None


class Coordinator:
    """The service that clients call.

    Args:
        roster: The names of all clients.
        expected: The digests that a client must share.
        private: Whether the clients pay for each update from a privacy budget.
        drive: If the clients live in this process, a function that runs those named. Then nobody waits.
    """

    def __init__(
        self,
        roster: Collection[str],
        expected: pb.Hello,
        uploads: UploadStore,
        network: NetworkConfig,
        *,
        private: bool = False,
        drive: Callable[[Sequence[str]], None] | None = None,
    ) -> None:
        self.roster, self._expected, self.uploads = frozenset(roster), expected, uploads
        self.patience, self._deadline = network.patience, network.deadline
        self._private, self._drive = private, drive
        self._failure: FedveilError | None = None
        self._changed = threading.Condition()
        self._turns: dict[str, _Turn] = {}
        self._task = b""
        self._grace = min(network.deadline, _GRACE_SECONDS)
        self._joined: set[str] = set()
        self._heard: set[str] = set()  # Since the last roll call.
        self._missing: set[str] = set()
        self._dismissed: set[str] = set()
        self._finished = self._closed = False
        self._epsilon: dict[str, float] = {}
        self.handover: Handover | None = None
        """In a deployment, what gives the clients the final model."""
        self.service = Service("Federation", "client", {"NextTask": self._next_task, "Submit": self._submit})

    def gather(self, names: Collection[str], needed: int, preferred: Collection[str]) -> set[str]:
        """Wait until `needed` of `names` are there, or patience runs out; return those who are.

        The `preferred` get a moment more, so that who takes part does not depend on who connects first.
        """
        if self._drive is not None:
            return set(names)

        def present(among: Collection[str]) -> set[str]:
            return self._heard.intersection(among) - self._missing

        def enough() -> bool:
            return len(present(names)) >= needed

        def settled() -> bool:
            unknown = set(preferred) - self._heard - self._missing
            return len(present(preferred)) >= needed or (enough() and not unknown)

        with self._changed:
            for _ in range(_ROLL_CALLS):
                if not enough():
                    _log.info("waiting for clients: %d connected, and %d needed", len(present(names)), needed)
                if not self._wait(enough, self.patience):
                    break
                if needed > 1 and (self._private or self._epsilon):
                    # A roll call: the others would pay in privacy for one that has died since it called.
                    # Every open call is answered with WAIT, on which a live client calls again.
                    self._heard.clear()
                    self._changed.notify_all()
                self._wait(settled, self._grace)
                if enough():
                    break
            return present(names)

    def collect(
        self,
        round_number: int,
        model: Floats,
        announcements: Sequence[pb.Announcement],
        asked: Sequence[str],
        *,
        needed: int = 1,
    ) -> dict[str, Submission]:
        """Hand out the model, and return what is in by the deadline, in the order of `asked`.

        Until `needed` updates are in, even a client that went missing earlier is waited for.
        """
        with self._changed:
            # Serialised once, and shared by every client's task.
            self._task = pb.Task(
                kind=pb.Task.TRAIN,
                round=round_number,
                model=pack_floats(model, "<f4"),
                announcements=announcements,
            ).SerializeToString()
            self._turns = {name: _Turn() for name in asked}
            self._changed.notify_all()
        if self._drive is not None:
            self._drive(asked)
        with self._changed:
            self._wait(lambda: self._complete(needed), self._deadline)
            submissions = self._submissions()
            self._missing.update(self._turns.keys() - submissions.keys())
            self._turns, self._task = {}, b""
            if self._failure is not None:
                raise self._failure
        return submissions

    def reported_epsilon(self) -> dict[str, float]:
        """The most that each client has reported, also with uploads that no round could use."""
        with self._changed:
            return dict(self._epsilon)

    def arrivals(self) -> tuple[int, int]:
        """How many of the clients that were asked have ended their turn, and how many were asked."""
        with self._changed:
            return len(self._submissions()), len(self._turns)

    def finish(self, seconds: float = _FAREWELL_SECONDS) -> None:
        """Tell the clients that the run is over, and give them so many `seconds` to come and hear it."""
        last, served = pb.Task(kind=pb.Task.FINISHED), {}
        if self.handover is not None:
            (last.round, model), served = self.handover.conclude(), self.handover.receipts
            last.model = pack_floats(model, "<f4")
        with self._changed:
            self._finished, self._task = True, last.SerializeToString()
            self._changed.notify_all()
            self._wait(lambda: self.roster <= self._dismissed | self._missing | served.keys(), seconds)
            if self.handover is not None:
                # A model can take as long to fetch as in a round.
                self._wait(lambda: self._dismissed <= served.keys(), self._deadline)

    def close(self) -> None:
        """Release the calls that are waiting for a task, and free the upload store."""
        with self._changed:
            self._closed, self._turns = True, {}
            self.uploads.close()
            self._changed.notify_all()

    def _wait(self, predicate: Callable[[], bool], seconds: float) -> bool:
        if self._drive is not None:
            return predicate()
        return wait_excluding_pauses(self._changed, predicate, seconds, grace=self._grace)

    def _submissions(self) -> dict[str, Submission]:
        return {name: turn.submission for name, turn in self._turns.items() if turn.submission}

    def _complete(self, needed: int) -> bool:
        # A client that missed its last turn and has not called since is waited for only if the round needs
        # it, and others have trained.
        done = self._submissions()
        waiting = self._turns.keys() - done.keys()
        updates = sum(submission.has_update for submission in done.values())
        needless = updates >= needed or (bool(done) and not updates)
        return not waiting or (needless and waiting <= self._missing)

    def _next_task(self, peer: Peer, request: Transfer) -> pb.Task | list[bytes]:
        if (name := peer.name) not in self.roster:
            raise Refused(Code.PERMISSION_DENIED, "this client is not in the federation")
        hello = request.message(pb.Hello, SMALL_BYTES)
        try:
            self._require_agreement(hello)
        except Refused as refusal:
            _log.warning("%s was turned away: %s", name, refusal)
            raise
        with self._changed:
            if name not in self._joined or name in self._missing:
                _log.info("%s has connected", name)
            self._joined.add(name)
            self._heard.add(name)
            self._missing.discard(name)
            self._changed.notify_all()

            def asked() -> bool:
                return name in self._turns and self._turns[name].submission is None

            self._changed.wait_for(
                lambda: asked() or self._finished or self._closed or name not in self._heard,
                0 if self._drive else POLL_SECONDS,
            )
            if self._finished:
                self._dismissed.add(name)
                self._changed.notify_all()
                if self.handover is None or not hello.HasField("receipt"):
                    return [self._task]
                self.handover.note(name, hello.receipt.metrics)
                return pb.Task(kind=pb.Task.FINISHED)
            if self._closed:
                raise Refused(Code.UNAVAILABLE, "the server is stopping")
            if not asked():
                return pb.Task(kind=pb.Task.WAIT)
            return [self._task, pb.Task(ticket=self._turns[name].ticket).SerializeToString()]

    def _submit(self, peer: Peer, request: Transfer) -> pb.Nothing:
        # Before any of the upload is read.
        self._open_turn(peer)
        try:
            head = next(pieces := request.pieces(self.uploads.limit))
            with self.uploads.keeping(chain([head], pieces)) as stored:
                upload, start = read_envelope(head)
                self._accept(peer, Submission(upload, stored[start:], stored.length))
        except Refused as refusal:
            # Sending again cannot mend an upload that is too large or malformed, so the turn is over.
            if refusal.code in (Code.OUT_OF_RANGE, Code.INVALID_ARGUMENT):
                with self._changed:
                    self._open_turn(peer).submission = Submission(pb.Upload(), unusable=refusal.text)
                    self._changed.notify_all()
            raise
        except Cleared:
            raise Refused(Code.ABORTED, "the round ended before the upload did") from None
        except FedveilError as error:
            # The fault is this machine's. The round ends at once.
            with self._changed:
                # If the uploads are all in, the round does not need this one.
                if self._turns:
                    self._failure, self._turns = error, {}
                    self._changed.notify_all()
            raise Refused(Code.ABORTED, "the server cannot store uploads") from None
        return pb.Nothing()

    def _accept(self, peer: Peer, submission: Submission) -> None:
        upload = submission.upload
        with self._changed:
            if upload.HasField("epsilon"):
                if not 0 <= upload.epsilon < math.inf:
                    raise Refused(Code.INVALID_ARGUMENT, "epsilon must be finite and not negative")
                self._epsilon[peer.name] = max(upload.epsilon, self._epsilon.get(peer.name, 0))
            turn = self._open_turn(peer)
            if not hmac.compare_digest(upload.ticket, turn.ticket):
                raise Refused(Code.ABORTED, "the ticket is for another client or an earlier round")
            turn.submission = submission
            self._changed.notify_all()

    def _require_agreement(self, hello: pb.Hello) -> None:
        require_protocol(hello.protocol)
        for digest, mismatch in _MISMATCHES.items():
            if getattr(hello, digest) != getattr(self._expected, digest):
                raise Refused(Code.FAILED_PRECONDITION, mismatch)

    def _open_turn(self, peer: Peer) -> _Turn:
        with self._changed:
            turn = self._turns.get(peer.name)
            if turn is None:
                raise Refused(Code.ABORTED, "this client has no turn now")
            if turn.submission is not None:
                raise Refused(Code.ALREADY_EXISTS, "this client has already uploaded in this round")
            return turn
