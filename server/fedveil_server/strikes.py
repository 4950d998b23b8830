"""Counts unanswered challenges against clients, and evicts. Nothing that happens later takes either back."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from fedveil_core.errors import FedveilError
from fedveil_server.admission import STRIKES, STRUCK_OUT, Drop
from fedveil_server.checkpoint import Checkpoint, amend
from fedveil_server.records import Record


@dataclass
class Strikes:
    """Those of one round. They go to disk at once, in the last `committed` state, so that they outlast a
    round that is played again and a server that is killed."""

    folder: Path
    committed: Checkpoint
    _reasons: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, how: str) -> None:
        count = self.committed.strikes[name] = self.committed.strikes.get(name, 0) + 1
        self._reasons[name] = f"{how}: strike {count} of {STRIKES}"
        if count >= STRIKES:
            self.evict(name, STRUCK_OUT)
        else:
            self._store()

    def evict(self, name: str, drop: Drop) -> None:
        self.committed.evicted[name] = {"check": drop.check, "reason": drop.reason}
        self._store()

    def carry_over(self, state: Checkpoint, record: Record) -> None:
        """Put them into the round's own state and record."""
        state.strikes, state.evicted = dict(self.committed.strikes), dict(self.committed.evicted)
        for name, count in state.strikes.items():
            entry = record["clients"][name]
            entry["strikes"] = count
            if entry["status"] == "absent" and name in self._reasons:
                entry["reason"] = self._reasons[name]
        for name, why in state.evicted.items():
            record["clients"][name].update(status="evicted", **why)

    def _store(self) -> None:
        # This may run in a client's call. If the disk is full, committing the round says so to the operator.
        with suppress(FedveilError):
            amend(self.folder, self.committed)
