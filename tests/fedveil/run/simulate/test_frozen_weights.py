"""Frozen weights are held once in memory, and are not saved with what trains."""

import copy
import itertools
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fedveil
from fedveil._run.predict import load_predictor
from fedveil._simulation.scratch import Scratch
from fedveil_core.models.copies import copy_module
from support.own_models import FULL_BATCH, TEST, assert_same, descend, fedavg_by_hand, simulate

SEEN = []
"""Where in memory each forward pass found its frozen matrix."""


class Backbone(nn.Linear):
    def forward(self, x):
        SEEN.append(torch._C._data_address(self.weight))
        return super().forward(x).tanh()


def pretrained(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        backbone = nn.Sequential(nn.Linear(6, 160), Backbone(160, 160)).requires_grad_(False)
    return nn.Sequential(backbone, nn.Linear(160, 3))


def factory(input_shape, classes):
    """Its first layer is random, and its second as if from a file."""
    model = pretrained()
    model[0][0].reset_parameters()
    return model


class Merging(nn.Linear):
    """Folds its adapter into the frozen weight in evaluation mode."""

    def __init__(self):
        super().__init__(160, 160)
        self.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(2, 160) / 9), nn.Parameter(torch.randn(160, 2) / 9)
        self.merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down).detach()
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.down.T @ self.up.T)


def saved(result):
    return {key.removeprefix("predictor.") for key in load_file(result.folder / "model.safetensors")}


def test_only_what_trains_is_saved_and_loads_into_the_same_backbone_alone(caplog):
    model = pretrained()
    result = simulate(model, FULL_BATCH)
    assert saved(result) == {"1.weight", "1.bias"}
    assert "model.save_frozen" in caplog.text
    assert_same(result.model, fedavg_by_hand(model, [descend()]))
    assert_same(fedveil.load_model(result.folder, pretrained()), result.model, 0)
    with pytest.raises(fedveil.InputError, match=r'frozen "0\.0\.weight" is not the one'):
        fedveil.load_model(result.folder, pretrained(seed=1))


def test_the_whole_model_is_saved_on_request():
    result = simulate(pretrained(), {"model.save_frozen": True})
    assert_same(fedveil.load_model(result.folder, pretrained(seed=1)), result.model, 0)


def test_a_factorys_random_frozen_weights_are_saved_and_its_fixed_ones_shared():
    keys = {"model.name": f"{__name__}:factory", "data.name": f"{__name__}:rows", "transport": "inprocess"}
    keys |= {"rounds": 1, "clients": 3, "encryption.scheme": "none", "evaluation.baselines": False}
    SEEN.clear()
    result = fedveil.run(keys)
    assert len(set(SEEN[-40:])) == 1
    assert saved(result) == {"0.0.weight", "0.0.bias", "1.weight", "1.bias"}
    assert_same(fedveil.resume(result.folder).model, result.model, 0)
    assert_same(load_predictor(result.folder).network.predictor, result.model, 0)


def rows():
    return TEST


@pytest.mark.parametrize(
    ("settings", "train"),
    [
        ({"aggregation.rule": "fbs", "rounds": 2}, None),
        ({"rounds": 2}, descend()),
        ({"dp.mechanism": "dp-sgd", "dp.epsilon": 3, "training.steps": 1}, None),
    ],
)
def test_every_party_uses_the_memory_of_the_users_frozen_weights(settings, train):
    model = pretrained()
    SEEN.clear()
    simulate(model, settings, train=train)
    assert set(SEEN) == {torch._C._data_address(model[0][1].weight)}


def test_a_write_to_a_shared_weight_reaches_no_other_copy():
    models = [model := pretrained(), copy_module(model), copy_module(model)]
    before = model[0][1].weight.clone()
    models[0][0][1].weight.data += 1
    models[1][0][1].weight.numpy()[:] = 0
    for each, expected in zip(models, (before + 1, 0 * before, before), strict=True):
        assert each[0][1].weight.equal(expected)


def test_a_weight_into_which_an_adapter_merges_is_saved_and_the_users_stays_as_it_was():
    def build():
        return pretrained().insert(1, Merging())

    before = copy.deepcopy(model := build())
    result = simulate(model, FULL_BATCH | {"rounds": 2})
    assert_same(model, before, 0)
    assert saved(result) >= {"1.weight", "1.up"} and "0.1.weight" not in saved(result)
    again = pretrained().insert(1, copy.deepcopy(before[1]))
    assert_same(fedveil.load_model(result.folder, again), result.model)
    assert_same(result.model.train(), fedavg_by_hand(before, [descend()] * 2))


def test_forked_parties_find_the_frozen_weights_in_memory(tmp_path):
    model = pretrained().bfloat16()
    model[0][1].weight.data = model[0][1].weight.data.t()
    model.tied = model[0][0].weight
    (scratch := Scratch(tmp_path)).publish(model)
    scratch.read_frozen_weights()
    for path in tmp_path.glob(".frozen-*"):
        path.unlink()
    first, second = scratch.published(), copy_module(scratch.published())
    assert_same(first, model, 0)
    assert first.tied is first[0][0].weight
    assert torch._C._data_address(first.tied) == torch._C._data_address(second.tied)


def test_a_run_does_not_continue_on_another_backbone():
    calls = itertools.count()

    def interrupted(model, x, y):
        if next(calls) == 4:
            raise KeyboardInterrupt
        descend()(model, x, y)

    with pytest.raises(KeyboardInterrupt):
        simulate(model := pretrained(), {"rounds": 2}, train=interrupted, out="run")
    with pytest.raises(fedveil.InputError, match="frozen weights changed"):
        simulate(pretrained(seed=1), {"rounds": 2}, train=descend(), out="run")
    found = simulate(pretrained(), {"rounds": 2}, train=descend(), out="run").model
    assert_same(found, fedavg_by_hand(model, [descend()] * 2))


def test_a_peft_model_loads_again_though_its_unused_head_is_random():
    peft = pytest.importorskip("peft")

    def build():
        lora = peft.LoraConfig(r=2, target_modules=["body.1"], modules_to_save=["head"])
        return peft.get_peft_model(
            nn.Sequential(OrderedDict(body=pretrained()[0], head=nn.Linear(160, 3))), lora
        )

    result = simulate(build())
    assert not any("body" in name and "lora" not in name for name in saved(result))
    assert_same(fedveil.load_model(result.folder, build()), result.model, 0)
