"""Encoded rows, as a file that only its owner can read."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from fedveil_core.data.rows import Rows
from fedveil_core.errors import InputError
from fedveil_core.storage.files import write_atomically


def save_rows(path: Path, rows: Rows) -> None:
    arrays = {"x": np.ascontiguousarray(rows.x), "y": np.ascontiguousarray(rows.y)}
    write_atomically(path, safetensors.numpy.save(arrays), secret=True)


def load_rows(path: Path) -> Rows:
    try:
        return Rows(**safetensors.numpy.load_file(path))
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise InputError(f"{path} is missing or damaged: {error}.") from error
