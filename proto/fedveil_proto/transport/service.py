"""Services and links, whatever carries them: who may call what, with how many bytes."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar

import grpc
from google.protobuf.message import Message

from fedveil_proto.fedveil_pb2 import Chunk
from fedveil_proto.transport import chunks
from fedveil_proto.transport.chunks import Payload, Transfer
from fedveil_proto.transport.errors import Code, Refused

PROTOCOL = 2
STREAMS_PER_PEER = 3
SMALL_BYTES = 4096

Role = Literal["server", "keyholder", "client"]
M = TypeVar("M", bound=Message)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Peer:
    """A party, as its certificate names it."""

    role: str
    name: str

    @classmethod
    def from_common_name(cls, common_name: str) -> "Peer":
        role, _, name = common_name.partition("/")
        return cls(role, name)

    @property
    def common_name(self) -> str:
        return f"{self.role}/{self.name}"

    @property
    def tls_name(self) -> str:
        """The name that a caller demands of this party's certificate, at whatever host it runs."""
        return f"{self.name if self.role == 'keyholder' else self.role}.fedveil.invalid"


SERVER = Peer("server", "server")
KEYHOLDER = Peer("keyholder", "keyholder")
PROBE = Peer("probe", "health-check")
"""May ask for a party's health, and nothing else."""

Endpoint = Callable[[Peer, Transfer], Message | list[bytes]]
"""Answers one kind of call, with the reply or with serialised parts of it that several replies can share."""


class Service:
    """Dispatches the calls of one role, and counts the bytes that each peer sends and is sent."""

    def __init__(self, name: str, caller: Role, endpoints: Mapping[str, Endpoint]) -> None:
        self.name, self.full_name, self.endpoints = name, f"fedveil.v1.{name}", endpoints
        self._caller = caller
        self._lock = threading.Lock()
        self._streams: Counter[Peer] = Counter()
        self._received: Counter[str] = Counter()
        self._sent: Counter[str] = Counter()
        self._last_call: float | None = None

    def require_role(self, peer: Peer) -> None:
        if peer.role != self._caller:
            raise Refused(Code.PERMISSION_DENIED, f"only a {self._caller} may call {self.name}")

    def dispatch(self, peer: Peer, method: str, request: Iterable[Chunk]) -> Payload:
        self.require_role(peer)
        try:
            answer = self.endpoints[method](peer, Transfer(request, partial(self._count_received, peer)))
            parts = [answer.SerializeToString()] if isinstance(answer, Message) else answer
        except (Refused, grpc.RpcError):
            raise
        except Exception:
            # An exception's text may hold anything that this party knows.
            _log.exception("%s.%s failed", self.name, method)
            raise Refused(Code.INTERNAL, "internal error; see the callee's log") from None
        reply = Payload(lambda: parts)
        with self._lock:
            self._sent[peer.name] += reply.length
        return reply

    def take_traffic(self) -> tuple[Counter[str], Counter[str]]:
        """The bytes received from and sent to each peer since the last call."""
        with self._lock:
            traffic = self._received, self._sent
            self._received, self._sent = Counter(), Counter()
        return traffic

    def silence(self) -> float:
        """The seconds since a party's last call ended, or 0 during a call and before the first."""
        with self._lock:
            busy = any(count for peer, count in self._streams.items() if peer != PROBE)
            return 0 if busy or self._last_call is None else time.monotonic() - self._last_call

    def _count_received(self, peer: Peer, length: int) -> None:
        with self._lock:
            self._received[peer.name] += length

    @contextmanager
    def open_call(self, peer: Peer) -> Iterator[None]:
        with self._lock:
            if self._streams[peer] >= STREAMS_PER_PEER:
                raise Refused(
                    Code.RESOURCE_EXHAUSTED, f"a peer may have {STREAMS_PER_PEER} calls open at once"
                )
            self._streams[peer] += 1
        try:
            yield
        finally:
            with self._lock:
                self._streams[peer] -= 1
                if peer != PROBE:
                    self._last_call = time.monotonic()


class Link(ABC):
    """A caller's way to one service. `sent` and `received` count serialised bytes."""

    sent = 0
    received = 0

    def call(
        self, method: str, request: Message | Payload, reply: type[M], limit: int = chunks.TRANSFER_BYTES
    ) -> M:
        if isinstance(request, Message):
            content = request.SerializeToString()
            request = Payload(lambda: [content])
        answer = self._exchange(method, request, limit)
        self.sent += request.length
        self.received += len(answer)
        return chunks.parse(answer, reply)

    @abstractmethod
    def _exchange(self, method: str, request: Payload, limit: int) -> bytes: ...


Tap = Callable[[Peer, str, bytes, bytes], None]
"""Is shown the caller, method, request and reply of each call that succeeds."""


class LocalLink(Link):
    """The same messages and checks as over gRPC, without a socket."""

    def __init__(self, service: Service, caller: Peer, tap: Tap | None = None) -> None:
        self._service, self._caller, self._tap = service, caller, tap

    def _exchange(self, method: str, request: Payload, limit: int) -> bytes:
        reply = self._service.dispatch(self._caller, method, request.chunks())
        if self._tap is not None:
            self._tap(self._caller, method, bytes(request), bytes(reply))
        return chunks.join(reply.chunks(), limit)


def require_protocol(theirs: int) -> None:
    if theirs != PROTOCOL:
        raise Refused(
            Code.FAILED_PRECONDITION,
            f"version mismatch: the caller speaks protocol {theirs}, and the callee {PROTOCOL}; "
            "install the same fedveil on both",
        )
