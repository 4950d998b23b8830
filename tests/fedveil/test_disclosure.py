"""What each party is given in a real encrypted run, held against docs/security/what-each-party-learns.md."""

import functools
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from tenseal import sealapi

from fedveil_crypto.ckks import wire
from fedveil_crypto.keyholder.decryptor import Decryptor
from fedveil_crypto.keyholder.service import KeyHolder
from fedveil_proto import fedveil_pb2 as pb
from support.harness import Recorder, Trial, shared_ckks, shared_decryptor
from support.key_search import KeySearch

pytestmark = pytest.mark.usefixtures("shared_keys")

ROOT = Path(__file__).parents[2]
SECURITY = (ROOT / "docs/security/what-each-party-learns.md").read_text()
RUNS = {
    "rows": {"aggregation.rule": "fbs", "planes.disclosure": "rows", "clients": 3},
    "sums": {"aggregation.rule": "fbs", "planes.disclosure": "sums", "clients": 3},
    "first-order": {"aggregation.rule": "fbs", "planes.evaluation": "first-order", "clients": 4},
    "products": {"aggregation.rule": "support.rules:Projecting", "clients": 3},
    "bulyan": {"aggregation.rule": "bulyan", "clients": 7, "model.hidden": 64},
}
_trials = {}


def trial_of(name, tmp_path):
    if name not in _trials:
        recorder = Recorder()
        _trials[name] = (
            Trial(
                tmp_path, {"data.name": "synthetic", "data.partition": "iid", **RUNS[name]}, recorder
            ).run(),
            recorder,
        )
    return _trials[name]


def documented_disclosures():
    """kind -> (whether it is for each client, the key holder's formula, the server's formula)"""
    rows = re.findall(
        r"^\| `([a-z-]+)` \| (client|round) \| `(.+?)`.*?\| `(.+?)`.*\|$", SECURITY, re.MULTILINE
    )
    return {kind: (each == "client", seen, released) for kind, each, seen, released in rows}


@pytest.mark.parametrize(
    ("run", "kinds"),
    [
        ("rows", {"admission", "plane-rows", "plane-distances", "aggregate"}),
        ("sums", {"admission", "plane-sums", "aggregate"}),
        ("first-order", {"admission", "plane-products", "inner-products", "aggregate"}),
        ("products", {"admission", "inner-products", "aggregate"}),
        ("bulyan", {"admission", "distances", "statistic"}),
    ],
)
def test_the_disclosure_log_is_what_the_security_page_says(tmp_path, run, kinds):
    trial, recorder = trial_of(run, tmp_path)
    layout = trial.clients["client-1"].layout
    sums = [
        pb.Sums.FromString(request)
        for _, method, request, _ in trial_of("sums", tmp_path)[1].messages
        if method == "ReadSums"
    ]
    symbols = {
        "n": trial.config.clients,
        "c": 2,
        "p": 3 if run == "products" else int(re.search(r"`fbs` asks for p = (\d+)", SECURITY)[1]),
        "V": len(trial.scenario.validation),
        "k": len(sums[0].block_totals),
        "q": len(sums[0].block_totals) - 1,
        "a": 0,
    }
    symbols |= {"S": layout.chunks * layout.per_chunk, "m": trial.config.clients - 2}
    assert symbols["k"] <= int(re.search(r"k ≤ (\d+)", SECURITY)[1])

    found = Counter()
    for entry in trial.disclosures:
        found.update(
            {(entry["kind"], entry["client"], party): count for party, count in entry["numbers"].items()}
        )
    expected = {}
    for kind in kinds:
        each_client, *formulas = documented_disclosures()[kind]
        for client in trial.clients if each_client else [None]:
            for party, formula in zip(("keyholder", "server"), formulas, strict=True):
                expected[kind, client, party] = eval(formula, symbols)
    assert dict(found) == expected

    # The disclosure log, in turn, accounts for every number that really went to the server.
    replies = [(method, reply) for caller, method, _, reply in recorder.messages if caller.role == "server"]
    # A polynomial has two coefficients for each slot, under two primes. Only real parts are readable.
    words_per_number = {"OpenMaskedSum": 4}
    sent = sum(
        1
        if method == "Admit"
        else len(pb.Numbers.FromString(reply).values) // 8 // words_per_number.get(method, 1)
        for method, reply in replies
        if method not in ("BeginRound", "FetchKeys", "EndRound", "Finish")
    )
    assert sent == sum(entry["numbers"]["server"] for entry in trial.disclosures)


def test_under_sums_the_key_holder_gets_no_label_no_row_and_at_most_32_numbers_a_client(tmp_path):
    trial, recorder = trial_of("sums", tmp_path)
    assert "ReadRows" not in {method for _, method, _, _ in recorder.messages}
    assert {field.name for field in pb.Sums.DESCRIPTOR.fields} == {
        "epoch",
        "client",
        "totals",
        "block_totals",
        "readouts",
    }
    for name in trial.clients:
        assert (
            5
            < sum(entry["numbers"]["keyholder"] for entry in trial.disclosures if entry["client"] == name)
            <= 32
        )


def test_the_key_holder_sees_a_sketch_only_through_a_fresh_rotation(tmp_path):
    def seen(trial, recorder):
        request = next(
            pb.Products.FromString(each[2]) for each in recorder.messages if each[1] == "ReadFirstOrder"
        )
        decryptor = shared_decryptor(trial.federation.key_plan)
        numbers = [decryptor.decrypt_shortened(each, len(each) // 8 - 8192) for each in request.ciphertexts]
        return np.split(np.concatenate(numbers), [-8 * request.sketches])

    sums, sketch = seen(*trial_of("first-order", tmp_path))
    del _trials["first-order"]
    same_sums, turned = seen(*trial_of("first-order", tmp_path))
    assert same_sums == pytest.approx(sums, abs=1e-6)
    assert np.linalg.norm(turned) == pytest.approx(np.linalg.norm(sketch), abs=1e-6)
    assert np.linalg.norm(turned - sketch) > 0.05 * np.linalg.norm(sketch)


@pytest.mark.parametrize("run", RUNS)
def test_the_server_is_given_no_secret_key(tmp_path, run):
    trial, recorder = trial_of(run, tmp_path)
    search = KeySearch(shared_decryptor(trial.federation.key_plan))
    assert search.at_server(trial, recorder) == set()

    # Nor is there room for the key in another encoding: its 8,192 or more ternary digits need 1,623 bytes.
    reply = next(reply for _, method, _, reply in recorder.messages if method == "FetchKeys")
    keys, context = pb.Keys.FromString(reply), shared_ckks(trial.federation.key_plan).seal
    blobs = {
        sealapi.PublicKey: keys.public_key.public_key,
        sealapi.RelinKeys: keys.relinearisation,
        sealapi.GaloisKeys: keys.galois,
    }
    for kind, blob in blobs.items():
        wire.load_into(kind(), context, blob)
    assert len(reply) - sum(map(len, blobs.values())) < 1500


def test_a_secret_key_that_is_planted_at_the_server_is_found(tmp_path, monkeypatch):
    generators, real = [], sealapi.KeyGenerator

    def noted(context):
        generators.append(real(context))
        return generators[-1]

    def leaky(keyholder, request, honest=KeyHolder._end_round):
        costs = honest(keyholder, request)
        costs.MergeFromString(pb.Keys(galois=saved()).SerializeToString())
        return costs

    def saved():
        return wire.to_bytes(generators[0].secret_key())

    monkeypatch.setattr(sealapi, "KeyGenerator", noted)
    monkeypatch.setattr(
        "fedveil_crypto.keyholder.assembly.Decryptor", decryptors := functools.cache(Decryptor)
    )
    monkeypatch.setattr(KeyHolder, "_end_round", leaky)
    recorder = Recorder()
    trial = Trial(tmp_path, {"clients": 2, "data.partition": "iid"}, recorder).run()
    decryptor = decryptors(trial.federation.key_plan)
    search = KeySearch(decryptor)
    assert search.at_server(trial, recorder) == {"messages"}

    (trial.folder / "notes").write_bytes(b"before" + saved() + b"after")
    assert search.at_server(trial, Recorder()) == {"files"}
    (trial.folder / "notes").unlink()

    key = generators[0].secret_key()
    words = np.array([key.data()[index] for index in range(key.data().coeff_count())], dtype=np.uint64)
    for planted in (decryptor, key, generators[0], saved(), words, lambda: key):
        trial.parties.server.backend.notes = {"deep": [planted]}
        assert search.at_server(trial, Recorder()) == {"memory"}


def sources_with(pattern):
    return {
        path
        for folder in ("fedveil", "bench", "server", "client", "crypto", "proto", "core")
        for path in (ROOT / folder).rglob("*.py")
        if re.search(pattern, path.read_text())
    }


def test_only_the_decryptor_mentions_a_secret_key():
    touching = sources_with(r"secret_key|SecretKey|sealapi\.Decryptor|KeyGenerator")
    # The audit scores its attempts to steal a key against the true one, of holders that it made itself.
    scoring = ("studies/dishonest_server.py", "dishonest/joint_key.py", "dishonest/default_holder.py")
    audit = {ROOT / "bench/fedveil_bench/audit" / name for name in scoring}
    assert touching - audit == {ROOT / "crypto/fedveil_crypto/keyholder/decryptor.py"}


def test_pickles_pass_only_to_workers_and_to_a_simulation_s_own_processes():
    assert sources_with(r"allow_pickle=True|torch\.load\(|joblib\.load|read_pickle|pickle\.load\(") == set()
    # The connections of multiprocessing and Dask unpickle without saying so.
    carrying = sources_with(r"(import|from) (pickle|cloudpickle|multiprocessing|loky|distributed|dask)\b")
    links = ("workers.py", "cluster.py", "cluster_processes.py")
    handover = ROOT / "fedveil/_simulation/scratch.py"
    assert carrying == {handover, *(ROOT / "core" / "fedveil_core" / "parallel" / name for name in links)}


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
    settings, found = {"clients": 3, "data.partition": "iid", "encryption.min_cohort": 1}, {}
    for scheme in ("none", "ckks"):
        recorder = Recorder()
        Trial(tmp_path, {**settings, "encryption.scheme": scheme}, recorder).run()
        update = recorder.updates["client-1", 1]
        found[scheme] = max(readable_as(content, update) for content in received_by_server(recorder))
    # Among a million windows of random bytes, chance alone reaches about 0.6.
    assert found["none"] > 0.999
    assert found["ckks"] < 0.8


def test_the_run_folder_holds_no_key_and_no_clients_row(tmp_path):
    trial, _ = trial_of("rows", tmp_path)
    stored = b"".join(path.read_bytes() for path in trial.folder.rglob("*") if path.is_file())
    assert b"PRIVATE KEY" not in stored and b"\x5e\xa1\x10\x04" not in stored
    assert not any(row.tobytes() in stored for rows in trial.scenario.clients.values() for row in rows.x)
