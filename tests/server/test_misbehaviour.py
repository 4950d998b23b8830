"""One client of four misbehaves. It must be dropped for the right reason, and change nothing."""

from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

from fedveil_bench.admission.forgeries import add_garbage, fraction
from fedveil_crypto.ckks import wire
from fedveil_crypto.ckks.parameters import ONE_PRODUCT, KeyPlan
from fedveil_crypto.ckks.scheme import Ckks, PublicKeys
from fedveil_crypto.keyholder.decryptor import Decryptor
from fedveil_crypto.protocol.admission import answer_challenge, encrypt_update
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.arrays import pack_floats
from fedveil_proto.transport.errors import Refused
from support.harness import Recorder, Trial, edit_residues

pytestmark = pytest.mark.usefixtures("shared_keys")

BAD = "client-4"


def misbehave(parent, tamper, settings=None):
    """`tamper` gets an honest upload and the client's tools, and may return other ciphertext bytes."""
    recorder = Recorder()
    trial = Trial(parent, settings or {}, recorder)
    client = trial.clients[BAD]

    def step():
        task = client.link.call("NextTask", client.hello, pb.Task)
        update = np.linspace(-0.02, 0.03, client.layout.size)
        it = SimpleNamespace(update=update, round=task.round, recorder=recorder, layout=client.layout)
        it.upload = pb.Upload(ticket=task.ticket, samples=50)
        if not trial.config.encrypted:
            it.upload.plaintext = tamper(it)
            client.link.call("Submit", it.upload, pb.Challenge)
            return
        it.ckks, it.slots = Ckks(ONE_PRODUCT, PublicKeys(task.key.public_key)), client.layout.pack(update)[0]
        it.honest = encrypt_update(it.ckks, client.layout, update)[0]
        it.upload.ciphertexts.append(tamper(it) or it.honest)
        with suppress(Refused):
            seed = client.link.call("Submit", it.upload, pb.Challenge).seed
            answer = pb.Answer(ticket=task.ticket, projections=answer_challenge(seed, it.update))
            client.link.call("Respond", answer, pb.Nothing)

    client.step = step
    return trial.run()


def encrypted(it, slots, *form):
    return wire.to_bytes(it.ckks.encrypt(slots, *form))


def three_polynomials(it):
    ciphertext = it.ckks.encrypt(it.slots)
    ciphertext.resize(it.ckks.seal, 3)
    return wire.to_bytes(ciphertext)


def another_key(it):
    return encrypt_update(
        Ckks(ONE_PRODUCT, Decryptor(KeyPlan(ONE_PRODUCT)).public_keys), it.layout, it.update
    )[0]


def flipped_bit(it):
    def flip(residues):
        residues[0, 0, 1234] ^= 1

    return edit_residues(it.ckks, it.honest, flip)


def dirty_padding(it):
    it.slots[-1] = 0.01
    return encrypted(it, it.slots)


def wrapped_norm(it):
    """Times a square root of 1 modulo Q: the plaintext is astronomical, and its square is the honest one."""

    def negate_one_prime(residues):
        prime = np.uint64(it.ckks.primes[2])
        residues[:, 2] = (prime - residues[:, 2]) % prime

    return edit_residues(it.ckks, it.honest, negate_one_prime)


def quarters(it):
    """Near Q/4 in every other coefficient. Its square is whole, so its norm looks honest."""
    return add_garbage(it.ckks, it.honest, fraction(it.ckks, np.arange(8192) % 2, 4), 0)


def key_dependent(it):
    """Adding (0, k) adds k times the secret key to the plaintext."""

    def add_k(residues):
        residues[1] = (residues[1] + np.uint64(2**35)) % np.array(it.ckks.primes, dtype=np.uint64)[:, None]

    return edit_residues(it.ckks, it.honest, add_k)


def copied(it):
    request = next(request for _, method, request, _ in it.recorder.messages if method == "Submit")
    theirs = it.ckks.load(pb.Upload.FromString(request).ciphertexts[0], 0, None)
    return wire.to_bytes(it.ckks.rerandomise(theirs))


def too_large(it):
    it.update *= 1e5
    return encrypted(it, it.slots * 1e5)


def claiming(samples):
    return lambda it: setattr(it.upload, "samples", samples)


CASES = {
    "junk": (lambda it: bytes(range(256)) * 9, "form", "not a ciphertext"),
    "truncated": (lambda it: it.honest[:-100], "form", "truncated"),
    "level": (lambda it: encrypted(it, it.slots, 1), "form", "wrong level"),
    "scale": (lambda it: encrypted(it, it.slots, 0, 2.0**47), "form", "wrong scale"),
    "size": (three_polynomials, "form", "wrong size"),
    "oversized": (lambda it: it.honest * 2, "form", "the limit is"),
    "count": (lambda it: it.upload.ciphertexts.append(b"x"), "form", "2 ciphertexts instead of 1"),
    "key": (another_key, "range", "another key"),
    "flipped bit": (flipped_bit, "range", "damaged bit"),
    "huge value": (
        lambda it: encrypted(it, np.where(it.slots == it.slots[0], 1e25, it.slots)),
        "range",
        "wraps",
    ),
    "wrapped norm": (wrapped_norm, "range", "wraps the modulus"),
    "quarters": (quarters, "range", "a forgery"),
    "imaginary": (lambda it: encrypted(it, it.slots + 1j * it.slots), "imaginary", "imaginary parts"),
    "padding": (dirty_padding, "padding", "padding"),
    "key-dependent": (key_dependent, "knowledge", "does not know"),
    "copy": (copied, "knowledge", "does not know"),
    "norm": (too_large, "norm", "over the limit"),
    "no samples": (claiming(0), "samples", "claims 0 rows"),
    "false samples": (claiming(10**12), "samples", "claims 1000000000000 rows"),
}
GUARDS = {
    "form": ("fedveil_crypto.ckks.wire.checked_ciphertext", lambda content, form: content),
    "range": ("fedveil_crypto.protocol.admission._all_in_range", lambda *_: True),
    "knowledge": ("fedveil_crypto.protocol.admission._agrees", lambda *_: True),
    "imaginary": ("fedveil_crypto.protocol.admission._vanishes", lambda *_: True),
    "padding": ("fedveil_crypto.protocol.admission._vanishes", lambda *_: True),
    "norm": ("fedveil_server.backends.ckks.backend.check_norm", lambda *_: None),
    "samples": ("fedveil_server.admission.check_samples", lambda *_: None),
}
SETTINGS = {"aggregation.max_norm": 1000}


@pytest.fixture(scope="module")
def without_it(tmp_path_factory):
    return Trial(tmp_path_factory.mktemp("absent"), {"encryption.scheme": "none"}).silence(BAD).run()


@pytest.mark.parametrize("case", CASES)
def test_the_client_is_dropped_and_the_round_is_as_without_it(tmp_path, without_it, case):
    tamper, check, reason = CASES[case]
    trial = misbehave(tmp_path, tamper, SETTINGS)
    entry = trial.records[0]["clients"][BAD]
    assert (entry["check"], entry["weight"]) == (check, 0)
    assert reason in entry["reason"]
    assert entry["status"] == ("dropped" if check in ("form", "norm", "samples") else "evicted")
    assert trial.model == pytest.approx(without_it.model, abs=1e-4)


@pytest.mark.parametrize("case", sorted(set(CASES) - {"count", "oversized"}))
def test_without_its_check_a_case_no_longer_gets_its_reason(tmp_path, monkeypatch, case):
    tamper, check, reason = CASES[case]
    monkeypatch.setattr(*GUARDS[check])
    try:
        entry = misbehave(tmp_path, tamper, SETTINGS).records[0]["clients"][BAD]
    except ValueError:
        # Without the form check, SEAL itself raises, and the round is lost for everyone.
        assert check == "form"
    else:
        assert reason not in entry.get("reason", "")


def test_the_same_client_is_admitted_when_it_behaves(tmp_path, without_it):
    trial = misbehave(tmp_path, lambda it: None)
    assert trial.records[0]["clients"][BAD]["status"] == "ok"
    assert np.abs(trial.model - without_it.model).max() > 1e-3


def halved(it):
    """Half of the honest ciphertext modulo Q: astronomical, yet its double is honest."""

    def halve(residues):
        primes = np.array(it.ckks.primes, dtype=np.uint64)[:, None]
        residues[:] = (residues + primes * (residues & np.uint64(1))) >> np.uint64(1)

    return edit_residues(it.ckks, encrypted(it, 2 * it.slots), halve)


@pytest.mark.usefixtures("even_factors")
@pytest.mark.parametrize("rule", ["fedavg", "median"])
def test_what_is_aggregated_is_what_admission_vouched_for(tmp_path, rule):
    settings = {"aggregation.rule": rule}
    tricky, honest = (misbehave(tmp_path, tamper, settings) for tamper in (halved, lambda it: None))
    assert tricky.records[0]["clients"][BAD]["status"] == "ok"
    assert tricky.model == pytest.approx(honest.model, abs=1e-4)


@pytest.mark.parametrize(
    ("slot", "dirt", "check"), [(0, 0.01j, "knowledge"), (-1, 0.01j, "imaginary"), (-1, 0.01, "padding")]
)
def test_an_upload_with_parameters_in_both_parts_is_checked_in_both(tmp_path, slot, dirt, check):
    def tamper(it):
        assert it.layout.paired
        it.slots[slot] += dirt
        return encrypted(it, it.slots)

    assert misbehave(tmp_path, tamper, {"model.hidden": 64}).records[0]["clients"][BAD]["check"] == check


def test_an_evicted_client_is_never_asked_again(tmp_path):
    trial = misbehave(tmp_path, key_dependent, {"rounds": 2})
    assert [record["clients"][BAD]["status"] for record in trial.records] == ["evicted", "evicted"]
    assert trial.records[1]["clients"][BAD]["check"] == trial.records[0]["clients"][BAD]["check"]
    assert trial.records[1]["clients"][BAD]["bytes_up"] == 0


def test_a_sample_count_that_changes_is_false(tmp_path):
    trial = misbehave(tmp_path, lambda it: setattr(it.upload, "samples", 50 * it.round), {"rounds": 2})
    assert trial.records[1]["clients"][BAD]["reason"] == "it claims 100 rows, and claimed 50 before"


@pytest.mark.parametrize(
    ("content", "check"),
    [
        (np.full(3104, np.nan), "norm"),
        (np.full(3104, np.inf), "norm"),
        (np.full(3104, 1e30), "norm"),
        ([1.0], "form"),
    ],
)
def test_a_bad_plaintext_update_harms_no_one(tmp_path, without_it, content, check):
    trial = misbehave(tmp_path, lambda it: pack_floats(content, "<f4"), {"encryption.scheme": "none"})
    assert trial.records[0]["clients"][BAD]["check"] == check
    assert (trial.model == without_it.model).all()
