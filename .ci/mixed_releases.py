"""Runs encrypted federations on loopback in which some parties are a release and the rest the checkout.

The release provisions the kits. Each federation must admit every client in every round, and end with the
model of its plaintext twin.
"""

import argparse
import json
import random
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from subprocess import Popen
from typing import Any

import numpy as np
from releases import PINNED, Failure, Installation, checkout, flags, install, read_lines, script
from safetensors.numpy import load_file

LIMIT = 900
"""Seconds after which a federation counts as stuck."""

COMMON = {
    "clients": 3,
    "data.partition": "iid",
    "encryption.workers": 0,
    "evaluation.baselines": False,
    "network.quorum": 3,
}
FEDERATIONS = {
    # Distances and a statistic, on three ciphertexts at N = 8192, with a new key for the last round.
    "bulyan": {
        "rounds": 3,
        "aggregation.rule": "bulyan",
        "aggregation.tolerate": 0,
        "encryption.rotate_every": 2,
        "model.name": "mlp",
        "model.hidden": 600,
    },
    # Encrypted evaluation and a weighted sum, at N = 16384.
    "fbs": {"rounds": 2, "aggregation.rule": "fbs"},
}
MIXES = {
    "released-clients": {"client-1", "client-2"},
    "released-server": {"server"},
    "released-server-and-keyholder": {"server", "keyholder", "client-1"},
    "released-keyholder": {"keyholder", "client-1"},
}
"""The parties that run the release. The others run the checkout."""
USUAL_MIXES = {"bulyan": [*MIXES], "fbs": ["released-clients", "released-server"]}
"""`fbs` takes twice as long, so it runs in the other mixes only on request."""
PARTIES = ("keyholder", "server", "client-1", "client-2", "client-3")


def free_addresses() -> Iterator[str]:
    """Below the ports that the system hands to outgoing connections, which could take one meanwhile."""
    for port in random.sample(range(20_000, 32_000), 1000):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        yield f"127.0.0.1:{port}"


def deploy(kits: Path, versions: dict[str, Installation]) -> None:
    """Start each party from its kit, and wait until all have ended well."""
    addresses = free_addresses()
    # The twin needs the same first model, and a server's kit may have a random seed.
    settings = flags({"network.server": next(addresses), "network.keyholder": next(addresses), "seed": 0})
    with ExitStack() as running:
        processes: dict[str, Popen[bytes]] = {
            party: running.enter_context(
                version.start(party.partition("-")[0], party, *settings, log=kits / f"{party}.log")
            )
            for party, version in versions.items()
        }
        give_up = time.monotonic() + LIMIT
        while time.monotonic() < give_up:
            statuses = [process.poll() for process in processes.values()]
            if all(status == 0 for status in statuses):
                return
            if any(statuses):
                break
            time.sleep(0.1)
        logs = [
            f"{party} ({versions[party].name}), "
            + ("still running" if process.poll() is None else f"status {process.returncode}")
            + f":\n{(kits / f'{party}.log').read_text()}"
            for party, process in processes.items()
        ]
    raise Failure(f"{kits.name}: a party failed, or {LIMIT} s went by.\n" + "\n".join(logs))


def check(kits: Path, twin: Path, settings: dict[str, Any]) -> str:
    """Judge a finished federation by its server's run folder, and say how it did."""
    run = kits / "server" / "run"
    records, summary = read_lines(run / "rounds.jsonl"), json.loads((run / "summary.json").read_text())

    def require(condition: object, problem: str) -> None:
        if not condition:
            raise Failure(f"{kits.name}: {problem}.")

    require(len(records) == settings["rounds"], f"{len(records)} rounds were played")
    for record in records:
        when = f"in round {record['round']}"
        for name, entry in record["clients"].items():
            require(entry["status"] == "ok", f"{name} is {entry['status']} {when}: {entry.get('reason')}")
        require(not record["kept"], f"the model was kept {when}, as {record['kept']}")
    opened = {entry["round"] for entry in read_lines(kits / "keyholder" / "disclosures.jsonl")}
    require(summary["encryption"] and len(opened) == len(records), "a round did not use the key holder")
    if period := settings.get("encryption.rotate_every"):
        require(records[period]["key_bytes"] > records[0]["key_bytes"] / 2, "the keys did not rotate")
        several = "N=8192" in summary["encryption"] and summary["parameters"] > 2 * 8192
        require(several, "an update is no longer several ciphertexts at N = 8192")

    model, plain = load_file(run / "model.safetensors"), load_file(twin / "model.safetensors")
    gap = np.max([np.abs(model[name] - tensor).max() for name, tensor in plain.items()])
    require(gap < 1e-3, f"a parameter differs by {gap:.3g} from that of the plaintext twin")
    accuracy = records[-1]["test_accuracy"]
    require(accuracy > 0.85, f"the model has not learned: its test accuracy is {accuracy:.1%}")
    return f"test accuracy {accuracy:.1%}, within {gap:.0e} of its plaintext twin"


def try_release(release: Installation, work: Path, federations: list[str], mixes: list[str] | None) -> None:
    today = checkout()
    for name in federations:
        settings = COMMON | FEDERATIONS[name]
        release.run("provision", *flags(settings), "--out", name, work=work)
        for mix in mixes or USUAL_MIXES[name]:
            versions = {party: release if party in MIXES[mix] else today for party in PARTIES}
            # The rule is the server's, so the server's version makes the twin.
            twin = work / f"{name}, twin by {versions['server'].name}"
            if not twin.exists():
                plain = settings | {"encryption.scheme": "none", "transport": "inprocess"}
                versions["server"].run("run", *flags(plain), "--out", twin, work=work)
            kits = shutil.copytree(work / name, work / f"{release.name}, {name}, {mix}")
            deploy(kits, versions)
            print(f"{kits.name}: {check(kits, twin, settings)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--federation", action="append", choices=FEDERATIONS, help="run only these")
    parser.add_argument("--mix", action="append", choices=MIXES, help="run only these")
    chosen = parser.parse_args()
    with script() as work:
        if not (pinned := sorted(PINNED.glob("*/expected.json"))):
            raise Failure(f"{PINNED} holds no release. Pin one with .ci/pin_release.py.")
        for expected in pinned:
            folder = work / expected.parent.name
            folder.mkdir()
            release = install(json.loads(expected.read_text())["commit"], folder / "release")
            try_release(release, folder, chosen.federation or [*FEDERATIONS], chosen.mix)


if __name__ == "__main__":
    main()
