"""Builds the configured model, and refuses one that cannot be federated."""

import math

import torch
from torch import nn

from fedveil_core.config.plugins import load_plugin
from fedveil_core.config.schema import ModelConfig
from fedveil_core.data.rows import Task
from fedveil_core.errors import InputError, as_input_error
from fedveil_core.models.cnn import groupnorm_cnn
from fedveil_core.models.dense import Quadratic
from fedveil_core.models.devices import seeded_torch
from fedveil_core.models.network import Network
from fedveil_core.models.relu_cnn import ReluCnn


def build_network(model: ModelConfig, task: Task, *, seed: int, generator: bool) -> Network:
    """Every party that has the same `seed` builds the same initial model."""
    features = math.prod(task.input_shape)
    with seeded_torch(torch.device("cpu"), seed):
        predictor = _predictor(model, task)
        _check_predictor(predictor, task, model.name)
        shifts = Quadratic(features + task.classes, model.hidden, features) if generator else None
    return Network(task, predictor, shifts)


def _predictor(model: ModelConfig, task: Task) -> nn.Module:
    name, features = model.name, math.prod(task.input_shape)
    if name == "quadratic":
        return Quadratic(features, model.hidden, task.classes)
    if name == "mlp":
        first, second = nn.Linear(features, model.hidden), nn.Linear(model.hidden, task.classes)
        return nn.Sequential(nn.Flatten(), first, nn.ReLU(), second)
    if name in ("relu-cnn", "groupnorm-cnn"):
        if len(task.input_shape) != 3:
            raise InputError(
                f'model.name = "{name}" needs images: use digits, mnist or cifar10 with '
                'data.features = "raw", or model.name = "mlp".'
            )
        if name == "relu-cnn":
            return ReluCnn(task.input_shape, task.classes)
        return groupnorm_cnn(task.input_shape[0], task.classes)
    factory = load_plugin(name, "model.name")
    with as_input_error(f'model.name = "{name}": factory(input_shape, classes) failed'):
        module = factory(task.input_shape, task.classes)
    if not isinstance(module, nn.Module) or not any(p.requires_grad for p in module.parameters()):
        raise InputError(f'model.name = "{name}" must return a torch.nn.Module with trainable parameters.')
    return module


@torch.no_grad()
def _check_predictor(predictor: nn.Module, task: Task, name: str) -> None:
    # Opacus's validator passes frozen and affine=False BatchNorm, which still learn from private rows.
    for path, layer in predictor.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) or getattr(layer, "track_running_stats", False):
            raise InputError(
                f'model.name = "{name}": layer "{path}" is a {type(layer).__name__}, whose statistics mix '
                "private rows and are neither aggregated nor protected. Replace it with torch.nn.GroupNorm."
            )
    batch = (2, *task.input_shape)
    with as_input_error(f'model.name = "{name}" fails on a batch of shape {batch}'):
        shape = tuple(predictor.eval()(torch.zeros(batch)).shape)
    if shape != (2, task.classes):
        raise InputError(f'model.name = "{name}" must give logits of shape {(2, task.classes)}, not {shape}.')
