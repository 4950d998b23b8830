"""Privacy ledgers on disk. One that lost or changed an entry would let a budget be spent twice."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from fedveil_core.errors import InputError
from fedveil_core.storage.files import read_json, require_format, write_atomically, writing

RESTORE = "Restore it from a backup: starting a new ledger on the same rows would spend the budget twice."


def write_ledger(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({**content, "sha256": _digest(content)}) + "\n")
    # Until the folder is on disk, a power cut could bring the shorter ledger back.
    with writing(path):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def read_ledger(path: Path, newest_format: int) -> dict[str, Any]:
    try:
        content = read_json(path)
    except InputError as error:
        raise InputError(f"{error} It is a privacy ledger. {RESTORE}") from error
    require_format(content.get("format"), newest_format, f"the privacy ledger {path}")
    if content.pop("sha256", None) != _digest(content):
        raise InputError(f"the privacy ledger {path} is damaged: its checksum is wrong. {RESTORE}")
    return content


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
