"""The private folder through which the launcher hands each party its own credentials and rows.

It lies outside the run folder, and is removed when the run ends.
"""

import json
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedveil._parties.private_files import load_rows, save_credentials, save_rows
from fedveil_core.data.rows import Rows, Task
from fedveil_core.errors import FedveilError, InputError
from fedveil_core.storage.files import append_record, read_json, read_records, write_atomically, writing
from fedveil_proto.transport.channels import Credentials


@dataclass(frozen=True)
class Scratch:
    path: Path

    def hand_over(self, party: str, credentials: Credentials, **rows: Rows) -> None:
        with writing(self.path / party):
            (self.path / party).mkdir(mode=0o700)
        save_credentials(self.path / party, credentials)
        for name, part in rows.items():
            save_rows(self.path / party / f"{name}.safetensors", part)

    def rows(self, party: str, name: str) -> Rows:
        return load_rows(self.path / party / f"{name}.safetensors")

    def describe(self, task: Task, schema: str) -> None:
        write_atomically(self.path / "task.json", json.dumps({**vars(task), "schema": schema}))

    def task_and_schema(self) -> tuple[Task, str]:
        stored = read_json(self.path / "task.json")
        return Task(tuple(stored["input_shape"]), stored["classes"]), stored["schema"]

    def announce(self, party: str, port: int) -> None:
        write_atomically(self.path / party / "port", str(port))

    def address(self, party: str) -> str:
        """Port 0, for any free one, until the party has announced its own."""
        port = self.path / party / "port"
        return f"127.0.0.1:{port.read_text() if port.exists() else 0}"

    @property
    def progress(self) -> Path:
        return self.path / "progress.jsonl"

    def report_progress(self, line: str) -> None:
        # If the disk is full, the round itself says so.
        with suppress(FedveilError):
            append_record(self.progress, {"line": line})

    def report_error(self, party: str, error: FedveilError) -> None:
        complaint = {"text": f"{party}: {error}", "input": isinstance(error, InputError)}
        try:
            append_record(self.path / "errors.jsonl", complaint)
        except FedveilError:
            # A full disk may be the very complaint.
            print(complaint["text"], file=sys.stderr, flush=True)

    def first_error(self) -> FedveilError | None:
        for complaint in read_records(self.path / "errors.jsonl"):
            return (InputError if complaint["input"] else FedveilError)(complaint["text"])
        return None
