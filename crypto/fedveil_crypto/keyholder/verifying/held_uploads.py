"""The ciphertexts that a holder has checked in this round. They wait in a temporary file without a name."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

from fedveil_core.errors import FedveilError
from fedveil_crypto.threshold.uploads import CIPHERTEXT_BYTES, Uploads

_MEMORY_BYTES = 64 << 20


@dataclass(frozen=True)
class _Stored:
    file: IO[bytes]
    offset: int

    def __bytes__(self) -> bytes:
        self.file.seek(self.offset)
        return self.file.read(CIPHERTEXT_BYTES)


class HeldUploads:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115 - see `close`
        self._uploads: dict[str, list[_Stored]] = {}
        self._end = 0

    def add(self, client: str, ciphertexts: Sequence[bytes]) -> None:
        start = self._file.seek(self._end)
        try:
            for ciphertext in ciphertexts:
                self._end += self._file.write(ciphertext)
            self._file.flush()
        except OSError as error:
            raise FedveilError(
                f"cannot store this round's uploads in {tempfile.gettempdir()}: {error.strerror}.\n"
                "Free some space there, or set TMPDIR."
            ) from error
        self._uploads[client] = [_Stored(self._file, at) for at in range(start, self._end, CIPHERTEXT_BYTES)]

    def of(self, names: Sequence[str]) -> Uploads:
        return {name: self._uploads[name] for name in names}

    def close(self) -> None:
        self._file.close()
