"""The private folder through which the launcher hands each party its own credentials and rows.

It lies outside the run folder, and is removed when the run ends.
"""

import ctypes
import io
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from uuid import uuid4

import cloudpickle

from fedveil_core.errors import FedveilError, InputError, as_input_error
from fedveil_core.storage.files import append_record, read_records, write_atomically, writing

# No client's name begins with a dot, so none of these can be taken for a client's folder.
_SHARED, _PROGRESS, _ERRORS = ".federation", ".progress.jsonl", ".errors.jsonl"
_FROZEN = ".frozen-"
_STAY_IN_PROCESS = '\nSet transport = "inprocess".'


class _Pickler(cloudpickle.Pickler):
    """Keeps the gradient hooks of a parameter, which torch drops.

    Each frozen parameter goes to a file of its own in `folder`, for the parties to share.
    """

    def __init__(self, file: io.BytesIO, folder: Path) -> None:
        super().__init__(file)
        self._folder = folder

    def reducer_override(self, value: Any) -> Any:
        # A key holder's process imports this file, and has no use for torch.
        from torch import nn

        from fedveil_core.models.copies import add_extras, extras_of
        from fedveil_core.models.sharing import bytes_of, is_frozen

        if is_frozen(value) and value.numel():
            path = self._folder / f"{_FROZEN}{uuid4()}"
            with writing(path), path.open("wb") as file:
                file.writelines(bytes_of(value))
            return (
                _frozen_parameter,
                (path, value.dtype, value.shape),
                extras_of(value),
                None,
                None,
                add_extras,
            )
        if isinstance(value, nn.Parameter) and (extras := extras_of(value))[1]:
            return type(value), (value.data,), extras, None, None, add_extras
        return super().reducer_override(value)


@cache
def _frozen_bytes(path: Path) -> Any:
    import torch

    tensor = torch.empty(path.stat().st_size, dtype=torch.uint8)
    with path.open("rb") as file:
        # Not through `numpy()`, after which torch shares a tensor with no copy of the model.
        file.readinto((ctypes.c_char * len(tensor)).from_address(tensor.data_ptr()))
    return tensor


def _frozen_parameter(path: Path, dtype: Any, shape: tuple[int, ...]) -> Any:
    from torch import nn

    return nn.Parameter(_frozen_bytes(path).view(dtype).view(shape), requires_grad=False)


@dataclass(frozen=True)
class Scratch:
    path: Path

    def hand_over(self, party: str, **holdings: object) -> None:
        with writing(self.path / party):
            (self.path / party).mkdir(mode=0o700)
        for name, value in holdings.items():
            self._store(self.path / party / name, value, f"the {name} of {party}")

    def holding(self, party: str, name: str) -> Any:
        return self._load(self.path / party / name)

    def publish(self, federation: object) -> None:
        """Leave what the server and all clients share."""
        self._store(self.path / _SHARED, federation, "the model, the train hook or a plug-in")

    def read_frozen_weights(self) -> None:
        """Read those of the published model, so that processes which are forked from this one share them."""
        for path in self.path.glob(f"{_FROZEN}*"):
            _frozen_bytes(path)

    def published(self) -> Any:
        return self._load(self.path / _SHARED)

    def _store(self, path: Path, value: object, what: str) -> None:
        """cloudpickle also takes classes and functions that were defined in a script or a notebook."""
        with as_input_error(f"{what} cannot be sent to another process", ending=_STAY_IN_PROCESS):
            _Pickler(content := io.BytesIO(), path.parent).dump(value)
        write_atomically(path, content.getvalue(), secret=True)

    def _load(self, path: Path) -> Any:
        with as_input_error("cannot load what the run handed over", ending=_STAY_IN_PROCESS):
            return cloudpickle.loads(path.read_bytes())

    def announce(self, party: str, port: int) -> None:
        write_atomically(self.path / party / "port", str(port))

    def address(self, party: str) -> str:
        """Port 0, for any free one, until the party has announced its own."""
        port = self.path / party / "port"
        return f"127.0.0.1:{port.read_text() if port.exists() else 0}"

    @property
    def progress(self) -> Path:
        return self.path / _PROGRESS

    def report_progress(self, line: str) -> None:
        # If the disk is full, the round itself says so.
        with suppress(FedveilError):
            append_record(self.progress, {"line": line})

    def report_error(self, party: str, error: FedveilError) -> None:
        complaint = {"text": f"{party}: {error}", "input": isinstance(error, InputError)}
        try:
            append_record(self.path / _ERRORS, complaint)
        except FedveilError:
            # A full disk may be the very complaint.
            print(complaint["text"], file=sys.stderr, flush=True)

    def first_error(self) -> FedveilError | None:
        for complaint in read_records(self.path / _ERRORS):
            return (InputError if complaint["input"] else FedveilError)(complaint["text"])
        return None
