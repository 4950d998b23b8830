import os

import pytest

from fedveil_core.errors import FedveilError, InputError
from fedveil_core.storage.files import append_record, read_records, write_atomically


def test_a_secret_file_is_for_its_owner_alone(tmp_path):
    write_atomically(tmp_path / "key", "secret", secret=True)
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    write_atomically(tmp_path / "file", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(FedveilError, match="file: No space left"):
        write_atomically(tmp_path / "file", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_a_line_cut_short_is_ignored_and_then_replaced(tmp_path):
    path = tmp_path / "log"
    path.write_text('{"a": 1}\n{"a": ')
    assert read_records(path) == [{"a": 1}]
    append_record(path, {"a": 2})
    assert read_records(path) == [{"a": 1}, {"a": 2}]


def test_a_damaged_line_is_named(tmp_path):
    (tmp_path / "log").write_text("{}\nnonsense\n")
    with pytest.raises(InputError, match="line 2"):
        read_records(tmp_path / "log")
