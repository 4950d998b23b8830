"""FedAdam and FedProx, against loops written by hand."""

import copy

import pytest
import torch
from torch import nn

import fedveil
from fedveil_core.models.dense import Quadratic
from fedveil_core.storage.files import read_records
from fedveil_server import rounds
from support.own_models import (
    CLIENTS,
    FULL_BATCH,
    assert_same,
    blobs,
    descend,
    fedavg_by_hand,
    mlp,
    seeded,
    simulate,
)

ADAM = FULL_BATCH | {"rounds": 3, "training.server_optimizer": "adam"}


def mean_of(updates, _):
    return sum(len(y) * each for each, (_, y) in zip(updates, CLIENTS, strict=True)) / 135


def median_of(updates, _):
    return updates.median(dim=0).values


def clipped_around(updates, centre):
    offsets = updates - centre
    return centre + (offsets * (0.1 / offsets.norm(dim=1, keepdim=True)).clamp(max=1)).mean(dim=0)


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def fedadam_by_hand(model, aggregate, rate=0.01, beta1=0.9, beta2=0.99, tau=1e-3):
    m = v = torch.zeros_like(flat(model))
    for _ in range(3):
        copies = [copy.deepcopy(model) for _ in CLIENTS]
        for local, (x, y) in zip(copies, CLIENTS, strict=True):
            descend()(local, x, y)
        delta = aggregate(torch.stack([flat(each) - flat(model) for each in copies]), m)
        m, v = beta1 * m + (1 - beta1) * delta, beta2 * v + (1 - beta2) * delta**2
        nn.utils.vector_to_parameters(flat(model) + rate * m / (v.sqrt() + tau), model.parameters())
    return model


@pytest.mark.parametrize(
    ("settings", "aggregate"),
    [
        ({}, mean_of),
        ({"encryption.scheme": "ckks", "encryption.min_cohort": 2}, mean_of),
        ({"aggregation.rule": "median"}, median_of),
        ({"aggregation.rule": "centred-clipping", "aggregation.radius": 0.1}, clipped_around),
    ],
)
def test_fedadam_steps_on_the_aggregate_of_any_rule(settings, aggregate):
    assert_same(simulate(mlp(), ADAM | settings).model, fedadam_by_hand(mlp(), aggregate), 1e-4)


def test_adams_settings_apply_and_its_moments_survive_an_interruption(monkeypatch):
    own = {"server_learning_rate": 0.1, "server_momentum": 0.5, "server_beta2": 0.7, "server_tau": 0.01}
    settings, commit = ADAM | {f"training.{key}": value for key, value in own.items()}, rounds.commit

    def interrupted(folder, state, record):
        commit(folder, state, record)
        if state.round == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(rounds, "commit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        simulate(mlp(), settings, out="run")
    assert_same(simulate(mlp(), settings, out="run").model, fedadam_by_hand(mlp(), mean_of, *own.values()))


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_buffers_take_the_mean_whatever_the_servers_optimiser(optimizer):
    model = mlp(nn.BatchNorm1d(8))
    settings = {"training.server_optimizer": optimizer, "training.server_learning_rate": 0.05}
    found, mean = simulate(model, FULL_BATCH | settings).model, fedavg_by_hand(model, [descend()])
    torch.testing.assert_close(found[1].running_var, mean[1].running_var)
    delta = flat(mean) - flat(model)
    step = delta if optimizer == "sgd" else delta / (delta.abs() + 0.01)
    torch.testing.assert_close(flat(found), flat(model) + 0.05 * step)


def test_fbs_judges_the_step_that_adam_would_take():
    """The aggregate itself is short and helps. Adam makes it far too long, and a quarter of it less so."""
    clients = [blobs(60, seed) for seed in range(4)]
    settings = {"aggregation.rule": "fbs", "training.server_optimizer": "adam", "training.server_tau": 0.1}
    sizes = []
    for rate in (0.1, 1000):
        folder = simulate(mlp(), settings | {"training.server_learning_rate": rate / 5}, clients).folder
        sizes.append(read_records(folder / "rounds.jsonl")[0]["step"]["size"])
    assert sizes[0] == 1 > sizes[1]


def test_adams_keys_are_refused_without_adam():
    with pytest.raises(fedveil.InputError, match=r"training\.server_tau = 0\.1 has no effect"):
        simulate(mlp(), {"training.server_tau": 0.1})


def fedprox(model, x, y):
    start = flat(model)

    def loss(logits, y):
        now = nn.utils.parameters_to_vector(model.parameters())
        return nn.functional.cross_entropy(logits, y) + 1.5 / 2 * (now - start).square().sum()

    descend(loss=loss)(model, x, y)


@pytest.mark.parametrize("settings", [{}, {"encryption.scheme": "ckks", "encryption.min_cohort": 2}])
def test_fedprox_pulls_each_client_towards_the_rounds_model(settings):
    found = simulate(mlp(), FULL_BATCH | settings | {"rounds": 2, "training.proximal_mu": 1.5}).model
    assert_same(found, fedavg_by_hand(mlp(), [fedprox] * 2), 1e-4)


def test_the_quadratic_models_shortcut_does_not_skip_fedprox():
    model = seeded(lambda: Quadratic(6, 4, 3))
    found = simulate(model, FULL_BATCH | {"training.proximal_mu": 1.5}).model
    assert_same(found, fedavg_by_hand(model, [fedprox]))


def test_fedprox_is_refused_with_a_users_own_loop(tmp_path):
    with pytest.raises(fedveil.InputError, match=r"training\.proximal_mu .* train hook"):
        simulate(mlp(), {"training.proximal_mu": 0.1}, train=descend(), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
