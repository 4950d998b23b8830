"""Tables with a rare class: a Gaussian cloud for each class."""

import numpy as np
import torch

FEATURES = 8
QUICK = {"encryption.scheme": "none", "encryption.workers": 0}


def rows_of(counts, seed, gap=3.0):
    """`counts[c]` rows of each class c, whose centre lies `gap` from that of class 0."""
    y = np.repeat(np.arange(len(counts)), counts)
    x = np.random.default_rng(seed).normal(size=(len(y), FEATURES)) + gap * np.eye(FEATURES, k=-1)[y]
    return x.astype(np.float32), y


def linear_model(classes):
    torch.manual_seed(0)
    return torch.nn.Linear(FEATURES, classes)
