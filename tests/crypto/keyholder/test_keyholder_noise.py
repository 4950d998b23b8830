"""Noise at the key holders: how much there is, what it is worth in ε, and who keeps count."""

import dp_accounting
import numpy as np
import pytest

from fedveil._run.preflight import check_config
from fedveil_core.config import Needs, build_config
from fedveil_core.errors import FedveilError, InputError
from fedveil_core.privacy import plan_privacy
from fedveil_core.privacy.keyholder_noise import KeyHolderNoise
from fedveil_crypto.threshold import uploads
from fedveil_crypto.threshold.ring import N
from fedveil_crypto.threshold.share_checks import TESTS
from fedveil_crypto.threshold.shares import LINEAR_PRIMES
from fedveil_proto import fedveil_pb2 as pb
from support.harness import Recorder, Trial
from support.joint import NO_MODEL, Joint, some_updates

pytestmark = pytest.mark.usefixtures("short_proofs")

AT_HOLDERS = {"dp.noise_at": "keyholder", "rounds": 20}
UPDATE = AT_HOLDERS | {"dp.mechanism": "update", "dp.sigma": 3.0, "dp.clip": 0.5}
ROWS = AT_HOLDERS | {"dp.mechanism": "dp-sgd", "dp.sigma": 3.0, "dp.sample_rate": 0.2, "training.steps": 1}
READS = Needs(inner_products=200)
SIZE = 4000
UPDATES = some_updates(3, SIZE)


def clipped(updates, bound):
    return updates * bound / np.maximum(np.linalg.norm(updates, axis=1, keepdims=True), bound)


@pytest.mark.parametrize("settings", [UPDATE, ROWS], ids=["update", "dp-sgd"])
def test_each_holder_s_measured_noise_gives_the_stated_epsilon_by_dp_accounting(settings):
    joint = Joint(settings | {"encryption.keyholders": 2}, SIZE, needs=READS)
    cohort, plan = joint.cohort(UPDATES, [50, 100, 100]), plan_privacy(joint.config)
    bound = cohort.norms[0]
    # How far one client's data, or one row of the smallest client, can move its update.
    reach = 2 * bound if plan.mechanism == "update" else bound / (0.2 * 50)
    # Repeating a vector must not average the noise away.
    vectors, weights = np.tile(np.eye(50, SIZE), (4, 1)), np.array([0.5, 0.25, 0.25])
    products = cohort.inner_products(vectors)[0] - vectors @ clipped(UPDATES, bound)[0]
    aggregate = cohort.open_sum(weights, weights) - weights @ clipped(UPDATES, bound)

    # Only one holder's noise may be counted on, which is 1/√2 of what two add.
    shifts = np.array([reach * 2 / products.std(), reach * 0.5 / aggregate.std()]) * np.sqrt(2)
    share = KeyHolderNoise.of(joint.config, READS).readout_share
    assert shifts[0] == pytest.approx(np.sqrt(share / (1 - share)) * shifts[1], rel=0.25)
    event = dp_accounting.GaussianDpEvent(np.sqrt(1 - share) / shifts[1])
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-2)
    accountant.compose(dp_accounting.PoissonSampledDpEvent(plan.sample_rate, event), 20)
    assert accountant.get_epsilon(1e-5) == pytest.approx(plan.epsilon, rel=0.08)


@pytest.mark.parametrize("settings", [UPDATE, ROWS], ids=["update", "dp-sgd"])
@pytest.mark.parametrize("needs", [Needs(), Needs(planes=True), Needs(planes=True, inner_products=1)])
def test_a_round_s_releases_add_up_to_the_one_that_was_priced(settings, needs):
    noise = KeyHolderNoise.of(build_config(settings, {"dp.decay": 0.1}), needs)
    sigmas = [noise.sum_sigma(3), *(noise.product_sigma(3) for _ in range(noise.readouts))]
    assert sum(sigma**-2 for sigma in sigmas) == pytest.approx((3 * np.exp(-0.2)) ** -2)


def test_nothing_leaves_without_noise():
    joint = Joint(UPDATE, needs=Needs(inner_products=8, distances=True, statistic=True))
    cohort = joint.cohort(some_updates() * [[0], [0.1], [50]])
    assert cohort.norms.tolist() == [0.5] * 3
    request = pb.ProductRequest(
        names=joint.names, vectors=[bytes(1200)], tests=bytes(4 * TESTS * LINEAR_PRIMES * N)
    )
    assert not joint.calls.ask("ShareProducts", request, pb.Shares)[0].commitment
    refused = {
        "AnswerTest": pb.TestSeed(),
        "ShareProducts": request,
        "ShareDistances": pb.Clients(names=joint.names),
        "ShareStatistic": pb.StatisticRequest(names=joint.names, statistic="median"),
    }
    for method, each in refused.items():
        with pytest.raises(FedveilError, match=f"refused {method}"):
            joint.calls.ask(method, each, pb.Shares)


def test_the_clip_norm_is_enforced_on_the_ciphertext():
    joint, bad = Joint(UPDATE).begin(), {}
    for name, factor, declared in (("client-1", 1, 0.6), ("client-2", 1.01, 0.5)):
        client, turn = joint.clients[name], uploads.Turn(name, 1, NO_MODEL, 10)
        message = (factor * joint.encoding.encode(some_updates()[0])[0]).astype(int)
        bad[name] = list(
            uploads.encrypt_message(client.key, joint.encoding, message, declared, turn, client.credentials)
        )
    assert [drop.check for drop in joint.admit(bad)[1].values()] == ["norm", "declared norm"]


def test_a_holder_refuses_past_the_budget_also_after_a_restart_and_keeps_to_its_settings(tmp_path):
    joint = Joint(UPDATE | {"rounds": 3, "participation": 0.3, "encryption.min_cohort": 1}, folder=tmp_path)
    joint.cohort(some_updates(1)).inner_products(np.eye(1, 300))
    joint.restart(0)
    joint.begin()
    cohort, drops = joint.admit({name: joint.encrypt(name, some_updates()[0]) for name in joint.names[:2]})
    assert cohort.names == ["client-2"] and drops["client-1"].check == "budget"

    with pytest.raises(InputError, match="kept with other settings"):
        Joint(UPDATE | {"rounds": 30}, folder=tmp_path)
    ledger = tmp_path / "keyholder/releases.json"
    ledger.write_text(ledger.read_text().replace('"client-1": 1', '"client-1": 0'))
    with pytest.raises(InputError, match="checksum"):
        joint.restart(0)


@pytest.mark.parametrize("settings", [UPDATE, ROWS], ids=["update", "dp-sgd"])
def test_clients_add_no_noise_and_fbs_trusts_them_despite_the_holders(tmp_path, settings):
    run = Trial(
        tmp_path, settings | {"rounds": 2, "clients": 3, "aggregation.rule": "fbs"}, seen := Recorder()
    ).run()
    assert max(map(np.linalg.norm, seen.updates.values())) <= 0.5 + 1e-9
    entries = [entry for record in run.records for entry in record["clients"].values()]
    assert all(entry["weight"] > 0 for entry in entries) and not any(each["kept"] for each in run.records)
    assert entries[-1]["epsilon"] == pytest.approx(plan_privacy(run.config).epsilon)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (ROWS | {"training.steps": 5}, r"takes 5.*\nUse training.steps = 1, or dp.noise_at"),
        (ROWS | {"training.optimizer": "adam"}, r'\nUse training.optimizer = "sgd"'),
        (UPDATE | {"encryption.scheme": "none"}, r'\nUse encryption.scheme = "ckks"'),
        (UPDATE | {"dp.reproducible": True}, r"\nUse dp.reproducible = false"),
        (UPDATE | {"aggregation.rule": "bulyan"}, r'uses distances.\nUse aggregation.rule = "fbs"'),
        (UPDATE | {"dp.sigma": 1e6}, "the most that key holders can add"),
        (
            {"encryption.keyholders": 2, "planes.evaluation": "exact"},
            r"too few bits.*\nUse planes.evaluation",
        ),
    ],
)
def test_what_the_holders_cannot_cover_is_refused_with_advice(settings, complaint):
    with pytest.raises(InputError, match=complaint):
        check_config(build_config(settings))
