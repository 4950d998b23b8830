import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from fedveil_bench.networks import initial_network
from fedveil_client.dp.checks import require_separate_rows
from fedveil_core.config import build_config
from fedveil_core.data.rows import Task
from fedveil_core.errors import InputError
from fedveil_core.models.cnn import pool_by_matrices
from fedveil_core.models.devices import training_device

TASK = Task((4,), 3)


def custom(monkeypatch, *layers):
    monkeypatch.setitem(
        sys.modules, "mine", SimpleNamespace(make=lambda shape, classes: nn.Sequential(*layers))
    )
    return initial_network(build_config({"model.name": "mine:make"}), TASK)


def test_the_quadratic_predictor_is_the_stated_polynomial():
    network = initial_network(build_config({"model.hidden": 5}), TASK)
    w1, b1, w2, b2, _ = np.split(network.vector(), np.cumsum([20, 5, 15, 3]))
    x = np.random.default_rng(0).normal(size=(6, 4))
    z = x @ w1.reshape(5, 4).T + b1
    assert network.logits(x) == pytest.approx((z + z**2 / 4) @ w2.reshape(3, 5).T + b2, abs=1e-5)


def test_the_seed_alone_decides_the_initial_model():
    first, same, other = (initial_network(build_config({"seed": seed}), TASK).vector() for seed in (1, 1, 2))
    assert (first == same).all() and (first != other).any()


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm1d(4),
        nn.BatchNorm1d(4, affine=False),
        nn.BatchNorm1d(4).requires_grad_(False),
        nn.BatchNorm1d(4, track_running_stats=False),
        nn.InstanceNorm1d(4, track_running_stats=True),
    ],
)
def test_any_batch_norm_is_refused_for_dp_sgd_with_the_fix(monkeypatch, layer):
    network = custom(
        monkeypatch, nn.Linear(4, 8), nn.Unflatten(1, (4, 2)), layer, nn.Flatten(), nn.Linear(8, 3)
    )
    with pytest.raises(InputError, match="GroupNorm"):
        require_separate_rows(network)


def test_a_model_of_the_wrong_shape_is_refused(monkeypatch):
    with pytest.raises(InputError, match=r"shape \(2, 3\), not \(2, 7\)"):
        custom(monkeypatch, nn.Linear(4, 7))


def test_auto_takes_a_gpu_where_there_is_one(monkeypatch):
    for available, expected in ((True, "cuda"), (False, "cpu")):
        monkeypatch.setattr(torch.cuda, "is_available", lambda available=available: available)
        assert training_device("auto").type == expected
    with pytest.raises(InputError, match="no such device"):
        training_device("cuda:99")


def test_a_gpu_that_is_counted_but_unusable_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert training_device("auto").type == "cpu"
    with pytest.raises(InputError, match="no such device"):
        training_device("cuda")


@pytest.mark.parametrize("sides", [(7, 14), (4, 32), (1, 3), (5, 2)])
def test_the_pooling_for_mps_is_adaptive_average_pooling(sides):
    x = torch.arange(6.0 * sides[0] * sides[1]).sin().view(2, 3, *sides)
    assert torch.allclose(pool_by_matrices(x), nn.functional.adaptive_avg_pool2d(x, 4), atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "size"), [((3, 32, 32), 34_058), ((1, 8, 8), 24_170), ((1, 5, 28), 26_090)]
)
def test_the_relu_cnn_takes_images_of_any_size(shape, size):
    network = initial_network(build_config({"model.name": "relu-cnn"}), Task(shape, 10))
    assert (network.size, network.logits(np.ones((3, *shape))).shape) == (size, (3, 10))
