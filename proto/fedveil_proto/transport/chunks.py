"""Splits a message into chunks, and joins them again only if length and digest are as declared."""

import hashlib
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from fedveil_proto.fedveil_pb2 import Chunk
from fedveil_proto.transport.errors import Code, Refused

CHUNK_BYTES = 1 << 20
MESSAGE_BYTES = CHUNK_BYTES + 1024
"""The largest gRPC message that any party accepts."""
TRANSFER_BYTES = (1 << 31) - 1
"""Protocol buffers cannot be larger."""

M = TypeVar("M", bound=Message)


class Payload:
    """Bytes to send, which need never be in memory all at once. Each call of `pieces` gives them anew."""

    def __init__(self, pieces: Callable[[], Iterable[bytes]]) -> None:
        self._pieces, self.length, digest = pieces, 0, hashlib.sha256()
        for piece in pieces():
            self.length += len(piece)
            digest.update(piece)
        self._sha256 = digest.digest()

    def __bytes__(self) -> bytes:
        return _concatenate(self._pieces())

    def chunks(self) -> Iterator[Chunk]:
        blocks = _blocks(self._pieces())
        yield Chunk(length=self.length, sha256=self._sha256, data=next(blocks, b""))
        for block in blocks:
            yield Chunk(data=block)


class Transfer:
    """Bytes on their way, of which none is read without a limit. `arrived` is told a whole one's size."""

    def __init__(self, chunks: Iterable[Chunk], arrived: Callable[[int], None] = lambda _: None) -> None:
        self._chunks, self._arrived = iter(chunks), arrived

    def message(self, kind: type[M], limit: int) -> M:
        return parse(_concatenate(self.pieces(limit)), kind)

    def pieces(self, limit: int) -> Iterator[bytes]:
        """Ends in a refusal unless the bytes were as declared, since a cancelled stream can look complete."""
        if (first := next(self._chunks, None)) is None:
            raise Refused(Code.DATA_LOSS, "the transfer is empty")
        if (length := first.length) > limit:
            raise Refused(Code.OUT_OF_RANGE, f"the transfer has {length} bytes, and the limit is {limit}")
        digest, received, size = hashlib.sha256(), 0, None
        for chunk in itertools.chain([first], self._chunks):
            # Only the last chunk may be short, so a peer cannot hold a stream open with crumbs.
            if size is not None and (size != CHUNK_BYTES or received >= length):
                raise Refused(Code.DATA_LOSS, "the transfer goes on after its last chunk")
            data = chunk.data
            size = len(data)
            received += size
            if received > length:
                break
            digest.update(data)
            yield data
        if received != length:
            raise Refused(Code.DATA_LOSS, f"the transfer has {received} of {length} declared bytes")
        if digest.digest() != first.sha256:
            raise Refused(Code.DATA_LOSS, "the transfer does not match its digest")
        self._arrived(length)


def join(chunks: Iterable[Chunk], limit: int) -> bytes:
    return _concatenate(Transfer(chunks).pieces(limit))


def parse(payload: bytes, kind: type[M]) -> M:
    try:
        return kind.FromString(payload)
    except DecodeError:
        raise Refused(Code.INVALID_ARGUMENT, f"the transfer is not a valid {kind.__name__}") from None


def _blocks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, cut so that each block but the last fills a chunk."""
    parts: list[memoryview] = []
    room = CHUNK_BYTES
    for piece in pieces:
        rest = memoryview(piece)
        while len(rest) >= room:
            yield b"".join([*parts, rest[:room]])
            parts, rest, room = [], rest[room:], CHUNK_BYTES
        parts.append(rest)
        room -= len(rest)
    if room < CHUNK_BYTES:
        yield b"".join(parts)


def _concatenate(pieces: Iterable[bytes]) -> bytes:
    """Unlike `bytes.join`, this never holds all the pieces beside the result."""
    whole = io.BytesIO()
    whole.writelines(pieces)
    return whole.getvalue()
