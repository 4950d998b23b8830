"""The attacks on the plane numbers and distances of real encrypted runs."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from fedveil._run.runner import experiment
from fedveil_bench.audit.attacks.class_shares import class_shares, dissimilarity
from fedveil_bench.audit.attacks.likeness import holder_dissimilarity
from fedveil_bench.audit.attacks.shadows import ShadowClients, replay_planes
from fedveil_bench.audit.attacks.updates import mean_updates, with_inner_products
from fedveil_bench.audit.recording import record
from fedveil_bench.audit.scoring import compare_clients
from fedveil_bench.audit.settings import audit_config, protected
from fedveil_bench.audit.studies.rule_inputs import RuleInputsStudy
from fedveil_bench.audit.views import HolderView
from fedveil_core.data.scenario import load_scenario

KEYS = {"seed": 100, "rounds": 1, "participation": 1.0, "data.features": "pca", "data.components": 6}
RUNS = {
    "distances": {"aggregation.rule": "multi-krum", "clients": 6},
    "planes": {
        "aggregation.rule": "fbs",
        "clients": 3,
        "model.generator": False,
        "planes.evaluation": "exact",
        "data.validation_rows": 128,
    },
    "first-order": {
        "aggregation.rule": "fbs",
        "clients": 4,
        "rounds": 2,
        "model": {"name": "mlp", "hidden": 16, "generator": True},
        "data.validation_rows": 128,
    },
}
_runs = {}


def run_of(name):
    """A run whose clients each hold one digit alone: 0, 1, 2, 0, 1, 2."""
    if name not in _runs:
        config = protected(audit_config(None, KEYS | RUNS[name]), "ckks")
        digits = load_scenario(config)
        clients = {
            client: digits.train.take(np.flatnonzero(digits.train.y == index % 3)[index // 3 :: 2])
            for index, client in enumerate(digits.clients)
        }
        _runs[name] = record(experiment, config, replace(digits, clients=clients))
    return _runs[name]


def true_updates(run, number=1):
    return np.array([run.truth.updates[name][number] for name in run.server.rule_inputs[number].clients])


def test_the_recorded_distances_are_those_between_the_true_updates():
    run = run_of("distances")
    inputs, updates = run.server.rule_inputs[1], true_updates(run)
    np.testing.assert_allclose(inputs.squared_distances, cdist(updates, updates, "sqeuclidean"), atol=1e-3)
    assert inputs.planes is None
    assert not run.baseline.rule_inputs


def test_distances_give_each_updates_product_with_the_aggregate():
    run = run_of("distances")
    (mixture,) = run.server.mixtures
    found = run.server.rule_inputs[1].products_with(mixture)
    np.testing.assert_allclose(found, true_updates(run) @ mixture.value, atol=1e-3)


def test_distances_show_which_clients_hold_the_same_digit():
    view = run_of("distances").server
    no_idea = dict.fromkeys(sorted(view.samples), np.zeros(10))
    scores = dissimilarity(view, no_idea) + np.diag(np.full(6, np.inf))
    assert scores.argmin(axis=1).tolist() == [3, 4, 5, 0, 1, 2]


def test_a_shadows_plane_numbers_are_what_the_key_holder_releases_for_the_same_update():
    run = run_of("planes")
    twin = replay_planes(run.server.setup, run.server.mixtures[0], true_updates(run))
    np.testing.assert_allclose(run.server.rule_inputs[1].planes, twin, rtol=1e-2, atol=1e-2)
    np.testing.assert_allclose(list(run.holder[1].planes.values()), twin, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("number", [1, 2])
def test_to_first_order_the_server_has_each_product_and_distance_and_the_holder_no_product(number):
    run = run_of("first-order")
    inputs = run.server.rule_inputs[number]
    # The plane coordinates, the correction and its buckets, the generator's progress, and
    # from the second round the model's course.
    assert inputs.products.shape[1] == 4 + 1 + 8 + 1 + (number > 1)
    updates = true_updates(run, number)
    np.testing.assert_allclose(inputs.inner_products(), updates @ updates.T, atol=1e-4)
    np.testing.assert_allclose(inputs.products, updates @ inputs.vectors.T, atol=1e-4)
    assert inputs.planes is None and not run.holder[number].planes


def test_true_angles_bring_estimates_nearer_and_keep_their_products_with_the_vectors():
    random = np.random.default_rng(0)
    true, vectors = random.normal(size=(6, 2)) @ random.normal(size=(2, 50)), np.eye(3, 50)
    rough = true + random.normal(size=true.shape) * (np.arange(50) >= 3)
    fitted = with_inner_products(rough, true @ true.T, vectors)
    np.testing.assert_allclose(fitted[:, :3], true[:, :3], atol=1e-6)
    np.testing.assert_allclose(fitted @ fitted.T, true @ true.T, atol=1e-6)
    assert np.linalg.norm(fitted - true) < np.linalg.norm(rough - true)


def test_an_estimate_agrees_with_the_true_update_along_the_rules_vectors(monkeypatch):
    monkeypatch.setattr("fedveil_bench.audit.attacks.updates.SHADOWS", 4)
    run = run_of("first-order")
    estimates = mean_updates(replace(run.server, mixtures=run.server.mixtures[:1]))
    for name, updates in run.truth.updates.items():
        misses = run.server.rule_inputs[1].vectors @ (estimates[name] - updates[1])
        np.testing.assert_allclose(misses, 0, atol=1e-4)


@pytest.mark.parametrize("planes", [True, False])
def test_the_holder_pairs_clients_by_their_planes_or_else_by_norms_and_weights(planes):
    view = HolderView({"a": 1.0, "b": 1.1, "c": 3.0}, weights={"a": 10, "b": 12, "c": 40})
    if planes:
        view.planes = {"a": np.array([5.0, 0.0]), "b": np.array([0.0, 9.0]), "c": np.array([4.0, 1.0])}
    assert holder_dissimilarity([view], "abc")[0, 1:].argmin() == planes


def test_plane_numbers_alone_tell_the_server_of_each_clients_classes_and_update():
    run = run_of("planes")
    # With the same norm and weight for all, only the plane numbers tell the clients apart.
    (mixture,) = run.server.mixtures
    equal, norms = dict.fromkeys(mixture.weights, 1 / 3), dict.fromkeys(mixture.weights, 1.0)
    mixture = replace(mixture, weights=equal, generator_weights=equal, norms=norms)
    server = replace(run.server, mixtures=[mixture])
    shares, shadows = dict(zip(sorted(server.samples), np.eye(10), strict=False)), ShadowClients(server, 128)

    def scores(view):
        guesses = (class_shares(view, shadows), shares), (mean_updates(view), run.truth.mean_updates())
        return [compare_clients(guess, truth, centred=True)["value"] for guess, truth in guesses]

    assert min(scores(server)) > 0.4
    assert scores(replace(server, rule_inputs={})) == pytest.approx([0, 0], abs=0.1)


def test_under_dp_the_server_filters_out_noise_and_so_learns_most_without_encryption():
    study = RuleInputsStudy(audit_config(None, {"seed": 100}), experiment)
    scores = study.measure("first-order+dp-sgd")["update_estimation"]
    # Unfiltered, the updates in the clear score about 0.36, and the estimates under encryption 0.47.
    assert scores["plaintext"]["value"] > scores["server"]["value"] > 0.55
