"""The `[training]` keys and the train hook, against torch's own loops."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

import fedveil
from fedveil_core.classification.class_weights import with_class_weights
from fedveil_core.config import build_config
from fedveil_core.storage.files import read_records
from support.own_models import CLIENTS, FULL_BATCH, assert_same, descend, fedavg_by_hand, mlp, simulate


@pytest.mark.parametrize(
    ("training", "optimizer"),
    [
        ({"momentum": 0.9, "weight_decay": 0.1}, partial(SGD, lr=0.2, momentum=0.9, weight_decay=0.1)),
        ({"optimizer": "adam"}, Adam),
        ({"optimizer": "adam", "momentum": 0.5}, partial(Adam, betas=(0.5, 0.999))),
        ({"optimizer": "adam", "weight_decay": 0.3}, partial(Adam, weight_decay=0.3)),
        ({"optimizer": "adamw", "learning_rate": 0.05}, partial(AdamW, lr=0.05)),
    ],
)
def test_an_optimiser_is_torchs_with_its_defaults(training, optimizer):
    model = mlp()
    model.unused = nn.Parameter(torch.ones(2))
    result = simulate(model, FULL_BATCH | {"rounds": 2, "training": training})
    assert_same(result.model, fedavg_by_hand(model, [descend(optimizer)] * 2))


def test_the_cosine_schedule_is_torchs_stepped_after_each_round():
    optimizer = SGD([torch.zeros(1)], 0.2)
    schedule, rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=3), []
    for _ in range(3):
        rates += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    result = simulate(mlp(), FULL_BATCH | {"rounds": 3, "training.schedule": "cosine"})
    assert_same(result.model, fedavg_by_hand(mlp(), [descend(partial(SGD, lr=rate)) for rate in rates]))


@pytest.mark.parametrize(("epochs", "sizes"), [(2, [4, 5, 4, 5]), (1.25, [4, 5, 2]), (0.01, [2])])
def test_an_epoch_takes_each_row_once_and_no_row_alone(epochs, sizes):
    seen, model = [], mlp()
    model.register_forward_pre_hook(lambda own, x: seen.append(x[0][:, 0].tolist()) if own.training else None)
    rows = torch.arange(9.0)[:, None].repeat(1, 6), torch.arange(9) % 3
    simulate(model, {"training": {"epochs": epochs, "batch_size": 4}}, [rows])
    # The passes before these, on validation rows, are the parity check's.
    seen = [batch for batch in seen if all(map(float.is_integer, batch))]
    assert list(map(len, seen)) == sizes
    assert epochs < 1 or sorted(seen[0] + seen[1]) == list(range(9))


def test_epochs_and_steps_replace_each_other():
    assert build_config({"training.steps": 12}, {"training.epochs": 2}).training.epochs == 2
    assert build_config({"training.epochs": 2}, {"training.steps": 12}).training.epochs is None
    with pytest.raises(fedveil.InputError, match="only one of them"):
        build_config({"training": {"steps": 12, "epochs": 2}})


def weighted(*weights):
    def loss(logits, y):
        return nn.functional.cross_entropy(logits, y, torch.tensor(weights), reduction="sum") / len(y)

    return descend(loss=loss)


def test_balanced_weights_come_from_the_validation_rows():
    validation = torch.zeros(12, 6), torch.tensor([0] * 8 + [1] * 3 + [2])
    expected = fedavg_by_hand(mlp(), [weighted(12 / 24, 12 / 9, 12 / 3)])
    for weights in ("balanced", np.array([12 / 24, 12 / 9, 12 / 3])):
        result = simulate(mlp(), FULL_BATCH | {"training.class_weights": weights}, validation=validation)
        assert_same(result.model, expected)


def test_with_even_validation_rows_a_client_balances_its_own_but_never_under_dp():
    client = CLIENTS[0][0][:12], torch.tensor([0] * 8 + [1] * 3 + [2])
    settings = FULL_BATCH | {"training.class_weights": "balanced"}
    expected = fedavg_by_hand(mlp(), [weighted(12 / 24, 12 / 9, 12 / 3)], [client])
    assert_same(simulate(mlp(), settings, [client]).model, expected)
    for mechanism in ("dp-sgd", "update"):
        config = build_config(settings, {"dp.mechanism": mechanism, "dp.sigma": 1.0})
        config, (warning,) = with_class_weights(config, np.arange(9) % 3, 3)
        assert config.training.class_weights == (1, 1, 1) and "give a list of weights" in warning


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, 2], "2 weights, and there are 3 classes"), ([1, -1, 1], "from 0 to"), ("yes", "none, balanced")],
)
def test_wrong_class_weights_are_refused(weights, message):
    with pytest.raises(fedveil.InputError, match=message):
        simulate(mlp(), {"training.class_weights": weights})


def as_arrays(model):
    return [value.numpy() for value in model.state_dict().values()]


@pytest.mark.parametrize(
    "give",
    [
        lambda model: model.state_dict(),
        lambda model: model,
        lambda model: nn.DataParallel(model).state_dict(),
        lambda model: (0.3, model.double().state_dict()),
        lambda model: {"loss": 0.3, "state": model.state_dict()},
        lambda model: (as_arrays(model), 30, {"loss": 0.3}),
    ],
)
def test_what_a_hook_returns_is_taken(give):
    def train(model, x, y):
        descend()(own := copy.deepcopy(model), x, y)
        return give(own)

    model = mlp(nn.BatchNorm1d(8))
    assert_same(simulate(model, {"rounds": 2}, train=train).model, fedavg_by_hand(model, [descend()] * 2))


@pytest.mark.parametrize("extra", [None, 0.3, torch.tensor(0.3), {"loss": torch.tensor(0.3)}, [0.3, 0.2]])
def test_a_hook_that_trains_in_place_may_return_anything_else_and_replace_layers(extra):
    def train(model, x, y):
        model[0] = copy.deepcopy(model[0])
        descend()(model, x, y)
        x.zero_()
        return extra

    assert_same(simulate(mlp(), {"rounds": 2}, train=train).model, fedavg_by_hand(mlp(), [descend()] * 2))


def test_a_simulated_attacker_poisons_the_hook():
    flipped = [*CLIENTS[:2], (CLIENTS[2][0], (CLIENTS[2][1] + 1) % 3)]
    result = simulate(mlp(), {"attack.kind": "label-flip"}, train=descend())
    assert_same(result.model, fedavg_by_hand(mlp(), [descend()], flipped))


def test_a_hook_is_clipped_under_update_dp_and_refused_under_dp_sgd():
    settings = {"dp.mechanism": "update", "dp.sigma": 1e-5, "dp.clip": 0.01}
    result = simulate(mlp(nn.BatchNorm1d(8)), settings, train=descend())
    (record,) = read_records(result.folder / "rounds.jsonl")
    assert [entry["norm"] for entry in record["clients"].values()] == pytest.approx([0.01] * 3, rel=1e-3)
    with pytest.raises(fedveil.InputError, match=r'train hook\.\nUse dp\.mechanism = "update"'):
        simulate(mlp(), settings | {"dp.mechanism": "dp-sgd"}, train=descend())


def test_a_hook_whose_work_would_be_lost_is_warned_of(caplog):
    model = mlp()
    model[0].requires_grad_(False)
    with pytest.warns(RuntimeWarning, match="untrained"):
        simulate(model, {"rounds": 2}, CLIENTS[:1], train=lambda own, x, y: own[0].bias.add_(1))
    assert caplog.text.count('changed "0.bias", and that is lost') == 1
    assert caplog.text.count("left the model as it was") == 1


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (lambda model, x, y: x[99], r"(?s)hook failed: IndexError.*test_own_training\.py, line \d+.*x\[99\]"),
        (lambda model: None, r"takes \(model, x, y\) or \(model, loader\)"),
        (
            lambda model, x, y: {"0.bias": torch.zeros(1)},
            r'"0\.bias" the shape \(1,\), and the model has \(8,\)',
        ),
        (lambda model, x, y: model.__delitem__(2), 'removed "2.weight"'),
    ],
)
def test_a_faulty_hook_is_named_with_the_cause(train, message):
    with pytest.raises(fedveil.InputError, match=message):
        simulate(mlp(), train=train)


@pytest.mark.parametrize(
    "give",
    [
        lambda model: dict(model.named_parameters()),
        lambda model: {name: value for name, value in model.state_dict().items() if name != "1.weight"},
        lambda model: [each.detach().numpy() for each in model.parameters()],
        lambda model: model.parameters(),
    ],
)
def test_a_hook_may_return_only_the_parameters_and_a_tied_one_once(give):
    def train(model, x, y):
        descend()(own := copy.deepcopy(model), x, y)
        return give(own)

    model = mlp(nn.Linear(8, 8), nn.Linear(8, 8))
    model[2].weight = model[1].weight
    model.register_buffer("constant", torch.ones(2))
    assert_same(simulate(model, train=train).model, fedavg_by_hand(model, [descend()]))


def test_a_hooks_cast_or_freezing_lasts_for_that_call_only():
    def train(model, x, y):
        seen.append({(each.dtype, each.requires_grad) for each in model.parameters()})
        descend()(model, x, y)
        model.half().requires_grad_(False).eval()

    seen, model = [], mlp(nn.BatchNorm1d(8))
    result = simulate(model, {"rounds": 2}, train=train)
    assert seen == [{(torch.float32, True)}] * 6
    assert_same(result.model, fedavg_by_hand(model, [descend()] * 2), 2e-3)
