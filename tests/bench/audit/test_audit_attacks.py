import ast
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from fedveil._run.runner import experiment
from fedveil_bench.audit import attacks
from fedveil_bench.audit.attacks.membership import membership_scores, row_gradients
from fedveil_bench.audit.attacks.reconstruction import Reconstructor
from fedveil_bench.audit.attacks.shadows import ShadowClients
from fedveil_bench.audit.attacks.unmixing import unmix
from fedveil_bench.audit.attacks.updates import mean_updates
from fedveil_bench.audit.recording import record, setup_of
from fedveil_bench.audit.scoring import area_under_curve, cosine
from fedveil_bench.audit.settings import audit_config, protected
from fedveil_bench.audit.views import Mixture, View
from fedveil_bench.networks import initial_network
from fedveil_core.config import build_config
from fedveil_core.data.scenario import load_scenario

CONFIG = audit_config(None, {"seed": 100, "data.features": "raw", "data.partition": "iid"})


@pytest.fixture(scope="module")
def digits():
    return load_scenario(CONFIG)


def gradient(network, rows):
    loss = torch.nn.functional.cross_entropy(network.predictor(torch.tensor(rows.x)), torch.tensor(rows.y))
    return torch.cat(
        [part.flatten() for part in torch.autograd.grad(loss, network.predictor_parameters)]
    ).numpy()


def test_attacks_import_nothing_that_holds_the_truth_or_the_config():
    allowed = ("fedveil_bench.audit.views", "fedveil_bench.audit.attacks")
    for path in Path(attacks.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.module.startswith("fedveil_bench") or node.module.startswith(allowed)
                assert "keyholder" not in node.module
                assert "scenario" not in node.module
                assert "Config" not in [alias.name for alias in node.names]


@pytest.mark.parametrize("count", [1, 4, 8])
def test_a_sum_of_single_record_gradients_is_separated_into_its_records(digits, count):
    network, rows = initial_network(CONFIG, digits.task), digits.train.take(np.arange(count))
    step = -gradient(network, rows).astype(float)
    found, labels = unmix(network.vector(), step, network.tensor_sizes, count)
    distances = cdist(rows.x.reshape(count, -1), found)
    assert distances.min(axis=1).max() < 0.1
    assert labels[distances.argmin(axis=1)].tolist() == rows.y.tolist()


def test_a_sum_of_more_records_than_expected_is_not_passed_off_as_solved(digits):
    network = initial_network(CONFIG, digits.task)
    step = -gradient(network, digits.train.take(np.arange(40))).astype(float)
    assert unmix(network.vector(), step, network.tensor_sizes, 4) is None


def test_a_noisy_update_still_tells_something_about_its_record(digits):
    config = build_config(CONFIG.model_dump(), {"dp.sigma": 0.1, "model.generator": False})
    network, random = initial_network(config, digits.task), np.random.default_rng(100)
    attack = Reconstructor(View(setup_of(config, digits), []))
    centre, cosines = digits.validation.x.mean(axis=0).ravel(), []
    for row in range(10):
        own = digits.train.take(np.array([row]))
        exact = gradient(network, own)
        step = -0.2 * (exact / np.linalg.norm(exact) + 0.1 * random.normal(size=len(exact)))
        guess = attack.guess(Mixture(1, network.vector(), step, {"a": 1.0}, {"a": 1.0}, 1))
        cosines.append(cosine(guess["a"] - centre, own.x.ravel() - centre))
    assert np.mean(cosines) > 0.6


@pytest.mark.parametrize("model", ["quadratic", "groupnorm-cnn"])
def test_row_gradients_equal_autograd_on_each_row(digits, model):
    network = initial_network(build_config({"model.name": model}), digits.task)
    rows, columns = digits.train.take(np.arange(3)), np.arange(0, network.predictor_size, 7)
    found, norms = row_gradients(network, network.vector(), rows, columns)
    expected = np.array([gradient(network, rows.take(np.array([row]))) for row in range(3)])
    np.testing.assert_allclose(found, expected[:, columns], atol=1e-4)
    np.testing.assert_allclose(norms, np.linalg.norm(expected, axis=1), rtol=1e-4)


def test_membership_finds_members_and_cannot_tell_two_sets_of_strangers_apart(digits):
    config = protected(CONFIG, "none", {"rounds": 4})
    trained = {name: rows.take(np.arange(30)) for name, rows in digits.clients.items()}
    view = record(experiment, config, replace(digits, clients=trained)).server

    def area(start):
        candidates = {name: rows.take(np.arange(start, start + 60)) for name, rows in digits.clients.items()}
        return area_under_curve([np.split(s, 2) for s in membership_scores(view, candidates).values()])[
            "value"
        ]

    assert area(0) > 0.9
    assert area(30) == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize(("varying", "least", "most"), [(True, 0.99, 1.0), (False, -0.1, 0.1)])
def test_steady_updates_are_separated_if_and_only_if_the_weights_vary(digits, varying, least, most):
    random, network = np.random.default_rng(100), initial_network(CONFIG, digits.task)
    updates, mixtures = random.normal(size=(3, network.size)), []
    for number in range(1, 9):
        shares = random.dirichlet(np.ones(3)) if varying else np.full(3, 1 / 3)
        weights = dict(zip("abc", shares, strict=True))
        mixtures.append(Mixture(number, network.vector(), shares @ updates, weights, weights, 3))
    found = mean_updates(View(setup_of(CONFIG, digits), mixtures))
    assert least <= cosine(found["a"] - found["b"], updates[0] - updates[1]) <= most


def test_shadow_clients_add_the_runs_dp_noise(digits):
    setup = setup_of(protected(CONFIG, "dp-sgd", {"dp.sigma": 50.0, "dp.sample_rate": 1.0}), digits)
    mixture = Mixture(1, setup.network.vector(), np.zeros(setup.network.size), {"a": 1.0}, {"a": 1.0}, 1)
    updates = ShadowClients(View(setup, [mixture], {"a": 20}), 2).updates(mixture)
    # Each step adds noise of σ × clip to a sum over 20 rows, which drowns their gradients.
    expected = setup.training.learning_rate * 50 * setup.dp.clip / 20 * np.sqrt(setup.training.steps)
    assert updates.std() == pytest.approx(expected, rel=0.05)


def test_shadow_clients_train_under_dp_with_balanced_class_weights(digits):
    setup = setup_of(protected(CONFIG, "dp-sgd", {"training.class_weights": "balanced"}), digits)
    mixture = Mixture.single(1, setup.network.vector(), np.zeros(setup.network.size), "a")
    assert ShadowClients(View(setup, [mixture], {"a": 20}), 1).updates(mixture).any()
