import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from fedveil_bench.networks import initial_network
from fedveil_core.config import build_config
from fedveil_core.data.rows import Task
from fedveil_core.errors import InputError
from fedveil_core.models.building import training_device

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
def test_any_batch_norm_is_refused_with_the_fix(monkeypatch, layer):
    with pytest.raises(InputError, match="GroupNorm"):
        custom(monkeypatch, layer, nn.Linear(4, 3))


def test_a_model_of_the_wrong_shape_is_refused(monkeypatch):
    with pytest.raises(InputError, match=r"shape \(2, 3\), not \(2, 7\)"):
        custom(monkeypatch, nn.Linear(4, 7))


def test_frozen_parameters_are_not_exchanged(monkeypatch):
    assert custom(monkeypatch, nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 3)).size == 15


def test_auto_takes_a_gpu_where_there_is_one(monkeypatch):
    for available, expected in ((True, "cuda"), (False, "cpu")):
        monkeypatch.setattr(torch.cuda, "is_available", lambda available=available: available)
        assert training_device("auto").type == expected
    with pytest.raises(InputError, match="no such device"):
        training_device("cuda:99")
