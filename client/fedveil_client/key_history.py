"""Which of the key holder's signed keys a client has moved past, so that a server cannot bring one back."""

import json
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from fedveil_core.errors import FedveilError, InputError
from fedveil_core.storage.files import read_json, require_format, write_atomically
from fedveil_proto.fedveil_pb2 import KeyScope

FORMAT = 1

_RunName = Annotated[str, Field(pattern="^[0-9a-f]*$")]


class _Position(BaseModel, strict=True):
    """The run that the client follows, the first round of its newest key, and the runs that it has left."""

    run: _RunName | None
    first_round: int
    past_runs: list[_RunName]


class KeyHistory:
    """With a `path`, it outlives the process."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._position = _Position(run=None, first_round=0, past_runs=[])
        if path is not None and path.exists():
            stored = read_json(path)
            require_format(stored.get("format"), FORMAT, path)
            try:
                self._position = _Position.model_validate(stored)
            except ValidationError as error:
                raise InputError(f"{path} is damaged at {error.errors()[0]['loc'][0]}.") from None

    def advance(self, scope: KeyScope, round_number: int) -> None:
        """Refuse a key that may not be used for this round; otherwise note how far the client has come."""
        run, at = scope.run.hex(), self._position
        rounds = f"rounds {scope.first_round} to {scope.last_round}"
        if not scope.first_round <= round_number <= scope.last_round:
            raise self._refusal(f"serves {rounds}, and the server asks for round {round_number}")
        if run in at.past_runs:
            raise self._refusal("belongs to an earlier run", restorable=True)
        if run == at.run and scope.last_round < at.first_round:
            raise self._refusal(f"serves {rounds}, which this client is past", restorable=True)
        if run != at.run or scope.first_round > at.first_round:
            self._move(run, scope.first_round)

    def end_run(self) -> None:
        if self._position.run is not None:
            self._move(None, 0)

    def _move(self, run: str | None, first_round: int) -> None:
        at = self._position
        past_runs = at.past_runs if at.run is None or at.run == run else [*at.past_runs, at.run]
        position = _Position(run=run, first_round=first_round, past_runs=past_runs)
        if self._path is not None:
            write_atomically(self._path, json.dumps({"format": FORMAT, **position.model_dump()}) + "\n")
        self._position = position

    def _refusal(self, why: str, *, restorable: bool = False) -> FedveilError:
        advice = f"\nIf the server was put back to a backup on purpose, delete {self._path}."
        message = f"the public key {why}; nothing was encrypted under it."
        return FedveilError(message + advice if restorable and self._path else message)
