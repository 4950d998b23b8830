"""The key holder's attack on the shuffled, stretched and shifted values of a statistic."""

import numpy as np
import pytest

from fedveil._run.runner import experiment
from fedveil_bench.audit.recording import GroundTruth, record
from fedveil_bench.audit.settings import audit_config, protected
from fedveil_bench.audit.studies.statistic import score_statistics
from fedveil_bench.audit.views import HolderView
from fedveil_core.data.scenario import load_scenario
from fedveil_crypto.randomness import SecureRandom


def config_of(rule, clients):
    keys = {"seed": 100, "rounds": 1, "participation": 1.0, "aggregation.rule": rule, "clients": clients}
    return protected(audit_config(None, keys | {"model.generator": False, "model.hidden": 24}), "ckks")


def scores_of(config, statistics, truth):
    scores = score_statistics(statistics, truth, config.seed)
    return {(attack, view): each["value"] for attack in scores for view, each in scores[attack].items()}


def test_the_key_holder_sees_each_coordinates_true_values_up_to_order_stretch_and_shift():
    config = config_of("median", 3)
    run = record(experiment, config, load_scenario(config))
    true = np.array([updates[1] for updates in run.truth.updates.values()])
    clear = np.diff(np.sort(true, axis=0), axis=0).min(axis=0) > 1e-3

    def gaps(values):
        ascending = np.sort(np.diff(np.sort(values[:, clear], axis=0), axis=0), axis=0)
        return ascending[0] / ascending[1]

    seen = np.hstack(run.holder[1].blinded)
    assert clear.sum() > 500
    np.testing.assert_allclose(gaps(seen[:, : len(clear)]), gaps(true), atol=0.02)
    scores = scores_of(config, run.holder, run.truth)
    assert scores["attribution", "keyholder"] < 0.5
    assert scores["update_estimation", "keyholder"] == pytest.approx(0, abs=0.2)


def test_a_server_that_does_not_shuffle_is_caught(monkeypatch):
    monkeypatch.setattr(SecureRandom, "permutations", lambda _, size, count: np.indices((size, count))[0])
    config = config_of("bulyan", 7)
    run = record(experiment, config, load_scenario(config))
    scores = scores_of(config, run.holder, run.truth)
    assert scores["attribution", "keyholder"] > 0.95
    assert scores["attribution", "baseline"] == pytest.approx(1 / 5, abs=0.03)


def blinded_by_hand(updates, *, signs=True):
    random, names = np.random.default_rng(100), list("abcde")
    stretch = 64 ** random.random(updates.shape[1]) * random.choice([-1 if signs else 1, 1], updates.shape[1])
    values = random.permuted(updates, axis=0) * stretch + 1e3 * random.normal(size=updates.shape[1])
    seen = HolderView(
        dict(zip(names, np.linalg.norm(updates, axis=1), strict=True)), members=names, blinded=[values]
    )
    truth = GroundTruth({name: {1: update} for name, update in zip(names, updates, strict=True)}, {}, {})
    return scores_of(config_of("median", 5), {1: seen}, truth)


def test_values_of_alike_clients_cannot_be_attributed_and_an_outliers_can():
    updates = np.random.default_rng(101).normal(size=(5, 2000))
    alike, outlier = blinded_by_hand(updates), blinded_by_hand(updates * [[30], [1], [1], [1], [1]])
    assert alike["attribution", "keyholder"] == pytest.approx(1 / 5, abs=0.02)
    # Nearly all of the outlier's values, and a quarter of the others'.
    assert outlier["attribution", "keyholder"] == pytest.approx(2 / 5, abs=0.04)


def test_only_the_random_sign_hides_the_direction_of_an_outliers_update():
    updates = np.random.default_rng(101).normal(size=(5, 2000)) * [[30], [1], [1], [1], [1]]
    assert blinded_by_hand(updates)["update_estimation", "keyholder"] == pytest.approx(0, abs=0.1)
    assert blinded_by_hand(updates, signs=False)["update_estimation", "keyholder"] > 0.5


def test_a_stretch_of_up_to_64_does_not_hide_spreads_that_differ_by_far_more():
    random = np.random.default_rng(102)
    scores = blinded_by_hand(random.normal(size=(5, 2000)) * 1e6 ** random.random(2000))
    assert scores["spread", "keyholder"] > 0.9
    assert scores["spread", "baseline"] == pytest.approx(0, abs=0.1)
