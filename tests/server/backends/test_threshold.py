"""Results under a joint key against their plaintext twins, and what becomes of bad shares and uploads."""

import numpy as np
import pytest

from fedveil_core.config import build_config
from fedveil_core.errors import FedveilError
from fedveil_core.statistics import Statistic
from fedveil_crypto.threshold import shares, uploads
from fedveil_crypto.threshold.ring import N
from fedveil_proto import fedveil_pb2 as pb
from fedveil_server.aggregation import aggregate_cohort
from fedveil_server.backends.plain import PlainCohort
from fedveil_server.guards.bounds import ImpossibleResult
from fedveil_server.rules import make_rule
from support.harness import Recorder, Trial
from support.joint import NO_MODEL, Joint, some_updates

pytestmark = pytest.mark.usefixtures("short_proofs")

SIZE, SPLIT = N + 100, N - 50
UPDATES = some_updates(4, SIZE) * [[1], [0.5], [2], [1.2]]
EVEN = np.ones(4) / 4


@pytest.fixture(scope="module")
def shared(short_proofs):
    return Joint({"encryption.keyholders": 2, "clients": 4}, SIZE, SPLIT)


@pytest.fixture
def joint(shared):
    yield shared
    shared.stop_tampering()


def test_distances_products_and_a_sum_in_two_parts(joint):
    cohort, plain = joint.cohort(UPDATES), PlainCohort(joint.names, [1] * 4, UPDATES)
    vectors, other = some_updates(3, SIZE, seed=1) * 50, np.array([0, 0.4, 0.2, 0.4])
    assert cohort.norms == pytest.approx(plain.norms)
    assert cohort.squared_distances() == pytest.approx(plain.squared_distances(), abs=1e-5)
    assert cohort.inner_products(vectors) == pytest.approx(UPDATES @ vectors.T, abs=1e-4)
    expected = np.concatenate([EVEN @ UPDATES[:, :SPLIT], other @ UPDATES[:, SPLIT:]])
    assert cohort.open_sum(EVEN, other) == pytest.approx(expected, abs=1e-5)


def test_a_huge_and_a_zero_update_cost_the_median_no_precision_and_the_server_sees_no_order(joint):
    updates, seen = UPDATES * [[1], [0], [4e4], [1]], []
    for at in range(2):
        joint.tamper(at, "ShareStatistic", lambda reply: seen.append(reply.values))
    median = joint.cohort(updates).open_statistic(np.arange(4), Statistic("median"))
    # Now and then the huge update is itself near zero, and its own noise enters.
    assert np.quantile(np.abs(median - np.median(updates, axis=0)), 0.999) < 1e-5
    values = shares.to_units(shares.add_shares(seen[:2], 4 * N), joint.encoding).reshape(4, N)
    assert np.bincount(np.abs(values).argmax(axis=0)) == pytest.approx([N / 4] * 4, rel=0.15)


@pytest.mark.parametrize(
    "lengths", [[1, 1, 1, 300], [1, 1e-3, 1e-3, 1e-3], [0, 0, 0, 0], [1, 1e-320, 0, 1e-9]]
)
def test_the_holders_allow_every_sum_that_the_server_s_own_guard_arrives_at(joint, lengths):
    updates, rule = (
        UPDATES * np.array(lengths)[:, None],
        make_rule(build_config({"aggregation.rule": "fedavg"})),
    )
    plain = PlainCohort(joint.names, [10, 20, 30, 10], updates)
    plain.require_cohort(2)
    outcome, twin = (
        aggregate_cohort(rule, each) for each in (joint.cohort(updates, [10, 20, 30, 10]), plain)
    )
    assert outcome.kept is None and outcome.step == pytest.approx(twin.step, abs=1e-5)


def shifted(joint, by):
    def edit(reply):
        values = np.frombuffer(reply.values, "<u8").copy()
        step = int(by / shares.to_units(np.ones(1, np.uint64), joint.encoding)[0])
        values[:2] += np.array([step, -step]).view(np.uint64)
        reply.values = values.tobytes()

    return edit


@pytest.mark.parametrize("method", ["ShareSum", "ShareProducts"])
def test_a_share_that_is_wrong_in_two_places_is_caught_though_its_norm_is_plausible(joint, method):
    cohort = joint.cohort(UPDATES[:2])
    joint.tamper(1, method, shifted(joint, 0.002))
    with pytest.raises(ImpossibleResult, match="failed their test"):
        cohort.open_sum(EVEN[:2], EVEN[:2]) if method == "ShareSum" else cohort.inner_products(UPDATES[:2])


def garble(field):
    return lambda reply: setattr(reply, field, np.random.default_rng(0).bytes(len(getattr(reply, field))))


@pytest.mark.parametrize(
    ("rule", "method", "edit"),
    [
        ("fedavg", "ShareSum", garble("values")),
        ("fedavg", "ShareSum", lambda reply: reply.ClearField("values")),
        ("fedavg", "ShareSum", garble("commitment")),
        ("fedavg", "ShareSum", lambda reply: reply.noise.append(1e9)),
        ("median", "ShareStatistic", garble("values")),
        ("rfa", "ShareDistances", garble("values")),
    ],
)
def test_a_damaged_share_keeps_the_model_and_says_why(joint, rule, method, edit):
    cohort = joint.cohort(UPDATES[:3])
    joint.tamper(0, method, edit)
    outcome = aggregate_cohort(make_rule(build_config({"aggregation.rule": rule})), cohort)
    assert outcome.step is None and "a key holder is faulty" in outcome.kept


@pytest.mark.parametrize(
    ("method", "field", "complaint"),
    [
        ("RevealKey", "polynomials", "keyholder-2's share of the key is not the one it committed to"),
        ("RevealKey", "proof", "the proof of keyholder-2's share"),
        ("OpenRound", "nonce", "this holder's part is missing"),
    ],
)
def test_a_bad_share_of_the_key_is_named(method, field, complaint):
    joint = Joint({"encryption.keyholders": 2})
    joint.tamper(1, method, garble(field))
    with pytest.raises(FedveilError, match=complaint):
        joint.begin()


def test_each_kind_of_bad_upload_is_dropped_and_nobody_else(joint):
    good, liar = joint.begin().encrypt("client-1", UPDATES[0]), joint.clients["client-2"]
    message, norm = joint.encoding.encode(UPDATES[1])
    turn = uploads.Turn("client-2", joint.round, NO_MODEL, 10)
    bad = {
        "client-2": list(
            uploads.encrypt_message(liar.key, joint.encoding, 2 * message, norm, turn, liar.credentials)
        ),
        "client-3": good,
        "client-4": [b"\xff" * len(good[0]), *good[1:]],
    }
    cohort, drops = joint.admit({"client-1": good} | bad)
    assert cohort.names == ["client-1"]
    assert [drop.check for drop in drops.values()] == ["declared norm", "signature", "form"]
    for parts in (
        [],
        good[1:],
        [*good[:-1], b"\xff"],
        [*good[:-1], pb.Attestation(norm=np.nan).SerializeToString()],
        [*good[:-1], pb.Attestation(norm=1e-323).SerializeToString()],
    ):
        assert joint.admit({"client-1": parts})[1]["client-1"].check == "form"


@pytest.mark.parametrize(("rule", "clients", "keyholders"), [("fbs", 3, 3), ("bulyan", 7, 1)])
def test_a_run_matches_one_plain_holder_and_its_plaintext_twin(
    tmp_path, shared_keys, rule, clients, keyholders
):
    settings = {"aggregation.rule": rule, "clients": clients, "rounds": 2, "planes.evaluation": "first-order"}
    twin = Trial(tmp_path, settings | {"encryption.scheme": "none"}, recorder := Recorder()).run()
    one = Trial(tmp_path, settings).replay(recorder).run()
    verified = {"encryption.keyholders": keyholders, "encryption.verify": True}
    run = Trial(tmp_path, settings | verified, seen := Recorder()).replay(recorder).run()

    assert run.model == pytest.approx(twin.model, abs=1e-4) and run.model == pytest.approx(
        one.model, abs=1e-4
    )
    methods = [method for _, method, *_ in seen.messages]
    assert "Respond" not in methods and methods.count("SignKey") == keyholders
