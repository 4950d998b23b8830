"""The server's calls to all key holders at once."""

from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

from google.protobuf.message import Message

from fedveil_core.costs import CostMeter
from fedveil_proto.transport.chunks import Payload
from fedveil_proto.transport.service import Link, LocalLink
from fedveil_server.backends.ckks.keyholder_client import KeyHolderClient

M = TypeVar("M", bound=Message)


class Holders:
    """`links` are by name, in the holders' order. The time of a call is charged to `meter` as waiting."""

    def __init__(self, links: Mapping[str, Link], meter: CostMeter, patience: float = 0) -> None:
        self.names, self._meter, self.epoch = list(links), meter, b""
        # Holders in this process take turns, or each would be billed for the others' CPU time too.
        self._in_process = all(isinstance(link, LocalLink) for link in links.values())
        self.clients = [
            KeyHolderClient(link, meter if self._in_process else CostMeter(), patience, name)
            for name, link in links.items()
        ]

    def call(self, method: str, request: Message, reply: type[M], *, retry: bool = False) -> list[M]:
        payload = Payload.of(request)

        def call(client: KeyHolderClient) -> M:
            return client.call(method, payload, reply, retry=retry)

        if self._in_process:
            return list(map(call, self.clients))
        threads = ThreadPoolExecutor(len(self.clients))
        try:
            with self._meter.phase("waiting"):
                return list(threads.map(call, self.clients))
        finally:
            # An interrupted server must not wait for a holder that is away.
            threads.shutdown(wait=False)

    def ask(self, method: str, request: Message, reply: type[M]) -> list[M]:
        """A call about uploads, which must name the key that they are under."""
        cast(Any, request).epoch = self.epoch
        return self.call(method, request, reply)

    def take_traffic(self) -> dict[str, int]:
        traffic: Counter[str] = Counter()
        for client in self.clients:
            traffic.update(client.take_traffic())
        return dict(traffic)
