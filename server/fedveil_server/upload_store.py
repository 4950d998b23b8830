"""Keeps a round's ciphertexts on disk, so that the server's memory does not grow with their number.

They lie in one file that has no name. The operating system frees it however the server ends, even by SIGKILL.
"""

import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from fedveil_core.errors import FedveilError

_DESCRIPTORS = "/proc/self/fd"


@dataclass(frozen=True)
class StoredCiphertext:
    """`bytes()` reads it. A worker that can open `path` is sent this reference, and any other the bytes."""

    path: str
    offset: int
    length: int
    shared: bool

    def __bytes__(self) -> bytes:
        with open(self.path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), self.length, self.offset)

    def __reduce__(self) -> tuple[Any, ...]:
        return (StoredCiphertext, tuple(vars(self).values())) if self.shared else (bytes, (bytes(self),))


class UploadStore:
    """Uses the disk that `folder` is on. `local_workers` says whether the workers run on this machine."""

    def __init__(self, folder: Path, chunks: int, *, local_workers: bool) -> None:
        self._folder, self.chunks = folder, chunks
        """The ciphertexts in one upload. Each takes some memory here, so a caller must refuse more."""
        self._shared = local_workers and os.path.isdir(_DESCRIPTORS)
        self._file: IO[bytes] | None = None

    def put(self, ciphertexts: Iterable[bytes]) -> list[StoredCiphertext]:
        """Store one upload. Calls must not overlap."""
        stored = []
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 - see `close`
            descriptor = self._file.fileno()
            path = f"{os.path.realpath(_DESCRIPTORS) if self._shared else '/dev/fd'}/{descriptor}"
            # A writer of its own, so that no bytes stay buffered after a failure.
            with open(descriptor, "ab", closefd=False) as file:
                for content in ciphertexts:
                    stored.append(StoredCiphertext(path, file.tell(), len(content), self._shared))
                    file.write(content)
        except OSError as error:
            raise FedveilError(
                f"cannot store this round's uploads on the disk of {self._folder}: {error.strerror}.\n"
                "It needs room for the ciphertexts of every client in a round. Free some space there."
            ) from error
        return stored

    def clear(self) -> None:
        if self._file is not None:
            os.ftruncate(self._file.fileno(), 0)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
