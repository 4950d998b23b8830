"""Forks a process for each party, restarts one that is killed, and stops them all.

Importing torch once and forking makes a client cost a tenth of the memory and time of a fresh interpreter.
This process never starts gRPC or a thread, so forking it is safe, and it holds nobody's rows or keys.
"""

import importlib
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FrameType
from typing import NoReturn

from fedveil._parties.serving import serve_keyholder
from fedveil._run.needs import stored_needs
from fedveil._run.run_folder import how_to_resume, naming_full_disks, stored_config
from fedveil._simulation.scratch import Scratch
from fedveil_core.config import Config
from fedveil_core.errors import FedveilError
from fedveil_core.parallel.local import exit_with_parent
from fedveil_core.privacy import plan_privacy
from fedveil_core.storage.folders import keyholder_folder
from fedveil_proto.transport.service import SERVER

_RESTARTS = 3
_STOP_SECONDS = 5.0
_TICK = 0.02


class Supervisor:
    def __init__(self, config: Config, folder: Path, scratch: Scratch, launcher: int) -> None:
        self._config, self._folder, self._scratch, self._launcher = config, folder, scratch, launcher
        self._keyholders = config.keyholder_names if config.encrypted else []
        self._running: dict[int, str] = {}
        self._restarts: Counter[str] = Counter()
        self._done = self._told_to_stop = False

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._on_terminate)
        config = self._config
        try:
            if config.encrypted:
                # Once here, and not in each party.
                importlib.import_module("fedveil_crypto.ring").load_kernels()
            for name in self._keyholders:
                self._start(name)
            # Only now, so that a key holder's process has no torch in it.
            importlib.import_module("fedveil._simulation.roles")
            self._scratch.read_frozen_weights()
            # Once here, so that the forked parties inherit the accountant and its result.
            plan_privacy(config)
            if config.dp.mechanism == "dp-sgd" or not config.training.is_plain_sgd:
                # Per-row gradients and optimisers import this, which would cost each client seconds.
                importlib.import_module("torch._dynamo")
            self._wait(lambda: all(map(self._listening, self._keyholders)))
            self._start(SERVER.name)
            self._wait(lambda: self._listening(SERVER.name))
            for name in config.client_names:
                self._start(name)
            self._wait(lambda: self._done)
        finally:
            self._stop_all()

    def become(self, party: str, *, forked: bool) -> NoReturn:
        """Do the party's work in this process, and end it."""
        status = 1
        try:
            if forked and self._config.device == "mps" and party not in self._keyholders:
                # Metal does not work in a forked process, so the party starts over in a new interpreter.
                os.execv(sys.executable, [*sys.orig_argv, party])
            # The server has workers to stop; the others keep nothing that an abrupt end could damage.
            signal.signal(
                signal.SIGTERM, signal.default_int_handler if party == SERVER.name else signal.SIG_DFL
            )
            exit_with_parent()
            with naming_full_disks():
                self._play(party)
            status = 0
        except FedveilError as error:
            self._scratch.report_error(party, error)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(status)

    def _play(self, party: str) -> None:
        if party in self._keyholders:
            self._be_keyholder(party)
            return
        from fedveil._simulation import roles

        if party == SERVER.name:
            roles.be_server(self._config, self._folder, self._scratch)
        else:
            roles.be_client(self._config, self._folder, self._scratch, party)

    def _be_keyholder(self, name: str) -> None:
        from fedveil_crypto.keyholder.service import KeyHolder

        scratch, folder = self._scratch, keyholder_folder(self._folder, name)
        credentials, needs = scratch.holding(name, "credentials"), stored_needs(self._folder, self._config)
        keyholder = KeyHolder(self._config, needs, name, credentials, folder)
        serve_keyholder(keyholder, credentials, scratch.address(name), partial(scratch.announce, name))

    def _listening(self, party: str) -> bool:
        return not self._scratch.address(party).endswith(":0")

    def _on_terminate(self, number: int, frame: FrameType | None) -> None:
        self._told_to_stop = True

    def _start(self, party: str) -> None:
        if not (pid := os.fork()):
            self.become(party, forked=True)
        self._running[pid] = party

    def _wait(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._told_to_stop or os.getppid() != self._launcher:
                raise FedveilError("the run was stopped.")
            pid, status = os.waitpid(-1, os.WNOHANG) if self._running else (0, 0)
            if pid:
                self._ended(self._running.pop(pid), os.waitstatus_to_exitcode(status))
            else:
                time.sleep(_TICK)

    def _ended(self, party: str, status: int) -> None:
        if status == 0:
            self._done = self._done or party == SERVER.name
        elif status < 0 and self._restarts[party] < _RESTARTS:
            self._restarts[party] += 1
            print(f"{party} was killed by signal {-status}; starting it again", file=sys.stderr)
            self._start(party)
        else:
            raise FedveilError(f"{party} {f'was killed by signal {-status}' if status < 0 else 'failed'}.")

    def _stop_all(self) -> None:
        for pid in self._running:
            os.kill(pid, signal.SIGTERM)
        give_up = time.monotonic() + _STOP_SECONDS
        for pid in self._running:
            while not os.waitpid(pid, os.WNOHANG)[0]:
                if time.monotonic() > give_up:
                    os.kill(pid, signal.SIGKILL)
                time.sleep(_TICK)


def _main(folder: Path, scratch: Scratch, launcher: int, party: str | None = None) -> int:
    # A party that is killed cannot remove its temporary files, so they go where the launcher will.
    tempfile.tempdir = os.environ["TMPDIR"] = str(scratch.path)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        supervisor = Supervisor(stored_config(folder), folder, scratch, launcher)
        if party is not None:
            supervisor.become(party, forked=False)
        supervisor.run()
    except FedveilError as error:
        scratch.report_error("the run", error)
        return 1
    finally:
        if os.getppid() != launcher:
            shutil.rmtree(scratch.path, ignore_errors=True)
            with suppress(OSError):
                print(f"The run was killed. {how_to_resume(folder)}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    # Nothing is left to flush, and tearing down torch takes a second.
    os._exit(_main(Path(sys.argv[1]), Scratch(Path(sys.argv[2])), int(sys.argv[3]), *sys.argv[4:]))
