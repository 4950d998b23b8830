"""Starts the supervisor, follows the run's log, and leaves no process behind."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fedveil._parties.assembly import Federation
from fedveil._parties.serving import keyholders_of
from fedveil._simulation.scratch import Scratch
from fedveil_core.config.plugins import defined_in_main
from fedveil_core.data.scenario import Scenario
from fedveil_core.errors import FedveilError
from fedveil_core.parallel.local import start_python
from fedveil_core.storage.files import read_records
from fedveil_crypto.pki.certificates import Authority
from fedveil_proto.transport.service import SERVER, Peer
from fedveil_server import progress
from fedveil_server.checkpoint import ROUNDS
from fedveil_server.records import Record

_STOP_SECONDS = 15


def launch(
    federation: Federation,
    scenario: Scenario,
    folder: Path,
    scratch: Path,
    on_round: Callable[[Record], None],
    lock: int,
) -> None:
    """The parties inherit `lock`, so no later run touches the folder before the last of them has gone."""
    handover, authority = Scratch(scratch), Authority()
    config = federation.config
    handover.publish(
        (federation, defined_in_main(config.model.name, config.aggregation.rule, config.attack.kind))
    )
    for keyholder in keyholders_of(config):
        handover.hand_over(keyholder.name, credentials=authority.issue(keyholder))
    handover.hand_over(
        SERVER.name, credentials=authority.issue(SERVER), validation=scenario.validation, test=scenario.test
    )
    for name, rows in scenario.clients.items():
        handover.hand_over(name, credentials=authority.issue(Peer("client", name)), rows=rows)

    log = _Follower(folder / ROUNDS, on_round)
    within_round = _Follower(handover.progress, lambda record: progress.log.info("%s", record["line"]))
    arguments = [str(folder.resolve()), str(scratch), str(os.getpid())]
    supervisor = start_python("fedveil._simulation.supervisor", arguments, keep=[lock])
    try:
        while supervisor.poll() is None:
            within_round.catch_up()
            log.catch_up()
            time.sleep(0.1)
    finally:
        _stop(supervisor)
    log.catch_up()
    if supervisor.returncode != 0:
        raise handover.first_error() or FedveilError(
            f"the parties stopped with status {supervisor.returncode}."
        )


def _stop(supervisor: subprocess.Popen[bytes]) -> None:
    try:
        supervisor.terminate()
        with suppress(subprocess.TimeoutExpired):
            supervisor.wait(_STOP_SECONDS)
    finally:
        # The supervisor leads the parties' process group; this catches them if it could not stop them.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(supervisor.pid, signal.SIGKILL)
        supervisor.wait()


class _Follower:
    """Reports each record that is added to a log."""

    def __init__(self, path: Path, on_record: Callable[[Record], None]) -> None:
        self._path, self._on_record = path, on_record
        self._seen, self._size = len(read_records(path)), 0

    def catch_up(self) -> None:
        if self._path.exists() and (size := self._path.stat().st_size) != self._size:
            # By lines and not by bytes, since a server that starts again may rewrite its last round.
            lines = self._path.read_bytes().split(b"\n")[self._seen : -1]
            self._seen, self._size = self._seen + len(lines), size
            for line in lines:
                self._on_record(json.loads(line))
