"""The server's calls to the key holders."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar, cast

from google.protobuf.message import Message
from numpy.typing import NDArray

from fedveil_core.costs import CostMeter
from fedveil_core.errors import FedveilError, InputError
from fedveil_crypto.protocol.terms import Terms
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.arrays import unpack_array
from fedveil_proto.transport.chunks import Payload
from fedveil_proto.transport.errors import Code, Refused, Unreachable, Untrusted
from fedveil_proto.transport.retry import with_retries
from fedveil_proto.transport.service import PROTOCOL, Link, LocalLink
from fedveil_server.backends.base import RoundLost, RoundSpent
from fedveil_server.guards.bounds import ImpossibleResult

M = TypeVar("M", bound=Message)


class Holders:
    """`links` are by name, in the holders' order. The time of a call is charged to `meter` as waiting."""

    def __init__(self, links: Mapping[str, Link], meter: CostMeter, patience: float = 0) -> None:
        self._links, self._meter, self._patience = links, meter, patience
        self.announcements: dict[str, pb.Announcement] = {}
        """Of those that take part in this round."""

    def begin(self, terms: Terms, round_number: int) -> None:
        """This call uses no quota, so it is repeated while a holder cannot be reached."""
        names, sizes = terms.holders, {"size": terms.size, "predictor_size": terms.predictor_size}
        request = pb.Beginning(protocol=PROTOCOL, round=round_number, terms=terms.text, **sizes)
        replies = self._call_all("BeginRound", dict.fromkeys(names, request), pb.Announcement, self._patience)
        self.announcements = {name: each for name, each in zip(names, replies, strict=True) if each.key}
        if len(self.announcements) < len(names):
            raise RoundSpent(
                "the round broke off after the key holders had begun to release, and they never repeat one"
            )

    def ask(self, method: str, request: Message, reply: type[M], *, first: Message | None = None) -> list[M]:
        """Ask every holder of this round. The `first` one may get another request."""
        requests = dict.fromkeys(self.announcements, request)
        requests |= dict.fromkeys(list(requests)[:1], first or request)
        return self._call_all(method, requests, reply)

    def shares(
        self, method: str, request: Message, dtype: str, *shape: int, first: Message | None = None
    ) -> list[NDArray[Any]]:
        """Each holder's answer, as an array of this shape."""
        replies = self.ask(method, request, pb.Shares, first=first)
        try:
            return [unpack_array(reply.values, dtype, *shape) for reply in replies]
        except Refused:
            raise ImpossibleResult("a key holder's share has the wrong length") from None

    def finish(self) -> None:
        # The run is complete whether or not a holder hears of it.
        for name in self._links:
            with suppress(FedveilError):
                self._call_all("Finish", {name: pb.Nothing()}, pb.Nothing)

    def take_traffic(self) -> dict[str, int]:
        links = self._links.values()
        traffic = {
            "server->keyholder": sum(link.sent for link in links),
            "keyholder->server": sum(link.received for link in links),
        }
        for link in links:
            link.sent = link.received = 0
        return traffic

    def _call_all(
        self, method: str, requests: Mapping[str, Message], reply: type[M], patience: float = 0
    ) -> list[M]:
        def call(name: str) -> M:
            return self._call(name, method, requests[name], reply, patience)

        with self._meter.phase("waiting"):
            # Holders in this process take turns, or each would be billed for the others' CPU time too.
            if len(requests) < 2 or all(isinstance(link, LocalLink) for link in self._links.values()):
                return list(map(call, requests))
            threads = ThreadPoolExecutor(len(requests))
            try:
                return list(threads.map(call, requests))
            finally:
                # An interrupted server must not wait for a holder that is away.
                threads.shutdown(wait=False)

    def _call(self, name: str, method: str, request: Message, reply: type[M], patience: float) -> M:
        who, parts = "the key holder" if name == "keyholder" else name, [request.SerializeToString()]
        if hasattr(request, "key"):
            # Protocol buffers read two messages in a row as one.
            parts.append(cast(Any, type(request))(key=self.announcements[name].key).SerializeToString())
        payload = Payload(lambda: parts)
        try:
            return with_retries(lambda: self._links[name].call(method, payload, reply), patience=patience)
        except Unreachable as error:
            raise (FedveilError if patience else RoundLost)(f"{error}.") from None
        except Untrusted as error:
            raise InputError(str(error)) from None
        except Refused as refusal:
            if refusal.code == Code.UNIMPLEMENTED:
                raise InputError(
                    f"version mismatch: {who} does not speak protocol {PROTOCOL}. "
                    "Install the same fedveil on both."
                ) from None
            lost = refusal.code in (Code.ABORTED, Code.DATA_LOSS, Code.UNAVAILABLE)
            raise (RoundLost if lost else FedveilError)(f"{who} refused {method}: {refusal}.") from None
