"""Clipped per-row gradients: what they equal, and how far one row can move them."""

import numpy as np
import pytest
import torch
from torch import nn

from fedveil_bench.networks import initial_network
from fedveil_client.classification.dp.opacus_gradients import by_opacus
from fedveil_client.classification.dp.quadratic_gradients import QuadraticGradients
from fedveil_client.classification.dp.torch_gradients import TorchGradients
from fedveil_core.classification.classifier import Classifier
from fedveil_core.config import build_config
from fedveil_core.data.rows import Task

CASES = [
    (QuadraticGradients, "quadratic", (6,)),
    (TorchGradients, "quadratic", (6,)),
    (TorchGradients, "mlp", (6,)),
    (TorchGradients, "groupnorm-cnn", (1, 8, 8)),
    # In colour, its activations have their channels last.
    (TorchGradients, "relu-cnn", (3, 8, 8)),
]
every_model = pytest.mark.parametrize(("engine", "name", "shape"), CASES)


def problem(name, shape, *, rows=7, generator=True):
    network = initial_network(build_config({"model": {"name": name, "generator": generator}}), Task(shape, 3))
    random = np.random.default_rng(1)
    labels = random.integers(3, size=rows)
    return network, random.normal(size=(rows, *shape)).astype(np.float32), labels, (labels + 1) % 3


def one_row_at_a_time(network, x, labels, targets, *, norms):
    total = []
    for row in zip(x, labels, targets, strict=True):
        one, label, target = (network.tensor(np.asarray(part)[None]) for part in row)
        losses = [(nn.functional.cross_entropy(network.predictor(one), label), network.predictor_parameters)]
        if network.generator is not None:
            shift = network.shift(one, target)
            validity = nn.functional.cross_entropy(network.predictor(one + shift), target)
            losses.append((validity + 0.5 * shift.abs().mean(), network.generator_parameters))
        flat = [torch.cat([g.flatten() for g in torch.autograd.grad(*loss)]).numpy() for loss in losses]
        clipped = [g * min(1, norm / np.linalg.norm(g)) for g, norm in zip(flat, norms, strict=False)]
        total.append(np.concatenate(clipped))
    return np.sum(total, axis=0)


@every_model
@pytest.mark.parametrize("clip", [0.1, 2.0, 1e4])
@pytest.mark.parametrize("generator", [True, False])
def test_the_sum_equals_autograd_on_one_row_at_a_time(engine, name, shape, clip, generator):
    network, *batch = problem(name, shape, generator=generator)
    norms = [clip * 0.75**0.5, clip * 0.5] if generator else [clip]
    expected = one_row_at_a_time(network, *batch, norms=norms)
    found = engine(network, clip=clip, closeness=0.5)(network.vector(), *batch)
    assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)


@every_model
def test_one_row_moves_the_joint_step_by_at_most_the_clip_norm_and_can_reach_it(engine, name, shape):
    network, x, labels, targets = problem(name, shape)
    gradients, model = engine(network, clip=0.01, closeness=0.5), network.vector()
    without = gradients(model, x[1:], labels[1:], targets[1:])
    moves, row = [], x[0].copy()
    for scale in (0, 1, -3, 100, 1e4, 1e9, 1e15, 1e30):
        x[0] = scale * row
        moves.append(np.linalg.norm(gradients(model, x, labels, targets) - without))
    assert np.max(moves) == pytest.approx(0.01, rel=1e-4)


@every_model
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_that_is_not_finite_adds_nothing_and_spares_the_others(engine, name, shape, bad):
    network, x, labels, targets = problem(name, shape)
    gradients, model = engine(network, clip=1.0, closeness=0.5), network.vector()
    x[0].flat[2] = bad
    expected = gradients(model, x[1:], labels[1:], targets[1:])
    np.testing.assert_allclose(gradients(model, x, labels, targets), expected, atol=1e-5)


@every_model
def test_an_empty_batch_sums_to_zero(engine, name, shape):
    network, *batch = problem(name, shape, rows=0)
    total = engine(network, clip=1.0, closeness=0.5)(network.vector(), *batch)
    np.testing.assert_array_equal(total, np.zeros(network.size))


@every_model
def test_the_generator_has_no_effect_on_the_predictors_gradient(engine, name, shape):
    network, *batch = problem(name, shape)
    gradients, model, split = (
        engine(network, clip=1.0, closeness=0.5),
        network.vector(),
        network.predictor_size,
    )
    other = np.concatenate([model[:split], 5 * model[split:]])
    np.testing.assert_array_equal(gradients(model, *batch)[:split], gradients(other, *batch)[:split])


def test_both_engines_agree_on_a_batch_that_they_take_in_several_pieces():
    network, *batch = problem("quadratic", (6,), rows=2100)
    fast, opacus = (
        engine(network, clip=1.0, closeness=0.5)(network.vector(), *batch)
        for engine in (QuadraticGradients, TorchGradients)
    )
    assert np.linalg.norm(fast - opacus) < 1e-4 * np.linalg.norm(opacus)


@every_model
def test_a_class_weight_multiplies_the_clipped_gradient(engine, name, shape):
    network, x, labels, targets = problem(name, shape)
    weights, norms = (0.5, 0.0, 4.0), [0.1 * 0.75**0.5, 0.05]
    expected = sum(
        weights[label] * one_row_at_a_time(network, [row], [label], [target], norms=norms)
        for row, label, target in zip(x, labels, targets, strict=True)
    )
    gradients = engine(network, clip=0.1, closeness=0.5, class_weights=weights)
    found = gradients(network.vector(), x, labels, targets)
    assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["mlp", "relu-cnn", "groupnorm-cnn"])
def test_the_built_in_models_pass_the_trial_of_opacus(name):
    network, *_ = problem(name, (3, 8, 8))
    assert [part.method for part in TorchGradients(network, clip=1.0, closeness=0.5).parts] == [by_opacus] * 2


def test_dropout_and_in_place_activations_are_accepted():
    _, *batch = problem("mlp", (6,), rows=1)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(6, 16), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(16, 3))
        network = Classifier(Task((6,), 3), layers, None)
        total = TorchGradients(network, clip=0.01, closeness=0.5)(network.vector(), *batch)
    assert np.linalg.norm(total) == pytest.approx(0.01, rel=1e-4)


@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 28, 28), (3, 32, 32), (2, 3, 5)])
def test_the_cnn_trains_on_any_image_size_and_on_blank_images(shape):
    network, x, labels, targets = problem("groupnorm-cnn", shape, rows=1)
    total = TorchGradients(network, clip=1e-3, closeness=0.5)(network.vector(), 0 * x, labels, targets)
    assert np.linalg.norm(total) == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.parametrize(("engine", "name"), [(QuadraticGradients, "quadratic"), (TorchGradients, "mlp")])
def test_one_row_moves_the_sum_by_the_clip_norm_under_weights_that_amplify_rounding(engine, name):
    network, half, labels, targets = problem(name, (64,), rows=400, generator=False)
    random, model, x = np.random.default_rng(0), network.vector(), np.tile(half[:, :32], 2)
    # The first layer's true output is its bias, and what it computes is mostly rounding error.
    huge = 1e7 * random.normal(size=(network.tensor_sizes[1], 32))
    model[: 2 * huge.size] = np.hstack([huge, -huge]).ravel()
    gradients = engine(network, clip=1.0, closeness=0.5, batch=40)
    for count in range(1, 70):
        drawn = np.sort(random.choice(400, count, replace=False))
        one, other = (gradients(model, x[at], labels[at], targets[at], at) for at in (drawn, drawn[1:]))
        assert np.linalg.norm(one - other) < 1 + 1e-4
