"""Ordinary PyTorch models. Each must train as plain autograd trains it."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits
from torch.utils.checkpoint import checkpoint

import fedveil
from fedveil._run.run_folder import load_model
from fedveil_core.config.schema import ModelConfig
from fedveil_core.data.rows import Task
from fedveil_core.models.building import build_network
from support.own_models import (
    FULL_BATCH,
    TEST,
    assert_same,
    blobs,
    descend,
    fedavg_by_hand,
    mlp,
    seeded,
    simulate,
)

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
        (lambda logit: logit.sigmoid().clamp(1e-6, 1 - 1e-6), binary_cross_entropy),
        (lambda logit: logit.double().sigmoid().float(), binary_cross_entropy),
        (lambda logit: torch.cat([logit, 2 * logit], dim=1).sigmoid().mean(1) + 1e-7, binary_cross_entropy),
        (lambda logit: torch.cat([-logit, logit], dim=1).softmax(1)[:, 1], binary_cross_entropy),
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
    shielded = simulate(model, FIRST_ORDER | {"model.generator": True}, [rows] * 2, rows, rows)
    assert shielded.summary["untrained"] is None and shielded.model[0].weight.dtype == dtype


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


def test_log_odds_that_start_between_0_and_1_are_no_probability():
    model, rows = (
        ending(seeded(lambda: nn.Linear(6, 1)), lambda logit: logit / 20 + 0.5),
        blobs(40, classes=2),
    )
    train = descend(loss=lambda output, y: binary_cross_entropy_with_logits(output.flatten(), y.float()))
    assert_same(simulate(model, FULL_BATCH, [rows], rows, rows).model, fedavg_by_hand(model, [train], [rows]))


@pytest.mark.parametrize(
    ("unclear", "advised", "loss"),
    [
        (lambda z: 1 / (1 + (-z).exp()), lambda p: p.logit(1e-7).sigmoid(), binary_cross_entropy),
        (lambda z: (z / 20 + 0.5).clamp(0, 1), lambda p: p.logit(1e-7).sigmoid(), binary_cross_entropy),
        (
            lambda z: (z / 20 + 0.5).tanh(),
            lambda z: torch.cat([0 * z, z], 1),
            binary_cross_entropy_with_logits,
        ),
    ],
)
def test_an_output_that_could_be_either_is_refused_with_advice_that_works(unclear, advised, loss):
    model, rows = ending(seeded(lambda: nn.Linear(6, 1)), unclear), blobs(40, classes=2)
    with pytest.raises(fedveil.InputError, match="a probability or log-odds"):
        simulate(model, FULL_BATCH, [rows], rows, rows)
    expected = fedavg_by_hand(model, [descend(loss=lambda out, y: loss(out.flatten(), y.float()))], [rows])
    assert_same(simulate(ending(model, advised), FULL_BATCH, [rows], rows, rows).model, expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_gives_a_probability_as_its_source_does():
    model, rows = seeded(lambda: nn.Sequential(nn.Linear(6, 1), nn.Sigmoid())), blobs(40, classes=2)
    found, expected = (
        simulate(each, FULL_BATCH, [rows], rows, rows) for each in (torch.jit.script(model), model)
    )
    assert_same(found.model, expected.model)


def test_a_compiled_model_gives_a_probability_as_its_source_does():
    model, rows = seeded(lambda: nn.Sequential(nn.Linear(6, 1), nn.Sigmoid())), blobs(40, classes=2)
    found, expected = (
        simulate(each, FULL_BATCH, [rows], rows, rows)
        for each in (torch.compile(model, backend="aot_eager"), model)
    )
    assert_same(found.model._orig_mod, expected.model)
    assert found.summary["flops"] == expected.summary["flops"]


def test_a_last_softmax_is_warned_of(caplog):
    simulate(ending(mlp(), lambda logits: logits.log_softmax(1)))
    assert not caplog.text
    simulate(ending(mlp(), lambda logits: logits.softmax(1)))
    assert caplog.text.count("Remove the last softmax") == 1


class Calling(nn.Module):
    """It runs `layers` by way of `call(self, x)`."""

    def __init__(self, layers, call):
        super().__init__()
        self.layers, self.run = layers, lambda x: call(self, x)

    def forward(self, x):
        return self.run(x)


@pytest.mark.parametrize("train", [None, descend()])
def test_a_lambda_over_self_trains_the_copy_and_not_the_original(train):
    model = Calling(mlp(nn.BatchNorm1d(8)), lambda self, x: self.layers(x))
    result = simulate(model, FULL_BATCH, train=train)
    assert_same(model.layers, mlp(nn.BatchNorm1d(8)), 0)
    assert_same(result.model.layers, fedavg_by_hand(model.layers, [descend()]))


def test_a_layer_that_is_reached_past_the_copy_is_refused_before_it_changes():
    outside = SimpleNamespace(layers=mlp())
    with pytest.raises(fedveil.InputError, match=r'still uses "layers\.0\.weight" of the original'):
        simulate(Calling(outside.layers, lambda self, x: outside.layers(x)))


@pytest.mark.parametrize("settings", [{}, FIRST_ORDER | {"model.generator": True}])
def test_reentrant_checkpointing_changes_nothing(settings):
    def call(self, x):
        return checkpoint(self.layers[1:], self.layers[0](x), use_reentrant=True)

    with warnings.catch_warnings(action="ignore"):
        found = simulate(Calling(mlp(), call), settings)
    assert_same(found.model.layers, simulate(mlp(), settings).model)


def test_float16_trains_with_adam_as_float32_does():
    settings, (x, y) = {"training": {"optimizer": "adam", "learning_rate": 0.01}}, blobs(30)
    half, full = (
        simulate(mlp().to(kind), settings, [(x.to(kind), y)], (x.to(kind), y), None).model
        for kind in (torch.float16, torch.float32)
    )
    assert half[0].weight.dtype == torch.float16
    assert_same(half.float(), full, 2e-3)


def test_the_advice_for_float64_inputs_works():
    x, y = blobs(30)[0].double().numpy(), blobs(30)[1]
    with pytest.raises(fedveil.InputError, match="cast every x with ") as refusal:
        simulate(mlp(), None, [(x, y)], (x, y), None)
    cast = eval(
        str(refusal.value).partition("cast every x with ")[2][:-1], {"torch": torch, "np": np, "x": x}
    )
    assert simulate(mlp(), None, [(cast, y)], (cast, y), None).summary["validation_accuracy"] > 0.7


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_trains_and_dp_sgd_names_it(wrap):
    model = mlp(seeded(lambda: wrap(nn.Linear(8, 8))))
    assert simulate(model, {"rounds": 2}).summary["test_accuracy"] > 0.7
    with pytest.raises(fedveil.InputError, match=r"spectral_norm, leave that out, or use dp\.mechanism"):
        simulate(model, {"dp.mechanism": "dp-sgd", "dp.sigma": 1.0})


class Noted(nn.Identity):
    note = "as built"

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


class Mixing(nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.register_buffer("matrix", torch.eye(8).to_sparse(layout=layout))

    def forward(self, x):
        return (self.matrix @ x.T).T


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("train", [None, descend()])
@pytest.mark.parametrize("make", [Noted, lambda: Mixing(torch.sparse_coo), lambda: Mixing(torch.sparse_csr)])
def test_extra_state_and_sparse_buffers_train_save_and_load(make, train):
    result = simulate(mlp(make()), FULL_BATCH, train=train)
    loaded = build_network(ModelConfig(), Task((6,), 3), seed=0, generator=False, given=mlp(make()))
    load_model(result.folder, loaded)
    expected = fedavg_by_hand(mlp(), [descend()])(TEST[0])
    for model in (result.model, loaded.predictor):
        torch.testing.assert_close(model(TEST[0]), expected)
