import numpy as np
import pytest

from fedveil_bench.networks import initial_network
from fedveil_client.classification.quadratic import is_quadratic
from fedveil_client.classification.trainer import ClassTrainer
from fedveil_client.training.local import inverted_loss, mean_loss
from fedveil_core.config import build_config
from fedveil_core.data.rows import Rows, Task


def blobs(task, count=90):
    random = np.random.default_rng(0)
    y = np.arange(count) % task.classes
    centres = random.normal(size=(task.classes, *task.input_shape))
    return Rows((centres[y] + 0.3 * random.normal(size=centres[y].shape)).astype(np.float32), y)


def trainer_for(task, settings, **losses):
    config = build_config(settings)
    network = initial_network(config, task)
    return network, ClassTrainer(network, blobs(task), config.training, seed=1, name="a", **losses)


def unrecognised(loss):
    return lambda logits, labels: loss(logits, labels)


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (Task((5,), 2), {}),
        (Task((7,), 3), {"training.clip": 0.05, "model.hidden": 3}),
        (Task((1, 4, 3), 10), {"training.batch_size": 500}),
        (Task((1,), 2), {"model.generator": False, "training.batch_size": 1}),
    ],
)
@pytest.mark.parametrize(
    ("predictor", "validity"),
    [(mean_loss, mean_loss), (inverted_loss, inverted_loss)],
)
def test_closed_form_gradients_agree_with_autograd(task, settings, predictor, validity):
    network, closed = trainer_for(task, settings, objective=predictor, validity=validity)
    _, automatic = trainer_for(task, settings, objective=unrecognised(predictor), validity=validity)
    model = network.vector()
    expected = automatic.update(model, 3)
    assert is_quadratic(network)
    assert np.linalg.norm(expected) > 0.01
    np.testing.assert_allclose(closed.update(model, 3), expected, atol=1e-5)


def test_a_quadratic_network_with_a_frozen_layer_trains_as_under_autograd():
    def update(objective):
        network, trainer = trainer_for(Task((5,), 2), {"model.generator": False}, objective=objective)
        network.predictor.first.requires_grad_(False)
        return trainer.update(network.vector(), 1)

    np.testing.assert_allclose(update(mean_loss), update(unrecognised(mean_loss)), atol=1e-5)


@pytest.mark.parametrize("name", ["quadratic", "mlp"])
def test_training_learns_the_classes_and_valid_counterfactuals(name):
    task = Task((6,), 3)
    network, trainer = trainer_for(task, {"model.name": name, "model.generator": True, "training.steps": 100})
    model, rows = network.vector(), blobs(task)
    network.load_vector(model + trainer.update(model, 1))
    targets = (rows.y + 1) % 3
    assert network.accuracy(rows) > 0.95
    assert network.accuracy(Rows(rows.x + network.shifts(rows.x, targets), targets)) > 0.9


@pytest.mark.parametrize("name", ["quadratic", "mlp"])
def test_a_replayed_round_gives_the_same_update_and_leaves_the_model_alone(name):
    network, trainer = trainer_for(Task((5,), 2), {"model.name": name})
    model = network.vector()
    kept = model.copy()
    first, second = trainer.update(model, 1), trainer.update(model, 2)
    np.testing.assert_array_equal(trainer.update(model, 1), first)
    np.testing.assert_array_equal(model, kept)
    assert not np.allclose(first, second)
