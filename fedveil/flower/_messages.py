"""How a round's task and a node's upload travel in Flower's records."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from fedveil_core.arrays import Floats
from fedveil_core.errors import FedveilError
from fedveil_crypto.pki.signatures import is_signed_by, sign
from fedveil_crypto.protocol.announcements import digest
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.channels import Credentials
from fedveil_proto.transport.chunks import parse
from fedveil_proto.transport.errors import Refused
from fedveil_proto.transport.service import Peer
from fedveil_proto.transport.uploads import ENVELOPE_BYTES, read_envelope
from fedveil_server.admission import Submission

TASK, UPLOAD, SIGNER = "fedveil.task", "fedveil.upload", "fedveil.signer"
SIMULATION = "fedveil.simulation"
"""A record with the paths of a simulation's kits. Only `simulation_mod` reads it."""
_WRAPPED = "fedveil/"
"""Goes before the app's own keys. A node without the mod then finds no model, and so sends no plaintext."""


@dataclass(frozen=True)
class Order:
    """What a train message tells the mod.

    Attributes:
        record: The key of the ArrayRecord with the global model.
        keys: Those of the arrays that make up the model's vector, in order.
        units: What 1 in an update stands for, for the buffers at the end of that vector.
    """

    task: pb.Task
    record: str
    keys: list[str]
    units: Floats

    def wrap(self, content: RecordDict) -> RecordDict:
        """The app's `content`, with this order."""
        fields = {"task": self.task.SerializeToString(), "record": self.record, "keys": self.keys}
        # Flower's `message_size_mod` fails on an empty value.
        units = {"units": self.units.astype("<f8").tobytes()} if self.units.size else {}
        wrapped = {_WRAPPED + key: record for key, record in content.items()}
        return RecordDict({**wrapped, TASK: ConfigRecord(fields | units)})

    @classmethod
    def unwrap(cls, content: RecordDict) -> tuple["Order", RecordDict]:
        if TASK not in content:
            raise FedveilError("this node trains only for a server that runs fedveil.flower.Strategy.")
        fields = content[TASK]
        if len(set(keys := fields["keys"])) < len(keys):
            # The model would seem larger, and the server could ask more about each update.
            raise FedveilError("the server lists an array twice; nothing was encrypted.")
        units = np.frombuffer(fields.get("units", b""), "<f8")
        order = cls(parse(fields["task"], pb.Task), fields["record"], keys, units)
        own = {key.removeprefix(_WRAPPED): each for key, each in content.items() if key.startswith(_WRAPPED)}
        return order, RecordDict(own)


def digest_of(message: Message) -> bytes:
    """Of all that a train message says. A key holder admits only nodes that signed the same one."""
    # Flower's own `object_id` would leave the arrays in a state that its simulation cannot pickle.
    parts = [digest("flower record", key, *_fields(record)) for key, record in message.content.items()]
    return digest("flower task", message.metadata.message_type, *parts)


def _fields(record: ArrayRecord | ConfigRecord | MetricRecord) -> list[bytes]:
    if not isinstance(record, ArrayRecord):
        return [record.deflate()]
    return [
        digest("flower array", key, each.dtype, repr(tuple(each.shape)), each.stype, each.data)
        for key, each in record.items()
    ]


def size_of(content: RecordDict) -> int:
    """The bytes of its arrays, and of its other records as Flower serialises them."""
    arrays = sum(record.count_bytes() for record in content.array_records.values())
    return arrays + sum(len(each.deflate()) for each in content.values() if not isinstance(each, ArrayRecord))


def vector_of(arrays: ArrayRecord, keys: Sequence[str]) -> Floats:
    return np.concatenate([arrays[key].numpy().ravel() for key in keys], dtype=np.float64)


def pack_upload(upload: bytes, name: str, credentials: Credentials) -> dict[str, ArrayRecord | ConfigRecord]:
    """Flower's node ids are on no roster, so the node signs. An Array of any size travels in chunks."""
    signature = sign(digest("flower upload", upload), credentials)
    return {
        UPLOAD: ArrayRecord({"bytes": Array("uint8", (len(upload),), UPLOAD, upload)}),
        SIGNER: ConfigRecord({"name": name, "signature": signature.SerializeToString()}),
    }


def unpack_upload(content: RecordDict, ticket: bytes, credentials: Credentials) -> tuple[str, Submission]:
    """Which client on the roster made this reply to the task with that `ticket`, and its upload."""
    if UPLOAD not in content:
        raise FedveilError("its reply has no upload, so its ClientApp lacks fedveil.flower.mod")
    try:
        upload, name = content[UPLOAD]["bytes"].data, str(content[SIGNER]["name"])
        signature = parse(content[SIGNER]["signature"], pb.Signature)
        envelope, start = read_envelope(upload[:ENVELOPE_BYTES])
    except (AttributeError, KeyError, TypeError, Refused):
        raise FedveilError("its upload is malformed") from None
    signed = digest("flower upload", upload)
    if not is_signed_by(Peer("client", name), signed, signature, credentials.trusted):
        raise FedveilError("its upload is not signed by a client on the roster")
    if envelope.ticket != ticket:
        raise FedveilError("its upload is for another round")
    if not 0 <= envelope.epsilon < math.inf:
        raise FedveilError("the ε that it reports is negative or not finite")
    return name, Submission(envelope, upload[start:], len(upload))
