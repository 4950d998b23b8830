"""Keeps a round's uploads on disk, so that the server's memory does not grow with their number.

They lie in one file that has no name. The operating system frees it however the server ends, even by SIGKILL.
"""

import os
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from fedveil_core.errors import FedveilError

_DESCRIPTORS = "/proc/self/fd"


class Cleared(Exception):
    """The store was emptied while this upload was on its way."""


@dataclass(frozen=True)
class StoredBytes:
    """`bytes()` reads them. A worker that can open `path` is sent this reference, and any other the bytes."""

    path: str
    offset: int
    length: int
    shared: bool

    def __getitem__(self, part: slice) -> "StoredBytes":
        start, stop, _ = part.indices(self.length)
        return replace(self, offset=self.offset + start, length=max(stop - start, 0))

    def __bytes__(self) -> bytes:
        with open(self.path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), self.length, self.offset)

    def __reduce__(self) -> tuple[Any, ...]:
        return (StoredBytes, tuple(vars(self).values())) if self.shared else (bytes, (bytes(self),))


class UploadStore:
    """Gives each upload a slot in the file, so that many can arrive at once.

    Args:
        folder: The file is on the disk of this folder, or with None among the temporary files.
        limit: The most bytes that one upload may take.
        local_workers: Whether the workers run on this machine.
    """

    def __init__(self, folder: Path | None, limit: int, *, local_workers: bool) -> None:
        self._folder, self.limit = folder or tempfile.gettempdir(), limit
        # Only through these can another process open a file that has no name.
        self._shared = local_workers and os.path.isdir(_DESCRIPTORS)
        self._descriptors = os.path.realpath(_DESCRIPTORS) if self._shared else "/dev/fd"
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._free: list[int] = []
        self._end = self._generation = 0
        self._closed = False

    @contextmanager
    def keeping(self, pieces: Iterable[bytes]) -> Iterator[StoredBytes]:
        """Store the `pieces` as they come, which together must be within the limit.

        If that or the block fails, the next upload overwrites this one, so that refused ones cannot add up.
        """
        with self._lock:
            if not self._free:
                self._free.append(self._end)
                self._end += self.limit
            offset, generation = self._free.pop(), self._generation
        try:
            yield self._write(pieces, offset, generation)
        except BaseException:
            with self._lock:
                if generation == self._generation:
                    self._free.append(offset)
            raise

    def _write(self, pieces: Iterable[bytes], offset: int, generation: int) -> StoredBytes:
        length = 0
        for piece in pieces:
            rest = memoryview(piece)
            assert length + len(rest) <= self.limit
            with self._open(generation) as descriptor:
                while rest:
                    written = os.pwrite(descriptor, rest, offset + length)
                    length, rest = length + written, rest[written:]
        with self._open(generation) as descriptor:
            return StoredBytes(f"{self._descriptors}/{descriptor}", offset, length, self._shared)

    def clear(self) -> None:
        with self._lock:
            self._free, self._end, self._generation = [], 0, self._generation + 1
            if self._file is not None:
                os.ftruncate(self._file.fileno(), 0)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._file is not None:
                self._file.close()

    @contextmanager
    def _open(self, generation: int) -> Iterator[int]:
        with self._lock:
            # The slot's place may be another upload's by now.
            if self._closed or generation != self._generation:
                raise Cleared
            try:
                self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 - see `close`
                yield self._file.fileno()
            except OSError as error:
                raise FedveilError(
                    f"cannot store this round's uploads on the disk of {self._folder}: {error.strerror}.\n"
                    "It needs room for the upload of every client in a round. Free some space there."
                ) from error
