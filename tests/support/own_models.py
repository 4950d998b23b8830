"""A user's own models and data, and FedAvg written by hand."""

import copy

import torch
from torch import nn

import fedveil

PLAIN = {"rounds": 1, "encryption.scheme": "none", "aggregation.rule": "fedavg"}
FULL_BATCH = {"training.batch_size": 1000, "training.clip": 1e9, "training.steps": 3}


def blobs(count, seed=0, classes=3):
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(count) % classes
    return 2 * torch.eye(classes, 6)[y] + torch.randn(count, 6, generator=generator), y


CLIENTS = [blobs(count, seed) for seed, count in enumerate((30, 45, 60))]
VALIDATION, TEST = blobs(90, 10), blobs(300, 11)


def seeded(make):
    torch.manual_seed(0)
    return make()


def mlp(*middle):
    return seeded(lambda: nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3)))


def simulate(model, settings=None, clients=CLIENTS, validation=VALIDATION, test=TEST, **options):
    return fedveil.simulate(model, clients, validation, test, config=PLAIN | (settings or {}), **options)


def descend(make_optimizer=lambda parameters: torch.optim.SGD(parameters, 0.2), steps=3, loss=None):
    """A train hook that takes full-batch steps."""

    def train(model, x, y):
        optimizer = make_optimizer(model.parameters())
        for _ in range(steps):
            optimizer.zero_grad()
            (loss or nn.functional.cross_entropy)(model(x), y).backward()
            optimizer.step()

    return train


def fedavg_by_hand(model, train_in_each_round, clients=CLIENTS):
    model, total = copy.deepcopy(model), sum(len(y) for _, y in clients)
    for train in train_in_each_round:
        copies = [copy.deepcopy(model).train() for _ in clients]
        for local, (x, y) in zip(copies, clients, strict=True):
            train(local, x, y)
        shares = [(local.state_dict(), len(y)) for local, (_, y) in zip(copies, clients, strict=True)]
        model.load_state_dict(
            {key: sum(state[key].double() * n for state, n in shares) / total for key in model.state_dict()}
        )
    return model


def assert_same(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=tolerance, rtol=tolerance)
