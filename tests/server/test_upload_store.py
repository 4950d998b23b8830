"""A round's ciphertexts lie on disk, and are gone however the round or the server ends."""

import errno
import os
import pickle
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import fedveil
from fedveil_core.storage.files import read_records
from fedveil_server.upload_store import StoredBytes, UploadStore
from support.harness import SMALL, Trial


def unnamed_bytes(folder):
    """The sizes of the files without a name that this process has open in `folder`."""
    links = [link for link in Path("/proc/self/fd").iterdir() if link.is_symlink()]
    return [
        link.stat().st_size
        for link in links
        if os.readlink(link).startswith(f"{folder}/") and os.readlink(link).endswith("(deleted)")
    ]


@pytest.mark.parametrize("local", [True, False])
def test_a_local_worker_reads_the_file_and_any_other_is_sent_the_bytes(tmp_path, local):
    store, contents = UploadStore(tmp_path, 50_000, local_workers=local), [os.urandom(50_000), b"", b"last"]

    def put(*pieces):
        with store.keeping(pieces) as stored:
            return stored

    put(b"of an earlier round")
    store.clear()
    first, second = put(contents[0]), put(b"la", b"st")
    sent = pickle.dumps([first, second[:0], second])
    worker = (
        "import pickle, sys; sys.stdout.buffer.write(b'|'.join(map(bytes, pickle.load(sys.stdin.buffer))))"
    )
    assert subprocess.check_output([sys.executable, "-c", worker], input=sent) == b"|".join(contents)
    assert (len(sent) < 1000) == local
    # Without a name, nothing is left even by a server that is killed.
    assert unnamed_bytes(tmp_path) == [50_004] and not any(tmp_path.iterdir())
    store.close()


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt, fedveil.FedveilError, ZeroDivisionError])
def test_uploads_are_on_disk_during_a_round_only(tmp_path, ending):
    trial = Trial(tmp_path, {"clients": 3, "rounds": 2, "data.partition": "iid"})
    server, during, between = trial.parties.server, [], []
    admit = server.backend.admit

    def watched(submissions, context):
        during.extend(unnamed_bytes(trial.folder))
        assert all(isinstance(each.update, StoredBytes) for each in submissions.values())
        if ending and between:
            raise ending
        return admit(submissions, context)

    server.backend.admit, server.annotate = watched, lambda *_: between.extend(unnamed_bytes(trial.folder))
    if ending:
        with pytest.raises(ending):
            trial.run()
    else:
        trial.run()
    # One chunk for the model and two of zeros, at 15 bytes for each coefficient.
    assert during == pytest.approx([3 * 3 * 8192 * 15] * 2, rel=0.02)
    assert set(between) == {0} and unnamed_bytes(trial.folder) == []


def test_a_full_disk_stops_the_run_blames_no_client_and_can_be_resumed(tmp_path, monkeypatch):
    write, limits = UploadStore._write, resource.getrlimit(resource.RLIMIT_FSIZE)

    def with_room_for_one_upload(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
        try:
            return write(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch:
        patch.setattr(UploadStore, "_write", with_room_for_one_upload)
        with pytest.raises(fedveil.FedveilError) as failure:
            fedveil.run(SMALL, out=tmp_path)
    for part in (f"uploads on the disk of {tmp_path}", os.strerror(errno.EFBIG), "fedveil resume"):
        assert part in str(failure.value)
    assert unnamed_bytes(tmp_path) == []
    assert fedveil.resume(tmp_path).summary["untrained"] is None
    (record,) = read_records(tmp_path / "rounds.jsonl")
    assert {entry["status"] for entry in record["clients"].values()} == {"ok"}
