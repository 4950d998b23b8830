"""Each cheat that fails does so through a check, and works once that check is removed."""

import numpy as np
import pytest

from fedveil_bench.audit.dishonest import holder, server
from fedveil_bench.audit.dishonest.federation import Federation
from fedveil_bench.audit.scoring import cosine
from fedveil_core.config import build_config
from fedveil_core.privacy import plan_privacy
from fedveil_crypto.protocol import common

SIZE = 4000
AXES = np.linalg.qr(np.random.default_rng(0).normal(size=(SIZE, 3))).Q.T
UPDATES = dict(zip("abc", AXES * [[0.2], [0.5], [0.9]], strict=True))
BASE = {"names": list(UPDATES), "rounds": 10, "encryption.workers": 0}
TWO, MEDIAN = {"encryption.keyholders": 2}, {"aggregation.rule": "median"}


@pytest.fixture
def federate(request):
    def make(*keys, colluders=0):
        federation = Federation(build_config(BASE, *keys), SIZE, lambda name, _: UPDATES[name], colluders)
        request.addfinalizer(federation.close)
        return federation

    return make


def cosines(guesses):
    return np.array([cosine(guess, UPDATES[name]) for (name, _), guess in guesses.items()])


@pytest.mark.parametrize(
    ("cheat", "reason", "check"),
    [
        (server.open_one_upload, "min_cohort", "policy.Policy._require_cover"),
        (server.send_different_models, "signature", "attempt.is_signed_by"),
        (server.replay_round, "cannot change", "policy.deny_unless"),
    ],
)
def test_the_default_holder_stops_a_cheat_by_a_check(federate, monkeypatch, cheat, reason, check):
    # At the floor of 3, a sum without one of three clients would already fail for its cover.
    federation = federate({"encryption.min_cohort": 2} if cheat is server.replay_round else {})
    assert np.abs(cosines(cheat(federation))).max() < 0.1
    assert reason in federation.refusals[0]
    monkeypatch.setattr(f"fedveil_crypto.keyholder.{check}", lambda *_: True)
    assert cosines(cheat(federate())).min() > 0.999


@pytest.mark.parametrize(
    ("cheat", "refused"), [(server.alter_ciphertexts, False), (server.copy_upload, True)]
)
def test_altered_or_copied_uploads_open_to_noise(federate, cheat, refused):
    federation = federate()
    assert np.abs(cosines(cheat(federation))).max() < 0.1
    assert bool(federation.refusals) == refused


def test_all_holders_but_one_open_an_upload_to_noise_and_all_holders_open_it(federate):
    assert np.abs(cosines(server.open_one_upload(federate(TWO, colluders=1)))).max() < 0.1
    assert cosines(server.open_one_upload(federate(TWO, colluders=2))).min() > 0.9999


def test_the_skewed_weights_are_the_worst_that_the_holder_allows(federate, monkeypatch):
    federation = federate()
    # Contributions of 1, ½ and ½ at right angles.
    np.testing.assert_allclose(cosines(server.skew_weights(federation, AXES)), 1 / np.sqrt(1.5), atol=1e-4)
    assert not federation.refusals
    monkeypatch.setattr(server, "_MARGIN", 0.999)
    assert np.abs(cosines(server.skew_weights(federation, AXES))).max() < 0.1


def test_no_holder_can_refuse_chosen_questions_or_weights_that_vary(federate):
    federation = federate()
    for (name, _), guess in server.choose_questions(federation, np.eye(60, SIZE)).items():
        # The quotas of fbs are 14 products for the planes, and 1 more.
        np.testing.assert_allclose(guess, UPDATES[name] * (np.arange(SIZE) < 15), atol=1e-5)
    assert cosines(server.vary_weights(federation)).min() > 0.9999
    assert not federation.refusals


def test_a_median_gives_the_updates_to_a_server_that_cheats_in_the_circuit_or_has_a_colluder(federate):
    assert cosines(server.read_median(federate(MEDIAN))).min() > 0.999
    assert cosines(server.read_median(federate(MEDIAN, TWO))).max() < 0.6
    assert cosines(server.read_median(federate(MEDIAN, TWO, colluders=1))).min() > 0.9999


def test_one_honest_holders_noise_leaves_the_strongest_test_what_was_priced(federate):
    noise = {"rounds": 1, "dp": {"mechanism": "update", "epsilon": 8.0, "noise_at": "keyholder"}}
    federation = federate(TWO, noise, colluders=1)
    cohort, canaries = federation.play(), np.eye(14, SIZE)
    products = server._products(cohort, canaries) - np.array(list(UPDATES.values()))[:, :14]
    total = cohort.open_sum(np.ones(3), np.ones(3)) - sum(UPDATES.values())
    sigma = plan_privacy(build_config(BASE, noise)).sigma
    assert (total.std() ** -2 + products.std() ** -2) ** -0.5 == pytest.approx(sigma, rel=0.2)
    found = server.tell_signs(federate(TWO, noise, colluders=2), AXES * [[1], [-1], [1]])
    np.testing.assert_allclose(found, [0.2, -0.5, 0.9], atol=1e-3)


def test_skewed_weights_give_little_through_the_holders_noise(federate):
    noise = {"rounds": 3, "dp": {"mechanism": "update", "epsilon": 8.0, "noise_at": "keyholder"}}
    assert np.abs(cosines(server.skew_weights(federate(noise), np.eye(40, SIZE)))).max() < 0.1


def test_only_the_servers_noise_keeps_the_holder_from_solving_its_questions(federate, monkeypatch):
    federation = federate({"aggregation.rule": "rfa"}, colluders=1)
    assert np.abs(cosines(holder.read_questions(federation))).max() < 0.1
    monkeypatch.setattr(common, "small_noise", lambda *shape: np.zeros(shape, np.int64))
    assert cosines(holder.read_questions(federation)).min() > 0.9999


def test_a_holder_can_shift_the_sum_but_only_within_its_bound(federate, monkeypatch):
    federation, target = federate(colluders=1), np.eye(1, SIZE)[0]
    honest = np.mean(list(UPDATES.values()), axis=0)
    np.testing.assert_allclose(holder.shift_sum(federation, target) - honest, target * 0.8 / 3, atol=1e-5)
    monkeypatch.setattr(holder, "_SHIFT", 1.2)
    assert not holder.shift_sum(federation, target).any() and federation.refusals
