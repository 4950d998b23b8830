"""What each party is given in a real encrypted run, held against docs/security/what-each-party-learns.md."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from fedveil_core.storage.files import read_records
from fedveil_crypto.ckks import wire
from fedveil_crypto.protocol import shares
from fedveil_crypto.protocol.chunks import ZEROS
from fedveil_crypto.ring import N
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.service import SERVER
from support.harness import Recorder, Trial, shared_decryptor
from support.key_search import KeySearch

pytestmark = pytest.mark.usefixtures("shared_keys")

ROOT = Path(__file__).parents[2]
SECURITY = (ROOT / "docs/security/what-each-party-learns.md").read_text()
EXACT = {"aggregation.rule": "fbs", "planes.evaluation": "exact", "clients": 3}
RUNS = {
    "rows": EXACT | {"planes.disclosure": "rows"},
    "sums": EXACT,
    "first-order": {"aggregation.rule": "fbs", "rounds": 2},
    "verified": {"aggregation.rule": "fbs", "encryption.verify": True, "rounds": 2},
    "bulyan": {"aggregation.rule": "bulyan", "clients": 7},
    "shuffle": {"aggregation.rule": "median", "encryption.keyholders": 2, "clients": 5},
}
_trials = {}


def trial_of(name, tmp_path):
    """The played run, its messages, and bytes of each secret key that was made in it."""
    if name not in _trials:
        recorder, secrets, joined = Recorder(), [], shares.joined

        def noting(drawn):
            key, pad = joined(drawn)
            secrets.extend([key[0, :4].tobytes(), *(share.seed for share in drawn)])
            return key, pad

        settings = {"data.name": "synthetic", "data.partition": "iid", **RUNS[name]}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(shares, "joined", noting)
            trial = Trial(tmp_path, settings, recorder).run()
        if plan := trial.clients["client-1"].terms.circuit_keys:
            secrets.append(words_of(circuit_key(plan))[:4].tobytes())
        _trials[name] = trial, recorder, secrets
    return _trials[name]


def circuit_key(plan):
    return shared_decryptor(plan)._generator.secret_key()


def words_of(key):
    return np.array([key.data()[index] for index in range(key.data().coeff_count())], dtype="<u8")


def documented_disclosures():
    """kind -> (whether it is for each client, the key holder's formula, the server's formula)"""
    rows = re.findall(
        r"^\| `([a-z-]+)` \| (client|round) \| `(.+?)`.*?\| `(.+?)`.*\|$", SECURITY, re.MULTILINE
    )
    return {kind: (each == "client", seen, released) for kind, each, seen, released in rows}


def replies(recorder, *methods):
    return [reply for _, method, _, reply in recorder.messages if method in methods]


@pytest.mark.parametrize(
    ("run", "kinds"),
    [
        ("rows", {"plane-rows", "plane-distances", "aggregate"}),
        ("sums", {"plane-sums", "aggregate"}),
        ("first-order", {"plane-products", "inner-products", "distances", "aggregate"}),
        ("verified", {"vectors", "plane-products", "inner-products", "aggregate"}),
        ("bulyan", {"distances", "statistic"}),
        ("shuffle", {"shuffled-values"}),
    ],
)
def test_the_disclosure_log_is_what_the_security_page_says_and_what_was_sent(tmp_path, run, kinds):
    trial, recorder, _ = trial_of(run, tmp_path)
    log = read_records(trial.folder / "keyholders/keyholder-1/disclosures.jsonl") or trial.disclosures
    clients, size = len(trial.clients), trial.model.size
    symbols = {
        "n": clients,
        "m": clients - 2 * (run == "bulyan"),
        "S": size,
        "V": len(trial.scenario.validation),
    }
    rounds = [{"c": 2, "p": 8 * (run == "verified") + (each["round"] > 1)} for each in trial.records]
    found, expected, released = Counter(), Counter(), Counter()
    for entry in log:
        released[entry["kind"]] += entry["numbers"]["server"]
        for party, count in entry["numbers"].items():
            found[entry["kind"], entry["client"], party] += count
    for kind in ("admission", *kinds):
        each_client, *formulas = documented_disclosures()[kind]
        for client in trial.clients if each_client else [None]:
            for party, formula in zip(("keyholder", "server"), formulas, strict=True):
                expected[kind, client, party] = sum(eval(formula, symbols | each) for each in rounds)
    assert dict(found) == dict(expected)

    def sent(width, *methods):
        """Each holder sends as many."""
        count = sum(len(pb.Shares.FromString(reply).values) for reply in replies(recorder, *methods))
        return count / width / len(trial.parties.keyholders)

    assert released["plane-products"] + released["inner-products"] == sent(4, "ShareProducts")
    assert released["distances"] == sent(4, "SharePairs")
    assert released["aggregate"] == sent(4, "ShareSum")
    assert released["shuffled-values"] == sent(8, "ShareShuffled")
    assert released["plane-rows"] + released["plane-sums"] == sent(8, "ReadRows", "ReadSums")
    assert released["plane-distances"] == sent(8, "CompareRows")


def test_under_sums_the_key_holder_gets_no_label_no_row_and_at_most_32_numbers_a_client(tmp_path):
    trial, recorder, _ = trial_of("sums", tmp_path)
    assert not replies(recorder, "ReadRows")
    fields = {field.name for field in pb.Sums.DESCRIPTOR.fields}
    assert fields == {"key", "client", "totals", "block_totals", "readouts"}
    for name in trial.clients:
        seen = sum(entry["numbers"]["keyholder"] for entry in trial.disclosures if entry["client"] == name)
        assert 5 < seen <= 32


def test_by_default_the_key_holder_is_sent_no_vector_and_no_piece_of_an_encrypted_update(tmp_path):
    _, recorder, _ = trial_of("first-order", tmp_path)
    assert not replies(recorder, "TakeVectors", "Reencrypt", "ShareShuffled")
    asked = b"".join(request for caller, _, request, _ in recorder.messages if caller.role == "server")
    uploads = [request for _, method, request, _ in recorder.messages if method == "Submit"]
    assert len(uploads) == 2 * 4
    for upload in uploads:
        # The header, which is the holder's, comes last.
        assert upload[-32:] in asked
        # For the distances it gets the first residues of the chunks of zeros, with which an upload begins.
        rest = range(ZEROS * 8 * N + 100, len(upload) - 2000, 10_000)
        assert len(rest) > 10 and not any(upload[at : at + 16] in asked for at in rest)


@pytest.mark.parametrize("run", RUNS)
def test_the_server_is_given_no_secret_key(tmp_path, run):
    trial, recorder, secrets = trial_of(run, tmp_path)
    assert KeySearch(secrets).at_server(trial, recorder) == set()


def test_a_secret_key_that_is_planted_at_the_server_is_found(tmp_path, monkeypatch):
    trial, _, secrets = trial_of("sums", tmp_path)
    search, plan = KeySearch(secrets), trial.clients["client-1"].terms.circuit_keys
    key, saved = circuit_key(plan), wire.to_bytes(circuit_key(plan))
    for planted in (secrets[0], secrets[1], saved):
        recorder = Recorder()
        recorder.message(SERVER, "EndRound", b"", b"before" + planted + b"after")
        assert search.at_server(trial, recorder) == {"messages"}
        (trial.folder / "notes").write_bytes(b"before" + planted + b"after")
        assert search.at_server(trial, Recorder()) == {"files"}
        (trial.folder / "notes").unlink()

    for planted in (shares.Share(secrets[1]), shared_decryptor(plan), key, saved, words_of(key), lambda: key):
        monkeypatch.setattr(trial.parties.server.backend, "notes", {"deep": [planted]}, raising=False)
        assert search.at_server(trial, Recorder()) == {"memory"}


def sources_with(pattern):
    return {
        path
        for folder in ("fedveil", "bench", "server", "client", "crypto", "proto", "core")
        for path in (ROOT / folder).rglob("*.py")
        if re.search(pattern, path.read_text())
    }


def test_only_a_clients_one_time_key_and_the_decryptor_mention_a_seal_secret_key():
    touching = sources_with(r"secret_key|SecretKey|sealapi\.Decryptor|KeyGenerator")
    # The benchmarks' peer is TenSEAL, with a key of its own.
    peer = ROOT / "bench/fedveil_bench/speed/tenseal_average.py"
    crypto = ROOT / "crypto/fedveil_crypto"
    assert touching == {peer, crypto / "keyholder/decryptor.py", crypto / "ckks/one_time.py"}


def test_pickles_pass_only_to_workers_and_to_a_simulation_s_own_processes():
    assert sources_with(r"allow_pickle=True|torch\.load\(|joblib\.load|read_pickle|pickle\.load\(") == set()
    # The connections of multiprocessing and Dask unpickle without saying so.
    carrying = sources_with(r"(import|from) (pickle|cloudpickle|multiprocessing|loky|distributed|dask)\b")
    links = ("workers.py", "cluster.py", "cluster_processes.py")
    handover = ROOT / "fedveil/_simulation/scratch.py"
    assert carrying == {handover, *(ROOT / "core/fedveil_core/parallel" / name for name in links)}


def readable_as(content, update):
    """The best correlation with `update` of any run of float32 or float64 numbers in `content`."""
    best, probe = 0.0, update[:64] - update[:64].mean()
    for kind in ("<f4", "<f8"):
        width = np.dtype(kind).itemsize
        for offset in range(width):
            count = (len(content) - offset) // width
            if count >= 64:
                with np.errstate(invalid="ignore"):
                    values = np.nan_to_num(np.frombuffer(content, kind, count, offset).astype(float)).clip(
                        -10, 10
                    )
                sums, squares = (np.convolve(values**power, np.ones(64), "valid") for power in (1, 2))
                sizes = np.sqrt(np.maximum(squares - sums**2 / 64, 0) + 1e-12 * squares + 1e-30)
                best = max(best, (np.correlate(values, probe) / sizes).max() / np.linalg.norm(probe))
    return best


def received_by_server(recorder):
    return [
        request if caller.role == "client" else reply
        for caller, method, request, reply in recorder.messages
        if method != "FetchKeys"
    ]


def test_nothing_that_the_server_receives_holds_an_update_in_the_clear(tmp_path):
    settings, found = {"clients": 3, "data.partition": "iid"}, {}
    for scheme in ("none", "ckks"):
        recorder = Recorder()
        Trial(tmp_path, {**settings, "encryption.scheme": scheme}, recorder).run()
        update = recorder.updates["client-1", 1]
        found[scheme] = max(readable_as(content, update) for content in received_by_server(recorder))
    # Among a million windows of random bytes, chance alone reaches about 0.6.
    assert found["none"] > 0.999
    assert found["ckks"] < 0.8


def test_the_run_folder_holds_no_key_and_no_clients_row(tmp_path):
    trial, *_ = trial_of("rows", tmp_path)
    stored = b"".join(path.read_bytes() for path in trial.folder.rglob("*") if path.is_file())
    assert b"PRIVATE KEY" not in stored and b"\x5e\xa1\x10\x04" not in stored
    assert not any(row.tobytes() in stored for rows in trial.scenario.clients.values() for row in rows.x)
