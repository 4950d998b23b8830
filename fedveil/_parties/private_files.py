"""Stores what only one party may read: its credentials and its encoded rows."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from fedveil_core.data.rows import Rows
from fedveil_core.errors import InputError
from fedveil_core.storage.files import write_atomically
from fedveil_proto.transport.channels import Credentials

AUTHORITY, CERTIFICATE, KEY = "authority.pem", "certificate.pem", "key.pem"


def load_credentials(folder: Path) -> Credentials:
    try:
        authority, certificate, key = ((folder / name).read_bytes() for name in (AUTHORITY, CERTIFICATE, KEY))
        return Credentials(authority, certificate, key)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.") from error


def save_rows(path: Path, rows: Rows) -> None:
    if rows.are_items:
        from fedveil_core.data.item_files import items_to_bytes

        write_atomically(path, items_to_bytes(rows), secret=True)
        return
    arrays = {"x": np.ascontiguousarray(rows.x), "y": np.ascontiguousarray(rows.y)}
    write_atomically(path, safetensors.numpy.save(arrays), secret=True)


def load_rows(path: Path) -> Rows:
    try:
        with safetensors.safe_open(path, "np") as file:
            has_items = "x" not in file.keys()  # noqa: SIM118
        if has_items:
            from fedveil_core.data.item_files import read_item_file

            return read_item_file(path)
        return Rows(**safetensors.numpy.load_file(path))
    except (safetensors.SafetensorError, OSError, TypeError, KeyError, ValueError) as error:
        raise InputError(f"{path} is missing or damaged: {error}.") from error
