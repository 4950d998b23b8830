"""Habits of ordinary PyTorch models. Each must train as plain autograd trains it."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits

import fedveil
from support.own_models import FULL_BATCH, assert_same, blobs, descend, fedavg_by_hand, mlp, seeded, simulate

FIRST_ORDER = {"aggregation.rule": "fbs", "planes.evaluation": "first-order"}


def ending(model, finish):
    model.register_forward_hook(lambda _, x, logits: finish(logits))
    return model


@pytest.mark.parametrize(
    "finish",
    [
        lambda logits: (logits, logits.tanh()),
        lambda logits: [logits, None],
        lambda logits: {"hidden": logits.tanh(), "logits": logits},
        lambda logits: SimpleNamespace(loss=None, logits=logits),
        lambda logits: logits[..., None, None],
        lambda logits: logits.squeeze(),
        lambda logits: logits.squeeze().log_softmax(dim=1),
    ],
)
def test_any_form_of_output_trains_like_bare_logits_even_on_single_rows(finish):
    settings = {"training.batch_size": 1, "model.generator": True}
    single = tuple(part[:1] for part in blobs(3))
    found, expected = (simulate(model, settings, test=single) for model in (ending(mlp(), finish), mlp()))
    assert_same(found.model, expected.model)


@pytest.mark.parametrize(
    ("finish", "loss"),
    [
        (lambda logit: logit, binary_cross_entropy_with_logits),
        (lambda logit: logit.squeeze(), binary_cross_entropy_with_logits),
        (lambda logit: logit.sigmoid(), binary_cross_entropy),
        (lambda logit: logit.sigmoid()[:, 0], binary_cross_entropy),
    ],
)
def test_one_output_is_the_log_odds_or_after_a_sigmoid_the_probability_of_class_1(finish, loss):
    model, rows = ending(seeded(lambda: nn.Linear(6, 1)), finish), blobs(40, classes=2)
    result = simulate(model, FULL_BATCH | {"rounds": 3}, [rows], rows, rows)
    train = descend(loss=lambda output, y: loss(output.flatten(), y.float()))
    assert_same(result.model, fedavg_by_hand(model, [train] * 3, [rows]))
    assert result.summary["test_accuracy"] > 0.8


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.bfloat16, 1e-2)])
def test_a_model_of_another_float_type_keeps_it(dtype, tolerance):
    model, rows = mlp(nn.BatchNorm1d(8)).to(dtype), (blobs(30)[0].to(dtype), blobs(30)[1])
    result = simulate(model, FULL_BATCH, [rows], rows, rows)
    assert_same(result.model, fedavg_by_hand(model, [descend()], [rows]), tolerance)
    assert simulate(model, FIRST_ORDER | {"model.generator": True}, [rows] * 2, rows, rows).model


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_sparse_embedding_trains_like_a_dense_one(optimizer):
    rows = torch.arange(36).view(12, 3) % 9, torch.arange(12) % 3
    sparse, dense = (
        simulate(model, FIRST_ORDER | {"training.optimizer": optimizer}, [rows] * 2, rows, rows).model
        for model in (seeded(lambda: nn.EmbeddingBag(9, 3, sparse=kind)) for kind in (True, False))  # noqa: B023
    )
    assert_same(sparse, dense)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_lazy_layers_and_weight_norm_work():
    model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.utils.weight_norm(nn.Linear(8, 3)))
    first, second = (simulate(model, {"rounds": 2}) for _ in range(2))
    assert first.summary["test_accuracy"] > 0.7 and model[0].has_uninitialized_params()
    assert_same(first.model, second.model, 0)


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda logits: logits[99], r"(?s)float32 of shape \(4, 6\), failed: IndexError.*logits\[99\]"),
        (lambda logits: logits.view(4, 3), r"(?s)RuntimeError: shape.*test_own_models\.py.*view\(4, 3\)"),
        (lambda logits: logits[len(logits) // 32 * 99 :].view(len(logits), 3), r"the model failed: Runtime"),
        (lambda logits: logits.T, r"logits of shape \(4, classes\), not \(3, 4\)"),
        (lambda logits: logits[:, None].expand(-1, 5, -1), r"not \(4, 5, 3\)"),
        (lambda logits: logits.argmax(1), "a tensor of torch.int64"),
        (lambda logits: {"out": logits}, "a dict, in which fedveil finds no logits"),
        (lambda logits: logits.detach(), "backward pass failed: RuntimeError"),
    ],
)
def test_a_faulty_model_is_named_with_the_cause(finish, message):
    with pytest.raises(fedveil.InputError, match=message):
        simulate(ending(mlp(), finish))
