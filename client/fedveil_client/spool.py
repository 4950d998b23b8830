"""Holds an upload's ciphertexts until the server has them, since they are 11 times the size of the model."""

import tempfile
import threading
from collections.abc import Iterable, Iterator

from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.chunks import CHUNK_BYTES, Payload, serialise

_MEMORY_BYTES = 64 << 20


class Spool:
    """Serialised ciphertexts: in memory if they are few, and otherwise in a temporary file without a name."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115 - see `close`
        # The thread that sent a call which broke off may still be reading when the next try begins.
        self._lock = threading.Lock()
        self.size = 0

    def extend(self, ciphertexts: Iterable[bytes]) -> None:
        for ciphertext in ciphertexts:
            self.size += self._file.write(pb.Upload(ciphertexts=[ciphertext]).SerializeToString())

    def payload(self, envelope: pb.Upload) -> Payload:
        """The `envelope` with these ciphertexts. Protocol buffers read two messages in a row as one."""
        head = serialise(envelope)

        def pieces() -> Iterator[bytes]:
            yield head
            yield from map(self._read, range(0, self.size, CHUNK_BYTES))

        return Payload(pieces)

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _read(self, start: int) -> bytes:
        with self._lock:
            # That thread would log an error, though nobody wants its bytes any more.
            if self._file.closed:
                return b""
            self._file.seek(start)
            return self._file.read(CHUNK_BYTES)
