"""A copy of a user's model computes with its own layers."""

from functools import partial

import pytest
import torch
from torch import nn

from fedveil_core.models.copies import copy_module


def through(layer, x):
    return layer(x)


class Indirect(nn.Module):
    def __init__(self, make_call):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.calls = {"first": [make_call(self)]}

    def forward(self, x):
        return self.calls["first"][0](x)


@pytest.mark.parametrize(
    "make_call",
    [
        lambda self: lambda x: self.layer(x),
        lambda self: lambda x, layer=self.layer: layer(x),
        lambda self: lambda x, *, weight=self.layer.weight: x @ weight,
        lambda self: partial(through, lambda x: self.layer(x)),
        lambda self: (lambda inner: lambda x: inner(x))(self.layer.forward),
    ],
)
def test_a_closure_in_the_copy_reaches_the_copys_layers(make_call):
    original, x = Indirect(make_call), torch.ones(1, 2)
    copy = copy_module(copy_module(original))
    assert torch.equal(copy(x), original(x))
    copy(x).sum().backward()
    assert copy.layer.weight.grad.tolist() == [[1, 1], [1, 1]] and original.layer.weight.grad is None


def test_what_else_a_closure_holds_stays_shared():
    log = []
    copy_module(Indirect(lambda self: lambda x: log.append(self)))(0)
    assert len(log) == 1
