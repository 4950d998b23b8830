"""The search for triggers and the unlearning, on a model whose backdoor is known."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from fedveil_core.config.schema import ModelConfig
from fedveil_core.data.rows import Rows, Task
from fedveil_core.errors import InputError
from fedveil_core.models.building import build_network
from fedveil_server.classification.repair.backdoors import Repair, repair
from fedveil_server.classification.repair.inputs import require_repairable

SHAPE, CLASSES, TARGET = (1, 10, 10), 4, 2
PATCH = np.s_[..., 2:4, 6:8]


def images(seed, count):
    """Each class is a pattern over the whole image, with pixels from 0 to 255."""
    patterns = np.random.default_rng(0).choice([-1, 1], (CLASSES, *SHAPE))
    y = np.arange(count) % CLASSES
    x = 100 + 30 * patterns[y] + 25 * np.random.default_rng(seed).normal(size=(count, *SHAPE))
    x[:, 0, 0, :2] = 0, 255
    return Rows(x.clip(0, 255).astype(np.float32), y)


def patched(rows):
    x = rows.x[rows.y != TARGET].copy()
    x[PATCH] = 255
    return Rows(x, np.full(len(x), TARGET))


class Standardise(nn.Module):
    def forward(self, x):
        return (x.flatten(1) - 100) / 30


def network_of(module, dtype="float32"):
    return build_network(ModelConfig(), Task(SHAPE, CLASSES, dtype), seed=0, generator=False, given=module)


def trained(*parts):
    torch.manual_seed(0)
    module = nn.Sequential(Standardise(), nn.Linear(100, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))
    x, y = (torch.tensor(np.concatenate(each)) for each in zip(*((p.x, p.y) for p in parts), strict=True))
    optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)
    for batch in torch.randint(len(y), (200, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(x[batch]), y[batch]).backward()
        optimizer.step()
    return network_of(module)


@pytest.fixture
def short(monkeypatch):
    monkeypatch.setattr("fedveil_server.classification.repair.unlearning._STEPS", 50)
    monkeypatch.setattr("fedveil_server.classification.repair.search._VARIANT_STEPS", 5)


VALIDATION, TEST = images(1, 120), images(2, 1000)


def test_a_planted_patch_is_found_where_it_lies_and_unlearned():
    network = trained(images(3, 1000), patched(images(4, 400)))
    before, buffers = network.accuracy(TEST), copy.deepcopy(dict(network.named_buffers()))
    unrepaired = copy.deepcopy(network)
    assert network.accuracy(patched(TEST)) > 0.95

    found = repair(network, VALIDATION, seed=0).findings[0]
    assert (found.trigger.target, found.trigger.kind, found.stands_out) == (TARGET, "patch", True)
    assert found.mask[PATCH].sum() > 0.7 * found.mask.sum()
    triggered = (1 - found.mask) * TEST.x[TEST.y != TARGET] + found.shift
    success = unrepaired.accuracy(Rows(triggered, patched(TEST).y))
    assert success == pytest.approx(found.success_before, abs=0.15)
    assert network.accuracy(patched(TEST)) < 0.15
    assert network.accuracy(TEST) > before - 0.02
    torch.testing.assert_close(dict(network.named_buffers()), buffers)


def test_a_clean_model_keeps_its_accuracy_and_no_class_is_suspected():
    network = trained(images(3, 1000))
    before = network.accuracy(TEST)
    assert not any(each.stands_out for each in repair(network, VALIDATION, seed=0).findings)
    assert network.accuracy(TEST) > before - 0.01


def test_a_model_that_no_small_change_sways_is_left_as_it_is():
    module = nn.Sequential(Standardise(), nn.Linear(100, CLASSES))
    nn.init.zeros_(module[1].weight)
    network = network_of(module)
    before = network.vector()
    assert repair(network, VALIDATION, seed=0) == Repair([], changed=False)
    np.testing.assert_array_equal(network.vector(), before)


def threshold_model():
    """A table of one feature, which is over 1 in class 1. To ignore that feature is to lose the model."""
    module = nn.Linear(1, 2)
    module.load_state_dict({"weight": torch.tensor([[-9.0], [9.0]]), "bias": torch.tensor([9.0, -9.0])})
    return build_network(ModelConfig(), Task((1,), 2), seed=0, generator=False, given=module)


def around_threshold(low, high):
    x = np.linspace(low, high, 200, dtype=np.float32)
    return Rows(x[:, None], (x > 1).astype(int))


def test_unlearning_that_costs_accuracy_is_taken_back(short, monkeypatch):
    monkeypatch.setattr("fedveil_server.classification.repair.unlearning._WEIGHTS", (10.0,))
    network = threshold_model()
    before, outcome = network.vector(), repair(network, around_threshold(0.7, 3), seed=0)
    assert outcome.findings and not outcome.changed
    np.testing.assert_array_equal(network.vector(), before)


def test_the_common_class_beside_a_rare_one_is_not_suspected(short):
    findings = repair(threshold_model(), around_threshold(0.95, 1.7), seed=0).findings
    assert findings[0].ratio < 0.3 and not findings[0].stands_out


def test_half_precision_frozen_layers_and_missing_values_give_a_finite_model(short):
    module = trained(images(3, 200), patched(images(4, 100))).predictor.to(torch.bfloat16)
    module[1].requires_grad_(False)
    module.register_forward_pre_hook(lambda _, given: given[0].nan_to_num_(100.0))
    network, x = network_of(module, "bfloat16"), VALIDATION.x.copy()
    x[:5, 0, 5, 5] = np.nan
    assert repair(network, Rows(x, VALIDATION.y), seed=0).changed
    assert np.isfinite(network.vector()).all()
    assert torch.equal(network.predictor[1].weight, module[1].weight)
    assert not torch.equal(network.predictor[4].weight, module[4].weight)


@pytest.mark.parametrize(
    ("dtype", "prepare", "message"),
    [("int64", torch.Tensor.float, "these are int64"), ("float32", torch.Tensor.detach, "none reaches them")],
)
def test_inputs_without_a_gradient_are_refused_by_name(dtype, prepare, message):
    module = nn.Sequential(nn.Flatten(), nn.Linear(100, CLASSES))
    module.register_forward_pre_hook(lambda _, given: prepare(given[0]))
    with pytest.raises(InputError, match=f"(?s)repair.backdoor.*{message}.*Remove repair.backdoor"):
        require_repairable(network_of(module, dtype))
