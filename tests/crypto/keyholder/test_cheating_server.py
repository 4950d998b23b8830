"""A server that leaves the protocol is refused. With the check that stops it taken away, it succeeds."""

import hashlib
from contextlib import contextmanager

import numpy as np
import pytest

from fedveil_client import joint_encryption
from fedveil_core.config import Needs
from fedveil_core.errors import FedveilError
from fedveil_crypto.keyholder.verifying import service
from fedveil_crypto.keyholder.verifying.policy import VerifyingPolicy
from fedveil_crypto.threshold import proofs, ring, shares, uploads
from fedveil_crypto.threshold.share_checks import TESTS
from fedveil_proto import fedveil_pb2 as pb
from fedveil_server.backends.base import RoundSpent
from support.joint import NO_MODEL, Joint, some_updates

pytestmark = pytest.mark.usefixtures("short_proofs")

UPDATES = some_updates()
NORMS = np.linalg.norm(UPDATES, axis=1)
EVEN = np.ones(3) / 3


@pytest.fixture(scope="module")
def joint(short_proofs):
    return Joint({"encryption.keyholders": 2})


@pytest.fixture(params=["checked", "unchecked"])
def outcome(request, monkeypatch):
    """The block must be refused in these words, and must succeed once `check` is replaced."""

    @contextmanager
    def expect(words, owner, check, replacement=lambda *_: None):
        if request.param == "checked":
            with pytest.raises((FedveilError, RoundSpent), match=words):
                yield
        else:
            monkeypatch.setattr(owner, check, replacement)
            yield

    return expect


def raw_sum(joint, chosen, contributions):
    weights = pb.Weights(chosen=chosen, factors=shares.integer_weights(np.array(contributions, float)))
    replies = joint.calls.ask("ShareSum", pb.SumRequest(names=joint.names, parts=[weights]), pb.Shares)
    return shares.to_units(shares.add_shares([each.values for each in replies], 300), joint.encoding)


def check(joint, name, parts, model=NO_MODEL, samples=10):
    request = pb.SignedUpload(client=name, model=model, samples=samples, parts=parts)
    for verdict in joint.calls.ask("CheckUpload", request, pb.UploadVerdict):
        if verdict.failed:
            raise FedveilError(f"failed: {verdict.failed}")


@pytest.mark.parametrize(
    ("chosen", "contributions"),
    [
        ([1, 0, 0], [1, 0, 0]),
        ([1, 1e-6, 1e-6], [1, 1e-6, 1e-6]),
        ([1, 1, 1], [1, 0, 0]),
        ([1.5717e-162, 1.6e-171, 1.6e-171], [1, 0, 0]),
    ],
    ids=["alone", "beside tiny weights", "behind fair weights", "by weights whose squares underflow"],
)
def test_opening_one_upload(joint, outcome, chosen, contributions):
    joint.cohort(UPDATES)
    with outcome("min_cohort", VerifyingPolicy, "_require_hidden"):
        assert raw_sum(joint, chosen, contributions) == pytest.approx(UPDATES[0] / NORMS[0], abs=1e-5)


def test_opening_one_upload_beside_updates_of_next_to_nothing(joint, outcome):
    cohort = joint.cohort(UPDATES * [[1], [1e-6], [0]])
    with outcome("min_cohort", VerifyingPolicy, "_require_hidden"):
        assert 3 * cohort.open_sum(EVEN, EVEN) == pytest.approx(UPDATES[0], abs=1e-5)


def test_opening_one_upload_by_a_weight_that_underflows_beside_updates_of_zero(joint, outcome):
    joint.cohort(UPDATES * [[1], [0], [0]])
    with outcome("min_cohort", VerifyingPolicy, "_require_hidden"):
        assert raw_sum(joint, [1e-170, 1, 1], [1, 0, 0]) == pytest.approx(UPDATES[0] / NORMS[0], abs=1e-5)


def test_reweighting_after_the_fact(joint, outcome):
    cohort, pair = joint.cohort(UPDATES), np.array([0, 0.5, 0.5])
    first = cohort.open_sum(EVEN, EVEN)
    with outcome("quota of 1 for sums", VerifyingPolicy, "_spend"):
        assert 3 * first - 2 * cohort.open_sum(pair, pair) == pytest.approx(UPDATES[0], abs=1e-5)


def test_asking_for_more_readouts_than_the_rule_declares(joint, outcome):
    cohort = joint.cohort(UPDATES)
    assert cohort.inner_products(np.eye(8, 300)) == pytest.approx(UPDATES[:, :8], abs=1e-6)
    with outcome("quota of 8 for inner products", VerifyingPolicy, "_spend"):
        assert cohort.inner_products(np.eye(1, 300, 8))[:, 0] == pytest.approx(UPDATES[:, 8], abs=1e-6)


def test_replaying_a_round(joint, outcome):
    joint.cohort(UPDATES).open_sum(EVEN, EVEN)
    old_key, joint.round = joint.key.epoch, joint.round - 1
    with outcome("never repeat", VerifyingPolicy, "_is_spent", lambda *_: False):
        pair = np.array([0.5, 0.5, 0])
        assert joint.cohort(UPDATES).open_sum(pair, pair) == pytest.approx(pair @ UPDATES, abs=1e-5)
        assert joint.key.epoch != old_key


def test_replaying_an_upload_in_a_later_round(joint, outcome):
    joint.cohort(UPDATES[:1])
    statement, earlier = uploads._statement, joint.round

    def without_round(key, turn, *rest):
        return statement(key, uploads.Turn(turn.client, earlier, turn.model, turn.samples), *rest)

    with outcome("failed: signature", uploads, "_statement", without_round):
        check(joint.begin(), "client-1", joint.uploads["client-1"])


def test_giving_clients_different_models(joint, outcome):
    joint.cohort(UPDATES[:1])
    parts = joint.encrypt("client-2", UPDATES[1], model=b"a trap")
    with outcome("different models", VerifyingPolicy, "_require_one_model"):
        check(joint, "client-2", parts, hashlib.sha256(b"a trap").digest())


@pytest.mark.parametrize("lie", ["model", "samples", "sender"])
def test_misreporting_what_a_client_signed(joint, lie):
    parts = joint.begin().encrypt("client-1", UPDATES[0], model=b"a trap" * (lie == "model"))
    with pytest.raises(FedveilError, match="failed: signature"):
        check(joint, "client-2" if lie == "sender" else "client-1", parts, samples=10 + (lie == "samples"))


def with_a_constant(parts, constant):
    ciphertext = uploads.load(parts[0])
    ciphertext[1, :, :1] += ring.constant(constant)
    return [ring.to_bytes(ring.reduce(ciphertext)), *parts[1:]]


def test_adding_a_constant_to_a_ciphertext(joint):
    parts = with_a_constant(joint.begin().encrypt("client-1", UPDATES[0]), joint.encoding.scale)
    with pytest.raises(FedveilError, match="failed: signature"):
        check(joint, "client-1", parts)


def test_adding_a_constant_with_a_client_that_signs_it(joint, outcome):
    *ciphertexts, attestation = with_a_constant(
        joint.begin().encrypt("client-1", UPDATES[0]), joint.encoding.scale
    )
    attestation, accomplice = pb.Attestation.FromString(attestation), joint.clients["client-1"]
    turn, digest = (
        uploads.Turn("client-1", joint.round, NO_MODEL, 10),
        hashlib.sha256(ciphertexts[0]).digest(),
    )
    statement = uploads._statement(accomplice.key, turn, attestation.norm, digest)
    attestation.signature.CopyFrom(uploads.sign(statement, accomplice.credentials))
    with outcome("failed: proof", proofs, "verify", lambda *_: True):
        check(joint, "client-1", [*ciphertexts, attestation.SerializeToString()])
        for name, update in zip(joint.names[1:], UPDATES[1:], strict=True):
            check(joint, name, joint.encrypt(name, update))
        opened = raw_sum(joint, [1, 1, 1], NORMS) * np.linalg.norm(NORMS) / NORMS[0]
        secret = ring.coefficients(sum(each.key_share._secret for each in joint.holders.values()))
        assert (np.rint(opened) == secret[:300]).all()


def test_passing_an_upload_off_as_a_test_of_the_shares(joint, outcome):
    joint.cohort(UPDATES)
    first, second = uploads.load(joint.uploads["client-1"][0], shares.LINEAR_PRIMES) * 2**24
    request = pb.ProductRequest(names=joint.names, vectors=[bytes(1200)])
    request.tests = ring.to_bytes(ring.reduce(np.array([second] * TESTS)))
    joint.calls.ask("ShareProducts", request, pb.Shares)
    with outcome("not the combination", service.VerifyingKeyHolder, "_require_rebuilt"):
        answers = joint.calls.ask("AnswerTest", pb.TestSeed(seed=b"any"), pb.TestAnswer)
        total = shares.add_shares([each.values for each in answers], TESTS) + shares.fractions(
            4 * first[:, :1]
        )
        assert shares.to_units(total, joint.encoding) == pytest.approx(UPDATES[0, 0] / NORMS[0], abs=0.02)


def test_swapping_the_key(joint, outcome):
    swapped = pb.SignedKey()
    swapped.CopyFrom(joint.begin().key)
    swapped.public_key = swapped.public_key[:32] + bytes(ring.POLYNOMIAL_BYTES)
    with outcome("not signed by keyholder-1", joint_encryption, "require_endorsed"):
        joint.clients["client-1"].adopt(swapped)
        # Under a key of zeros, the first polynomial is the message itself.
        first = uploads.load(joint.encrypt("client-1", UPDATES[0])[0], shares.LINEAR_PRIMES)[0]
        opened = shares.to_units(shares.fractions(first * 2**26), joint.encoding)[:300]
        assert opened == pytest.approx(UPDATES[0] / NORMS[0], abs=1e-6)


@pytest.mark.parametrize("kept", [[0], [0, 0], [1, 0], []])
def test_a_client_needs_the_signature_of_every_holder(joint, kept):
    key = pb.SignedKey()
    key.CopyFrom(joint.begin().key)
    del key.endorsements[:]
    key.endorsements.extend(joint.key.endorsements[at] for at in kept)
    with pytest.raises(FedveilError, match="not signed by keyholder-"):
        joint.clients["client-1"].adopt(key)


def test_a_client_refuses_holders_with_weaker_terms_than_its_own():
    joint = Joint({"encryption.min_cohort": 1})
    joint.clients["client-1"].terms = Joint().clients["client-1"].terms
    with pytest.raises(FedveilError, match=r"min_cohort is 1.0 for the key holders, and 2.0 for this client"):
        joint.begin()


def test_nothing_is_released_that_the_rule_does_not_declare():
    joint = Joint(needs=Needs())
    joint.cohort(UPDATES)
    requests = {
        "ShareDistances": pb.Clients(names=joint.names),
        "ShareStatistic": pb.StatisticRequest(names=joint.names, statistic="median"),
        "ShareProducts": pb.ProductRequest(names=joint.names, vectors=[bytes(1200)], planes=True),
    }
    for method, request in requests.items():
        with pytest.raises(FedveilError, match=r"quota of 0|does not use"):
            joint.calls.ask(method, request, pb.Shares)


@pytest.mark.parametrize("value", [1.0, np.nan, np.inf])
def test_a_vector_longer_than_one_is_refused(joint, value):
    joint.cohort(UPDATES[:1])
    request = pb.ProductRequest(names=joint.names[:1], vectors=[np.full(300, value, "<f4").tobytes()])
    with pytest.raises(FedveilError, match="longer than 1"):
        joint.calls.ask("ShareProducts", request, pb.Shares)


def test_a_statistic_is_the_round_s_one_aggregate(joint):
    cohort = joint.cohort(UPDATES)
    request = pb.StatisticRequest(names=joint.names, statistic="median")
    joint.calls.ask("ShareStatistic", request, pb.Shares)
    for again in (
        lambda: joint.calls.ask("ShareStatistic", request, pb.Shares),
        lambda: cohort.open_sum(EVEN, EVEN),
    ):
        with pytest.raises(FedveilError, match="quota of 1"):
            again()


def test_a_restart_or_another_name_for_the_run_does_not_renew_a_round(tmp_path):
    joint = Joint(folder=tmp_path)
    joint.cohort(UPDATES).inner_products(UPDATES[:1])
    joint.restart(0)
    joint.backend.run = bytes(16)
    with pytest.raises(RoundSpent):
        joint.begin(1)
    assert joint.cohort(UPDATES).open_sum(EVEN, EVEN) == pytest.approx(UPDATES.mean(axis=0), abs=1e-5)


def test_a_second_run_on_the_same_ledger_is_refused_at_once(joint):
    joint.begin().cohort(UPDATES[:1]).inner_products(UPDATES[:1])
    last = joint.round
    with pytest.raises(FedveilError, match=f"already released round {last}.*new kits"):
        joint.begin(1)
    joint.round = last


def test_a_holder_that_could_not_write_its_ledger_releases_nothing_more(tmp_path):
    joint = Joint(folder=tmp_path)
    cohort, ledger = joint.cohort(UPDATES), tmp_path / "keyholder/releases.json"
    ledger.mkdir()
    with pytest.raises(FedveilError, match="cannot write"):
        cohort.inner_products(UPDATES[:1])
    ledger.rmdir()
    with pytest.raises(FedveilError, match="cannot write"):
        cohort.open_sum(EVEN, EVEN)


def test_all_shares_but_one_decrypt_nothing_and_the_last_one_gives_no_key(joint):
    """The server has the first holder's secret, and asks for a sum whose plaintext it knows."""
    joint.cohort(UPDATES)
    known, honest = (holder.key_share for holder in joint.holders.values())
    ciphertext = uploads.load(joint.uploads["client-1"][0], shares.LINEAR_PRIMES)

    def opened(*holders):
        total = ring.reduce(sum(holder._partial(ciphertext) for holder in holders))
        return shares.to_units(shares.fractions(total * 2**26), joint.encoding)[:300]

    assert opened(known, honest) == pytest.approx(UPDATES[0] / NORMS[0], abs=1e-6)
    assert abs(np.corrcoef(opened(known), UPDATES[0])[0, 1]) < 0.3 and opened(known).std() > 1e4

    # Li and Micciancio solve c₁·s = share for s. That needs the share's low bits, and flooding replaces them.
    exact = shares.fractions(4 * 2**24 * honest._partial(ciphertext))[:300]
    given = honest.of_sum(
        {"client-1": joint.uploads["client-1"]},
        joint.encoding,
        range(300),
        np.array([2**24]),
        shares.LINEAR_FLOODING,
    )
    assert shares.to_units(given - exact, joint.encoding).std() == pytest.approx(2.0**-28, rel=0.25)
