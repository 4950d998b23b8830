"""A client follows its own config, whatever a server asks of it."""

from contextlib import contextmanager, nullcontext

import numpy as np
import pytest

import fedveil
from fedveil._parties.private_files import load_credentials
from fedveil._run.run_folder import stored_config, stored_schema
from fedveil_bench.networks import initial_network
from fedveil_crypto.ckks.parameters import plan_keys
from fedveil_crypto.pki.signed_keys import sign_public_key
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.arrays import pack_floats
from fedveil_proto.transport.channels import serving
from fedveil_proto.transport.service import Endpoint, Service
from fedveil_server.rules import needs_of
from support.harness import shared_decryptor
from support.parties import make_kits
from support.sabotage import ledger_sigmas

ENCRYPTED = {"encryption.scheme": "ckks"}
PRIVATE = {"dp.mechanism": "update", "dp.epsilon": 2.0}


@contextmanager
def mock_server(kits, rounds, key=None, *, same_model=False):
    """Ask for these rounds in turn, and yield the list of uploads."""
    config, uploads = stored_config(kits / "server"), []
    model = initial_network(config, stored_schema(kits / "server").task).vector()

    def next_task(*_):
        if len(uploads) == len(rounds):
            return pb.Task(kind=pb.Task.FINISHED)
        sent = pack_floats(model + (0 if same_model else len(uploads) / 1000), "<f4")
        return pb.Task(kind=pb.Task.TRAIN, round=rounds[len(uploads)], model=sent, key=key, epoch=b"epoch")

    def submit(_, upload):
        uploads.append(upload)
        return pb.Challenge(seed=bytes(32))

    endpoints = {
        "NextTask": Endpoint(pb.Hello, next_task),
        "Submit": Endpoint(pb.Upload, submit, 1 << 24),
        "Respond": Endpoint(pb.Answer, lambda *_: pb.Nothing()),
    }
    service, credentials = Service("Federation", "client", endpoints), load_credentials(kits / "server")
    with serving(service, config.network.server, credentials, peers=1):
        yield uploads


def key_signed_by(kit, run=b"run", first=1, last=3):
    config = stored_config(kit)
    public = shared_decryptor(plan_keys(needs_of(config), config.model)).public_keys.public
    return sign_public_key(
        b"epoch", public, pb.KeyScope(run=run, first_round=first, last_round=last), load_credentials(kit)
    )


def declined(uploads):
    assert not any(upload.plaintext or upload.ciphertexts for upload in uploads if upload.declined)
    return [upload.declined == pb.Upload.BUDGET_SPENT for upload in uploads]


@pytest.mark.parametrize(
    ("case", "complaint"),
    [
        ("no key", "sent no public key"),
        ("the server's signature", "not signed by the key holder"),
        ("another federation's key holder", "certificate mismatch"),
        ("a swapped key", "signature is wrong"),
        ("a key for later rounds", "serves rounds 2 to 3, and the server asks for round 1"),
        ("a key of another SEAL", "SEAL 4.0 and SEAL"),
    ],
)
def test_nothing_is_trained_or_sent_without_the_key_holders_key(tmp_path, case, complaint):
    kits, key = make_kits(tmp_path / "kits", ENCRYPTED | PRIVATE), None
    if case == "the server's signature":
        key = key_signed_by(kits / "server")
    elif case == "another federation's key holder":
        key = key_signed_by(make_kits(tmp_path / "other") / "keyholder")
    elif case == "a swapped key":
        key = key_signed_by(kits / "keyholder")
        key.public_key = key.public_key[::-1]
    elif case == "a key for later rounds":
        key = key_signed_by(kits / "keyholder", first=2)
    elif case == "a key of another SEAL":
        key = key_signed_by(kits / "keyholder")
        public = key.public_key[:4] + b"\0" + key.public_key[5:]
        key = sign_public_key(key.epoch, public, key.scope, load_credentials(kits / "keyholder"))
    with mock_server(kits, [1], key) as uploads, pytest.raises(fedveil.FedveilError, match=complaint):
        fedveil.join(kits / "client-1")
    assert not uploads and not (kits / "client-1/privacy.json").exists()


def test_a_key_is_not_used_past_its_rounds_nor_replayed_into_the_next_run(tmp_path):
    kits = make_kits(tmp_path, ENCRYPTED)
    key = key_signed_by(kits / "keyholder", last=1)
    for rounds, complaint in (([1, 2], "asks for round 2"), ([1], None), ([1], "an earlier run")):
        outcome = pytest.raises(fedveil.FedveilError, match=complaint) if complaint else nullcontext()
        with mock_server(kits, rounds, key) as uploads, outcome:
            fedveil.join(kits / "client-1")
        assert len(uploads) == (complaint != "an earlier run")


@pytest.mark.parametrize("train", [None, lambda model, x, y: None], ids=["built-in", "own loop"])
def test_the_budget_holds_against_repeated_rounds_and_across_restarts(tmp_path, train):
    kits = make_kits(tmp_path, PRIVATE)
    with mock_server(kits, [1, 1]) as before:
        fedveil.join(kits / "client-1", train=train)
    with mock_server(kits, [2, 2, 3, 4]) as after:
        fedveil.join(kits / "client-1", train=train)

    assert declined(before + after) == [False] * 3 + [True] * 3
    assert len(ledger_sigmas(kits / "client-1")) == 3
    assert 1.95 < after[-1].epsilon <= 2


def test_a_round_asked_for_again_gets_the_same_noise_and_costs_nothing(tmp_path):
    kits = make_kits(tmp_path, PRIVATE)
    with mock_server(kits, [1, 1, 2], same_model=True) as uploads:
        fedveil.join(kits / "client-1")
    first, again, following = uploads
    assert first == again and first.plaintext != following.plaintext
    assert len(ledger_sigmas(kits / "client-1")) == 2


def test_a_server_cannot_read_an_update_by_challenging_it_without_end(tmp_path):
    kits = make_kits(tmp_path, ENCRYPTED)
    with mock_server(kits, [1] * 7 + [4, 0], key_signed_by(kits / "keyholder"), same_model=True) as uploads:
        fedveil.join(kits / "client-1")
    assert declined(uploads) == [False] * 5 + [True] * 4
    assert not any(upload.plaintext for upload in uploads)


def test_an_own_loop_is_clipped_and_noised_whatever_it_does(tmp_path):
    def wild(model, x, y):
        for parameter in model.parameters():
            parameter.data += 1000

    kits = make_kits(tmp_path, {"dp.mechanism": "update", "dp.sigma": 0.002, "dp.clip": 0.5})
    with mock_server(kits, [1, 2], same_model=True) as uploads:
        fedveil.join(kits / "client-1", train=wild)
    first, second = (np.frombuffer(upload.plaintext, "<f4") for upload in uploads)
    assert np.linalg.norm(first) == pytest.approx(0.5, rel=0.03)
    assert (first - second).std() == pytest.approx(2**0.5 * 0.002 * 0.5, rel=0.15)


def test_dp_sgd_is_refused_with_an_own_loop(tmp_path):
    kits = make_kits(tmp_path, {"dp.mechanism": "dp-sgd", "dp.sigma": 2.0})
    with pytest.raises(fedveil.InputError, match=r'Use dp\.mechanism = "update"'):
        fedveil.join(kits / "client-1", train=lambda model, x, y: None)
