"""Splits a message into chunks, and joins them again only if length and digest are as declared."""

import hashlib
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from fedveil_proto.fedveil_pb2 import Chunk
from fedveil_proto.transport.errors import Code, Refused

CHUNK_BYTES = 1 << 20
MESSAGE_BYTES = CHUNK_BYTES + 1024
"""The largest gRPC message that any party accepts."""
UPLOAD_BYTES = 1 << 30
"""No model may need more. The limit in a run is the size that its own model needs."""
TRANSFER_BYTES = (1 << 31) - 1
"""Protocol buffers cannot be larger."""

M = TypeVar("M", bound=Message)


def serialise(message: Message) -> bytes:
    """The bytes of `SerializeToString`, which is slow on many ciphertexts: it regrows one buffer."""
    payload = io.BytesIO()
    for field, value in message.ListFields():
        one_by_one = field.is_repeated and field.type == field.TYPE_BYTES
        for piece in ([each] for each in value) if one_by_one else [value]:
            payload.write(type(message)(**{field.name: piece}).SerializeToString())
    return payload.getvalue()


def split(payload: bytes) -> Iterator[Chunk]:
    yield Chunk(length=len(payload), sha256=hashlib.sha256(payload).digest(), data=payload[:CHUNK_BYTES])
    for start in range(CHUNK_BYTES, len(payload), CHUNK_BYTES):
        yield Chunk(data=payload[start : start + CHUNK_BYTES])


def join(chunks: Iterable[Chunk], limit: int) -> bytes:
    """Refuse a transfer of over `limit` bytes on its first chunk. A cancelled stream can look complete."""
    stream = iter(chunks)
    first = next(stream, None)
    if first is None:
        raise Refused(Code.DATA_LOSS, "the transfer is empty")
    if first.length > limit:
        raise Refused(Code.OUT_OF_RANGE, f"the transfer has {first.length} bytes, and the limit is {limit}")
    payload, digest, size = io.BytesIO(), hashlib.sha256(), None
    for chunk in itertools.chain([first], stream):
        # Only the last chunk may be short, so a peer cannot hold a stream open with crumbs.
        if size is not None and (size != CHUNK_BYTES or payload.tell() >= first.length):
            raise Refused(Code.DATA_LOSS, "the transfer goes on after its last chunk")
        data = chunk.data
        digest.update(data)
        size = payload.write(data)
    if payload.tell() != first.length:
        raise Refused(Code.DATA_LOSS, f"the transfer has {payload.tell()} of {first.length} declared bytes")
    if digest.digest() != first.sha256:
        raise Refused(Code.DATA_LOSS, "the transfer does not match its digest")
    return payload.getvalue()


def parse(payload: bytes, kind: type[M]) -> M:
    try:
        return kind.FromString(payload)
    except DecodeError:
        raise Refused(Code.INVALID_ARGUMENT, f"the transfer is not a valid {kind.__name__}") from None
