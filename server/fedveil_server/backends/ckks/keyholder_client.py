"""The server's calls to the key holder."""

from typing import Any, TypeVar, cast

from google.protobuf.message import Message

from fedveil_core.arrays import Floats
from fedveil_core.costs import CostMeter
from fedveil_core.errors import FedveilError, InputError
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.arrays import unpack_floats
from fedveil_proto.transport.chunks import Payload
from fedveil_proto.transport.errors import Code, Refused, Unreachable, Untrusted
from fedveil_proto.transport.retry import patiently
from fedveil_proto.transport.service import REVISION, Link

M = TypeVar("M", bound=Message)


class RoundLost(FedveilError):
    """The key holder went away or changed its keys, so the round must start again."""


class KeyHolderClient:
    """Time spent in a call is the key holder's work, and is charged to the server as waiting."""

    def __init__(self, link: Link, meter: CostMeter, patience: float = 0, name: str = "keyholder") -> None:
        self._name = "the key holder" if name == "keyholder" else name
        self._link, self._meter, self._patience = link, meter, patience
        self.epoch = b""
        self.revision = REVISION

    def call(self, method: str, request: Message | Payload, reply: type[M], *, retry: bool = False) -> M:
        """With `retry`, the call is repeated for up to `patience` seconds. It must then use no quota."""
        patience = self._patience if retry else 0
        try:
            with self._meter.phase("waiting"):
                return patiently(lambda: self._link.call(method, request, reply), patience=patience)
        except Unreachable as error:
            raise (FedveilError if patience else RoundLost)(f"{error}.") from None
        except Untrusted as error:
            raise InputError(str(error)) from None
        except Refused as refusal:
            if refusal.code == Code.UNIMPLEMENTED and method in ("BeginRound", "OpenRound"):
                raise InputError(
                    f"config mismatch: {self._name} and the server differ in whether key holders verify. "
                    "Use kits from one `fedveil provision`, with the same settings."
                ) from None
            lost = refusal.code in (Code.ABORTED, Code.DATA_LOSS, Code.UNAVAILABLE)
            raise (RoundLost if lost else FedveilError)(
                f"{self._name} refused {method}: {refusal}."
            ) from None

    def ask(self, method: str, request: Message, reply: type[M]) -> M:
        """A call about ciphertexts, which must name the key pair that they are under."""
        cast(Any, request).epoch = self.epoch
        return self.call(method, request, reply)

    def numbers(self, method: str, request: Message, count: int) -> Floats:
        return unpack_floats(self.ask(method, request, pb.Numbers).values, count)

    def take_traffic(self) -> dict[str, int]:
        traffic = {"server->keyholder": self._link.sent, "keyholder->server": self._link.received}
        self._link.sent = self._link.received = 0
        return traffic
