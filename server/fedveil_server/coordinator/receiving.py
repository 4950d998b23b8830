"""Streams an upload from the wire into the upload store, and finds its parts there.

Protocol buffers parse only whole messages in memory. So the fields are told apart here, by their tags and
lengths: the large ones stay on disk, and the library parses the few bytes that remain.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.chunks import Transfer, parse
from fedveil_proto.transport.errors import Code, Refused
from fedveil_server.backends.base import ENVELOPE_BYTES
from fedveil_server.upload_store import Slot, StoredBytes, UploadStore

_VARINT, _LENGTH_DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
"""Wire types. Those that are left out are for groups, which proto3 does not have."""
_CIPHERTEXT = pb.Upload.CIPHERTEXTS_FIELD_NUMBER << 3 | _LENGTH_DELIMITED
_PLAINTEXT = pb.Upload.PLAINTEXT_FIELD_NUMBER << 3 | _LENGTH_DELIMITED
_LONGEST_VARINT = 10


@dataclass(frozen=True)
class Received:
    """An upload that arrived whole. The `envelope` has all its fields but the ciphertexts and plaintext."""

    envelope: pb.Upload
    ciphertexts: list[StoredBytes]
    plaintext: StoredBytes
    size: int
    sha256: bytes
    slot: Slot


def receive_upload(store: UploadStore, transfer: Transfer) -> Received:
    """A caller that does not keep the upload must release its slot."""
    with store.slot() as slot:
        stored, read = store.write(slot, transfer), partial(store.read, slot)
        envelope, ciphertexts, plaintext = bytearray(), [], stored[:0]
        for count, (tag, start, content, stop) in enumerate(_fields(read, stored.length)):
            if tag == _CIPHERTEXT:
                ciphertexts.append(stored[content:stop])
            elif tag == _PLAINTEXT:
                plaintext = stored[content:stop]
            elif len(envelope) + stop - start <= ENVELOPE_BYTES:
                envelope += read(start, stop - start)
            else:
                raise Refused(
                    Code.INVALID_ARGUMENT, f"the upload has over {ENVELOPE_BYTES} bytes beside its update"
                )
            # An empty field takes two bytes to send, and far more time and memory here.
            if count >= store.chunks + ENVELOPE_BYTES // 2:
                raise Refused(Code.INVALID_ARGUMENT, f"the upload has over {count} fields")
        parsed = parse(bytes(envelope), pb.Upload)
        return Received(parsed, ciphertexts, plaintext, transfer.length, transfer.sha256, slot)


def _fields(read: Callable[[int, int], bytes], length: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield each field's tag, and where the field starts, where its content starts, and where both stop."""
    start = 0
    while start < length:
        header = read(start, min(2 * _LONGEST_VARINT, length - start))
        tag, used = _varint(header, 0)
        if (wire_type := tag & 7) == _LENGTH_DELIMITED:
            size, used = _varint(header, used)
        elif wire_type == _VARINT:
            size = _varint(header, used)[1] - used
        elif wire_type in _FIXED_BYTES:
            size = _FIXED_BYTES[wire_type]
        else:
            raise _invalid()
        if (stop := start + used + size) > length:
            raise _invalid()
        yield tag, start, start + used, stop
        start = stop


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """The number at `start`, and where it stops."""
    value = 0
    for place, byte in enumerate(data[start : start + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, start + place + 1
    raise _invalid()


def _invalid() -> Refused:
    return Refused(Code.INVALID_ARGUMENT, "the transfer is not a valid Upload")
