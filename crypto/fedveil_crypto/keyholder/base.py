"""What both kinds of key holder share: one call at a time, under the current key, metered and logged."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from fedveil_core.costs import CostMeter
from fedveil_core.errors import FedveilError
from fedveil_crypto.ckks.wire import Malformed
from fedveil_crypto.keyholder.disclosure_log import DisclosureLog
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.errors import Code, Refused
from fedveil_proto.transport.service import Endpoint, Peer, Service

Operations = dict[str, tuple[type[Message], Callable[[Any], Message], str, int]]
"""By name: a call's request, its handler, the phase that pays for it, and the most bytes that it may take."""
_NO_DISK = "the key holder cannot write to its disk"


class BaseKeyHolder(ABC):
    def __init__(self, service: str, operations: Operations, log: Path | None) -> None:
        self._disclosures = DisclosureLog(log)
        self._meter = CostMeter()
        self._lock = threading.Lock()
        self.finished = threading.Event()
        self.failure: FedveilError | None = None
        endpoints = {
            name: Endpoint(request, self._guarded(operation, phase), limit)
            for name, (request, operation, phase, limit) in operations.items()
        }
        self.service = Service(service, "server", endpoints)

    @abstractmethod
    def _epoch(self) -> bytes | None:
        """The name of the key under which requests can be served now."""

    def _guarded(self, operation: Callable[[Any], Message], phase: str) -> Callable[[Peer, Any], Message]:
        def handle(_: Peer, request: Any) -> Message:
            with self._lock, self._meter.phase(phase):
                if self.failure is not None:
                    raise Refused(Code.UNAVAILABLE, _NO_DISK)
                if hasattr(request, "epoch") and request.epoch != self._epoch():
                    raise Refused(Code.ABORTED, "the key holder has other keys now; begin the round again")
                try:
                    return operation(request)
                except Malformed as error:
                    raise Refused(Code.INVALID_ARGUMENT, f"bad ciphertext: {error}") from None
                except FedveilError as error:
                    # Nothing may be released that the disclosure log does not show.
                    self.failure = error
                    self.finished.set()
                    raise Refused(Code.UNAVAILABLE, _NO_DISK) from None

        return handle

    def _take_costs(self) -> pb.Costs:
        costs = self._meter.take()
        return pb.Costs(wall=costs.wall, cpu=costs.cpu, peak_memory=costs.peak_memory)
