"""Plans faults for the processes that a test starts, and looks at what they leave behind."""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from fedveil_core.storage.files import read_records

SMALL = {
    "clients": 3,
    "rounds": 3,
    "encryption.scheme": "none",
    "encryption.workers": 0,
    "aggregation.rule": "fedavg",
    "data.partition": "iid",
    "evaluation.baselines": False,
}

_SABOTEUR = str(Path(__file__).parent / "saboteur")


def fault(do, at, call, match=""):
    """`do` names a function in saboteur/sitecustomize.py."""
    return {"do": do, "at": at, "call": call, "match": match}


class Sabotage:
    def __init__(self, parent, monkeypatch, faults):
        self._folder, self._faults = Path(tempfile.mkdtemp(dir=parent)), faults
        self.temporary = Path(tempfile.mkdtemp(dir=parent))
        (self._folder / "faults.json").write_text(json.dumps(faults))
        monkeypatch.setenv("FEDVEIL_TEST_FAULTS", str(self._folder))
        monkeypatch.setenv("PYTHONPATH", _SABOTEUR, prepend=os.pathsep)
        monkeypatch.syspath_prepend(_SABOTEUR)
        monkeypatch.setenv("TMPDIR", str(self.temporary))
        monkeypatch.setattr(tempfile, "tempdir", str(self.temporary))

    def calls(self, number):
        tally = self._folder / str(number)
        return tally.stat().st_size if tally.exists() else 0

    def pending(self):
        return [each for number, each in enumerate(self._faults) if self.calls(number) < each["call"]]

    def processes(self):
        """Those that this test started, and their descendants, whoever has adopted them."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("FEDVEIL_TEST_FAULTS") == str(self._folder):
                    found.append(process)
        return found

    def leftovers(self):
        # Torch makes this cache folder for itself.
        files = [path for path in self.temporary.iterdir() if not path.name.startswith("torchinductor")]
        return [*self.processes(), *files]


def logged_rounds(folder):
    return [record["round"] for record in read_records(folder / "rounds.jsonl")]


def statuses(folder):
    records = read_records(folder / "rounds.jsonl")
    return [[entry["status"] for entry in record["clients"].values()] for record in records]


def model_bytes(folder):
    return (folder / "model.safetensors").read_bytes()


def ledger_sigmas(folder):
    return [release["sigma"] for release in json.loads((folder / "privacy.json").read_text())["releases"]]
