"""Buffers that training changes: exchanged, encrypted, and safe from poison."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fedveil
from fedveil_core.storage.files import read_records
from fedveil_server.checkpoint import commit, read_checkpoint
from fedveil_server.guards.buffers import KEPT, REMEASURED, RERUN
from support.own_models import (
    CLIENTS,
    FULL_BATCH,
    TEST,
    VALIDATION,
    assert_same,
    blobs,
    descend,
    fedavg_by_hand,
    mlp,
    simulate,
)

FIVE = [blobs(40, seed) for seed in range(5)]


class Running(nn.Module):
    """A user's own statistics: one written in place, one replaced, a counter, a constant and a cache."""

    def __init__(self):
        super().__init__()
        self.register_buffer("square", torch.ones(8))
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("passes", torch.tensor(0))
        self.register_buffer("mask", torch.tensor([-torch.inf, 0]))
        self.register_buffer("cache", None, persistent=False)

    def forward(self, x):
        self.cache = torch.ones(8)
        if self.training:
            self.square.lerp_(x.detach().square().mean(0), 0.5)
            self.mean = (self.mean + x.detach().mean(0)) / 2
            self.passes += 1
        return (x - self.mean) / self.square.sqrt()


def scaled(factor):
    """Small activations, so that the initial variance of 1 is far too large."""
    model = mlp(nn.BatchNorm1d(8))
    with torch.no_grad():
        model[0].weight *= factor
    return model


def last_of_five(poison, steps=8):
    calls = itertools.count(1)

    def train(model, x, y):
        descend(lambda parameters: torch.optim.SGD(parameters, 0.05), steps)(model, x, y)
        if next(calls) % 5 == 0:
            poison(model[1])

    return train


def warnings_of(result):
    return {each for record in read_records(result.folder / "rounds.jsonl") for each in record["warnings"]}


@pytest.mark.parametrize(
    "layers",
    [
        [Running()],
        [nn.BatchNorm1d(8, momentum=None, affine=False)],
        [nn.BatchNorm1d(8, track_running_stats=False)],
        [nn.Unflatten(1, (2, 4)), nn.InstanceNorm1d(2, track_running_stats=True), nn.Flatten()],
    ],
)
def test_buffers_are_averaged_as_by_hand(layers):
    model = mlp(*layers)
    result = simulate(model, FULL_BATCH | {"rounds": 3})
    assert_same(result.model, fedavg_by_hand(model, [descend()] * 3))


def test_only_buffers_that_change_are_sent():
    assert simulate(mlp(Running())).summary["parameters"] == simulate(mlp()).summary["parameters"] + 17


def test_counterfactuals_and_server_momentum_leave_the_statistics_alone():
    def statistics(settings):
        frozen = mlp(nn.BatchNorm1d(8))
        frozen[0].requires_grad_(False)
        return simulate(frozen, FULL_BATCH | {"rounds": 3} | settings).model[1].running_var

    changed = statistics({"model.generator": True, "training.server_momentum": 0.9})
    torch.testing.assert_close(changed, statistics({}))


def test_the_median_rule_takes_the_median_of_the_buffers():
    variances = []

    def train(model, x, y):
        descend()(model, x, y)
        variances.append(model[1].running_var.clone())

    result = simulate(mlp(nn.BatchNorm1d(8)), {"aggregation.rule": "median"}, FIVE, train=train)
    torch.testing.assert_close(result.model[1].running_var, torch.stack(variances).median(0).values)


@pytest.mark.parametrize("rule", ["fbs", "median"])
def test_encrypted_buffers_match_their_plaintext_twin(rule):
    model = mlp(nn.BatchNorm1d(8), Running())
    settings = {"aggregation.rule": rule, "planes.evaluation": "first-order", "encryption.workers": 0}
    encrypted, twin = (simulate(model, settings | {"encryption.scheme": s}) for s in ("ckks", "none"))
    assert encrypted.summary["encryption"] and encrypted.model[1].num_batches_tracked == 8
    assert_same(encrypted.model, twin.model, 1e-3)


POISONS = {
    "negative": lambda norm: norm.running_var.fill_(-50),
    "just negative": lambda norm: norm.running_var[0].mul_(-5),
    "nearly zero": lambda norm: norm.running_var[0].mul_(-3.99),
    "huge": lambda norm: norm.running_var.fill_(1e4),
    "never settling": lambda norm: (norm.running_var.mul_(10), norm.num_batches_tracked.sub_(1000)),
    "shifted": lambda norm: norm.running_mean.add_(20 * norm.running_var.sqrt()),
    "not a number": lambda norm: norm.running_var.fill_(torch.nan),
}


@pytest.mark.parametrize("poison", POISONS)
@pytest.mark.parametrize("rule", ["fedavg", "fbs"])
def test_poisoned_statistics_cannot_break_the_model(rule, poison):
    settings = {"aggregation.rule": rule, "rounds": 10}
    model = simulate(scaled(0.2), settings, FIVE, train=last_of_five(POISONS[poison])).model
    assert (model[1].running_var > 0).all() and model[1].num_batches_tracked >= 0
    # The best possible is 0.87 and 0.34.
    logits = model(TEST[0])
    assert (logits.argmax(1) == TEST[1]).float().mean() > 0.8
    assert nn.functional.cross_entropy(logits, TEST[1]) < 0.5


def test_the_log_says_when_the_server_measured_and_honest_lag_is_left_alone():
    def run(rule, poison):
        settings = {"aggregation.rule": rule, "rounds": 5}
        return simulate(scaled(0.2), settings, FIVE, train=last_of_five(poison))

    assert REMEASURED in warnings_of(run("fedavg", POISONS["just negative"]))
    assert not warnings_of(run("fbs", lambda norm: None))


def test_a_users_own_poisoned_buffer_is_not_taken():
    train = last_of_five(lambda layer: layer.square.fill_(-50))
    result = simulate(mlp(Running()), {"rounds": 3}, FIVE, train=train)
    assert (result.model[1].square > 0).all()
    assert {RERUN} <= warnings_of(result) <= {KEPT, RERUN} and result.summary["test_accuracy"] > 0.7


@pytest.mark.parametrize("rule", ["fedavg", "fbs"])
def test_batch_norm_on_unscaled_inputs_makes_no_update_too_long(rule):
    model = nn.Sequential(nn.BatchNorm1d(6), mlp())
    *clients, validation, test = ((1e5 * x + 1e6, y) for x, y in (*CLIENTS, VALIDATION, TEST))
    result = simulate(model, {"aggregation.rule": rule, "rounds": 2}, clients, validation, test)
    records = read_records(result.folder / "rounds.jsonl")
    assert max(entry["norm"] for record in records for entry in record["clients"].values()) < 2
    assert result.summary["test_accuracy"] > 0.8


@pytest.mark.parametrize(("layer", "name"), [(nn.BatchNorm1d(8), "BatchNorm1d"), (Running(), '"1.square"')])
def test_dp_sgd_refuses_buffers_with_the_fix(layer, name, tmp_path):
    with pytest.raises(fedveil.InputError, match=rf"(?s){name}.*GroupNorm.*\"update\""):
        simulate(mlp(layer), {"dp.mechanism": "dp-sgd", "dp.sigma": 1.0})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("start", "persistent", "change"),
    [
        (torch.zeros(8), False, lambda old, x: x.mean(0)),
        (None, True, lambda old, x: x.mean(0)),
        (torch.tensor(torch.inf), True, lambda old, x: x.min()),
        (torch.zeros(()), True, lambda old, x: old + (len(x) > 20)),
    ],
)
def test_a_buffer_that_would_be_lost_is_refused_by_name(start, persistent, change):
    def remember(layer, given):
        if layer.training:
            layer.seen = change(layer.seen, given[0].detach())

    layer = nn.Identity()
    layer.register_buffer("seen", start, persistent)
    layer.register_forward_pre_hook(remember)
    with pytest.raises(fedveil.InputError, match=r'buffer "1\.seen"'):
        simulate(mlp(layer))


def test_a_checkpoint_without_buffers_resumes():
    """Release 0.1.0 stored only the parameters."""
    settings, calls = {"rounds": 2, "model.generator": True}, itertools.count(-3)
    with pytest.raises(fedveil.InputError, match="ZeroDivisionError"):
        simulate(mlp(Running()), settings, train=lambda *given: (1 / next(calls), descend()(*given)), out="a")
    state, buffers = read_checkpoint(Path("a")), slice(83, 100)
    old = {key: np.delete(getattr(state, key), buffers) for key in ("model", "velocity")}
    commit(Path("a"), replace(state, **old), {"format": 1, "round": 2})
    result = simulate(mlp(Running()), settings, train=lambda model, x, y: None, out="a")
    assert result.model[1].square.tolist() == [1] * 8
    assert result.model[0].weight.flatten().tolist() == state.model[:48].tolist()


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6))

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.mean(0), 0.5)
        return x - (x.mean(0) if self.training else self.mean)


@pytest.mark.parametrize("rule", ["fedavg", "fbs"])
def test_one_client_cannot_hold_a_buffer_at_its_start(rule):
    model = nn.Sequential(nn.Identity(), Centring(), mlp())
    *clients, validation, test = ((x + 5, y) for x, y in (*FIVE, VALIDATION, TEST))
    train = last_of_five(lambda layer: layer.mean.fill_(-20))
    result = simulate(model, {"aggregation.rule": rule, "rounds": 6}, clients, validation, test, train=train)
    assert result.summary["test_accuracy"] > 0.8
    torch.testing.assert_close(result.model[1].mean, validation[0].mean(0), atol=1, rtol=0)


@pytest.mark.parametrize("train", [None, descend()])
def test_a_layer_that_was_left_in_evaluation_mode_stays_so(train):
    found = simulate(mlp(nn.BatchNorm1d(8).eval(), nn.Dropout().eval()), FULL_BATCH, train=train).model
    expected = mlp(nn.BatchNorm1d(8), nn.Identity())
    expected[1].eval().train = lambda mode: None
    assert found[1].running_var.tolist() == [1] * 8
    assert_same(found, fedavg_by_hand(expected, [descend()]))


def test_a_model_that_is_wholly_in_evaluation_mode_trains_as_any_other():
    model = mlp(nn.BatchNorm1d(8))
    assert_same(simulate(model.eval(), FULL_BATCH).model, fedavg_by_hand(model, [descend()]))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("train", [None, descend()])
@pytest.mark.parametrize("rule", ["fedavg", "fbs"])
def test_torchscript_with_buffers_trains_like_its_source(rule, train):
    model, settings = mlp(nn.BatchNorm1d(8)), {"aggregation.rule": rule, "rounds": 2}
    found, expected = (simulate(each, settings, train=train) for each in (torch.jit.script(model), model))
    assert_same(found.model, expected.model)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_server_measures_the_statistics_of_torchscript_too():
    def train(model, x, y):
        model.state_dict()["1.running_var"].fill_(-1)

    model = mlp(nn.BatchNorm1d(8))
    found = simulate(torch.jit.script(model), train=train).model.state_dict()
    torch.testing.assert_close(found["1.running_var"], model[0](VALIDATION[0]).var(0), atol=1e-4, rtol=0)


class StochasticDepth(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x):
        # Skipped in every trial pass, which has few rows.
        return x if self.training and (len(x) < 20 or torch.rand(()) < 0.5) else x + self.norm(x)


def test_batch_norm_in_a_block_that_is_skipped_at_random_is_exchanged():
    result = simulate(mlp(StochasticDepth()), {"rounds": 2})
    assert 0 < result.model[1].norm.num_batches_tracked < 16 and result.summary["test_accuracy"] > 0.8


@pytest.mark.parametrize("training", [{"epochs": 1, "batch_size": 29}, {"steps": 1}])
def test_a_client_with_one_row_trains_on_the_running_statistics(training):
    model, one = mlp(nn.BatchNorm1d(8)), tuple(part[:1] for part in CLIENTS[0])
    settings = {"training": training | {"clip": 1e9}}
    expected = mlp(nn.BatchNorm1d(8)).eval()
    descend(steps=1)(expected, *one)
    assert_same(simulate(model, settings, [one]).model, expected)
    assert_same(
        simulate(model, settings, CLIENTS[:1]).model, fedavg_by_hand(model, [descend(steps=1)], CLIENTS[:1])
    )
