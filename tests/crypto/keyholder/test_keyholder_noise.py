"""Noise at the key holders: how much there is, what it is worth in ε, and who keeps count."""

import dp_accounting
import numpy as np
import pytest
from scipy.stats import kurtosis

from fedveil._run.preflight import check_config
from fedveil_core.config import Needs, build_config
from fedveil_core.errors import FedveilError, InputError
from fedveil_core.privacy import plan_privacy
from fedveil_core.privacy.keyholder_noise import KeyHolderNoise
from fedveil_crypto import ring
from fedveil_crypto.protocol.common import RangeRows
from fedveil_crypto.protocol.upload import encode, encrypt_message
from fedveil_proto import fedveil_pb2 as pb
from fedveil_server.admission import Submission
from support.by_hand import Parties, some_updates
from support.harness import Recorder, Trial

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
    parties = Parties(settings | {"encryption.keyholders": 2}, SIZE, needs=READS)
    cohort, plan = parties.cohort(UPDATES, [50, 100, 100]), plan_privacy(parties.config)
    bound = cohort.norms[0]
    # How far one client's data, or one row of the smallest client, can move its update.
    reach = 2 * bound if plan.mechanism == "update" else bound / (0.2 * 50)
    # Repeating a vector must not average the noise away.
    vectors, weights = np.tile(np.eye(50, SIZE), (4, 1)), np.array([0.5, 0.25, 0.25])
    products = cohort.inner_products(vectors)[0] - vectors @ clipped(UPDATES, bound)[0]
    aggregate = cohort.open_sum(weights, weights) - weights @ clipped(UPDATES, bound)

    # Only one holder's noise may be counted on, which is 1/√2 of what two add.
    shifts = np.array([reach * 2 / products.std(), reach * 0.5 / aggregate.std()]) * np.sqrt(2)
    share = KeyHolderNoise.of(parties.config, READS).readout_share
    assert shifts[0] == pytest.approx(np.sqrt(share / (0.99 - share)) * shifts[1], rel=0.25)
    event = dp_accounting.GaussianDpEvent(np.sqrt(0.99 - share) / shifts[1])
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-2)
    accountant.compose(dp_accounting.PoissonSampledDpEvent(plan.sample_rate, event), 20)
    assert accountant.get_epsilon(1e-5) == pytest.approx(plan.epsilon, rel=0.08)


@pytest.mark.parametrize("settings", [UPDATE, ROWS], ids=["update", "dp-sgd"])
@pytest.mark.parametrize("needs", [Needs(), Needs(planes=True), Needs(planes=True, inner_products=1)])
def test_a_round_s_releases_add_up_to_the_one_that_was_priced(settings, needs):
    noise = KeyHolderNoise.of(build_config(settings, {"dp.decay": 0.1}), needs)
    sigmas = [noise.sum_sigma(3), *(noise.product_sigma(3) for _ in range(noise.readouts))]
    spent, priced = (
        sum(sigma**-2 for sigma in [*sigmas, noise.admission_sigma, noise.admission_sigma]),
        (3 * np.exp(-0.2)) ** -2,
    )
    # Admission keeps the first round's noise, which is the most.
    assert 0.99 * priced < spent <= priced


@pytest.mark.parametrize("holders", [1, 3])
def test_without_dp_each_holder_adds_the_noise_that_hides_an_upload_s_error(holders):
    settings = {"clients": 20, "encryption.keyholders": holders}
    parties, updates = (
        Parties(settings, SIZE, Needs(inner_products=81, distances=True)),
        some_updates(20, SIZE),
    )
    cohort, vectors, length = parties.cohort(updates), some_updates(20, SIZE, seed=1), 3 * 2**27

    def expected(factor, scale):
        """With the upload's error, and the rounding of each answer to 24 bits."""
        return np.sqrt(holders * (factor**2 + (2**36 / scale) ** 2 / 12) + 8.6**2) / length

    products = cohort.inner_products(vectors) - updates @ vectors.T
    assert products.std() == pytest.approx(expected(10 * np.sqrt(100), 2 * length), rel=0.2)
    pairs = (cohort.squared_distances() - 2 + 2 * updates @ updates.T)[np.triu_indices(20, 1)]
    assert pairs.std() == pytest.approx(2 * expected(10 * np.sqrt(100), 2 * length), rel=0.3)
    total = cohort.open_sum(np.ones(20), np.ones(20)) - updates.sum(axis=0)
    assert total.std() / np.sqrt(20) == pytest.approx(np.sqrt(holders * 10**2 + 8.6**2) / length, rel=0.07)


@pytest.mark.parametrize(
    ("settings", "on_range", "on_norm"),
    [({}, 8000, 64), (UPDATE, 800 * 3 / 0.005**0.5, 400 * 3 / 0.005**0.5)],
)
def test_admission_has_the_stated_noise(settings, on_range, on_norm):
    parties = Parties(settings, needs=READS)
    parties.cohort(some_updates(1))
    shares, length = parties.keyholders["keyholder"].attempt.shares, parties.terms.scales.norm
    rows = RangeRows.tossed(b"", [], parties.terms.chunks)
    answers = np.array([shares.admission("client-1", rows, 1)[0, ring.N :] for _ in range(150)])
    spread = ring.signed(ring.subtract(answers, answers[0])).std(axis=0) / length
    assert spread[:-2].mean() == pytest.approx(on_range, rel=0.04)
    assert spread[-1] == pytest.approx(on_norm, rel=0.3)


@pytest.mark.parametrize(("sigma", "holders"), [(0.01, 1), (100, 8), (1000, 1)])
def test_noise_of_any_size_is_gaussian_and_does_not_wrap(sigma, holders):
    parties = Parties(UPDATE | {"dp.sigma": sigma, "encryption.keyholders": holders}, SIZE, READS)
    cohort, updates, ones = parties.cohort(UPDATES), clipped(UPDATES, 0.5), np.ones(3)
    products = cohort.inner_products(np.eye(200, SIZE)) - updates[:, :200]
    total = cohort.open_sum(ones, ones) - updates.sum(axis=0)
    for noise, share, tolerance in ((products.ravel(), 0.1, 0.15), (total, 0.89, 0.06)):
        assert noise.std() == pytest.approx(0.5 * sigma * np.sqrt(holders / share), rel=tolerance)
        # What has wrapped is uniform, with an excess kurtosis of −1.2.
        assert kurtosis(noise) > -0.8


def test_nothing_leaves_without_noise():
    parties = Parties(UPDATE, needs=Needs(inner_products=8))
    cohort = parties.cohort(some_updates() * [[0], [0.1], [50]])
    assert cohort.norms.tolist() == [0.5] * 3
    with pytest.raises(FedveilError, match="vectors that it has seen"):
        parties.holders.ask(
            "ShareProducts", pb.Questions(names=parties.names, questions=bytes(8 * ring.N)), pb.Shares
        )
    cohort.inner_products(some_updates(1))
    cohort.allow_inner_products(8)
    with pytest.raises(FedveilError, match="quota of 1 for noisy requests"):
        cohort.inner_products(some_updates(1))


def test_a_holder_that_adds_noise_gives_no_pair_and_no_statistic_whatever_the_rule_declares():
    parties = Parties(UPDATE, needs=Needs(distances=True, statistic=True, planes=True))
    cohort, terms = parties.cohort(some_updates()), parties.terms
    assert (terms.peers, terms.statistics, terms.circuit_keys) == (0, (), None)
    with pytest.raises(FedveilError, match="fewer distances"):
        cohort._pair_products()


def test_the_clip_norm_is_enforced_on_the_ciphertext():
    parties, bad = Parties(UPDATE), {}
    for name, factor, declared in (("client-1", 1, 0.6), ("client-2", 1.01, 0.5)):
        message = ((factor * span).astype(int) for span in encode(parties.terms, some_updates()[0], 1))
        parts = encrypt_message(
            parties.terms, parties.turn(name), message, declared, parties.credentials[name]
        )
        bad[name] = Submission(pb.Upload(samples=1), b"".join(parts))
    assert [drop.check for drop in parties.admit(bad.items())[1].values()] == ["norm", "declared norm"]


def test_a_holder_refuses_past_the_budget_also_after_a_restart_and_keeps_to_its_settings(tmp_path):
    parties = Parties(
        UPDATE | {"rounds": 3, "participation": 0.3, "encryption.min_cohort": 1}, folder=tmp_path
    )
    parties.cohort(some_updates(1))
    parties.restart()
    parties.begin(2)
    cohort, drops = parties.admit(parties.send(some_updates(2)))
    assert cohort.names == ["client-2"] and drops["client-1"].check == "budget"

    with pytest.raises(InputError, match="kept with other settings"):
        Parties(UPDATE | {"rounds": 30}, folder=tmp_path)
    [ledger] = tmp_path.rglob("releases.json")
    ledger.write_text(ledger.read_text().replace('"client-1": 1', '"client-1": 0'))
    with pytest.raises(InputError, match="checksum"):
        parties.restart()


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
        (UPDATE | {"planes.evaluation": "exact"}, r"\nUse planes.evaluation"),
    ],
)
def test_what_the_holders_cannot_cover_is_refused_with_advice(settings, complaint):
    with pytest.raises(InputError, match=complaint):
        check_config(build_config(settings))
