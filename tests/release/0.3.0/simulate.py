"""Trains a module of its own into the folder that it is given."""

import sys

import numpy as np
import torch
from torch import nn

import fedveil


def rows(seed):
    y = np.arange(30) % 3
    x = np.random.default_rng(seed).integers(-8, 9, (30, 6)) / 8 + np.eye(6)[y]
    return x.astype(np.float32), y


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
clients = {"north": rows(1), "east": rows(2), "south": rows(3)}
config = {"rounds": 3, "encryption.scheme": "none", "aggregation.rule": "fedavg"}
result = fedveil.simulate(model, clients, rows(4), rows(5), config=config, out=sys.argv[1])
