"""Models with hooks, modes and state of their own train as in plain torch, or are refused by name."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, dropout

import fedveil
from fedveil._run.run_folder import load_model
from fedveil._simulation.scratch import Scratch
from fedveil_core.config.schema import ModelConfig
from fedveil_core.data.rows import Task
from fedveil_core.models.building import build_network
from support.own_models import CLIENTS, FULL_BATCH, PLAIN, TEST, assert_same, descend, mlp, seeded, simulate

ROWS = CLIENTS[0]
TWO_ROUNDS = FULL_BATCH | {"rounds": 2}
FAINT = {"dp.mechanism": "dp-sgd", "dp.sigma": 1e-6, "dp.sample_rate": 1.0, "dp.clip": 30.0}


def network_of(model):
    return build_network(ModelConfig(), Task((6,), 3), seed=0, generator=False, given=model)


def assert_trains_as_torch(make, settings=None, **options):
    """With one client, two rounds are six steps."""
    result, expected = simulate(make(), TWO_ROUNDS | (settings or {}), [ROWS], **options), make()
    descend(steps=6)(expected, *ROWS)
    expected.eval()
    load_model(result.folder, stored := network_of(make()))
    logits = expected(TEST[0])
    for model in (result.model, stored.for_user()):
        torch.testing.assert_close(model(TEST[0]), logits, atol=1e-3, rtol=0)
    assert result.summary["test_accuracy"] == pytest.approx(
        (logits.argmax(1) == TEST[1]).float().mean().item(), abs=0.005
    )


class Merging(nn.Linear):
    """LoRA as loralib has it. Its `train` returns nothing."""

    def __init__(self, rate=0.0):
        super().__init__(8, 8)
        self.weight.requires_grad = self.merged = False
        self.a, self.b, self.rate = nn.Parameter(torch.randn(2, 8)), nn.Parameter(torch.zeros(8, 2)), rate

    def train(self, mode=True):
        super().train(mode)
        if mode == self.merged:
            self.weight.data += (self.b @ self.a).data * (-1 if mode else 1)
            self.merged = not mode

    def forward(self, x):
        low_rank = 0 if self.merged else dropout(x, self.rate, self.training) @ (self.b @ self.a).T
        return super().forward(x) + low_rank


class Precomputing(nn.Linear):
    """As the first LeViT, it cannot be evaluated without its `train(False)`."""

    @torch.no_grad()
    def train(self, mode=True):
        self.table = None if mode else self.weight.tanh()
        return super().train(mode)

    def forward(self, x):
        return x @ (self.weight.tanh() if self.training else self.table)


class Remembering(nn.Module):
    """Only a pass in training mode clears what it keeps of its child."""

    def __init__(self):
        super().__init__()
        self.inner, self.kept = nn.Linear(8, 8), None

    def forward(self, x):
        if self.training or self.kept is None:
            weight = self.inner.weight * 2
            self.kept = None if self.training else weight.detach()
        return x @ (weight if self.training else self.kept)


CACHING = [Merging, lambda: Precomputing(8, 8), Remembering]


@pytest.mark.parametrize("train", [None, lambda model, x, y: (descend()(model, x, y), model.eval())])
@pytest.mark.parametrize("layer", CACHING)
def test_a_layer_that_merges_or_caches_in_evaluation_mode(layer, train, caplog):
    assert_trains_as_torch(lambda: mlp(seeded(layer)), train=train)
    assert not caplog.text


def hooked():
    model = mlp()
    model[0].weight.mask = torch.arange(6) < 3
    model[0].weight.register_hook(lambda gradient: gradient * model[0].weight.mask)
    model[2].weight.register_post_accumulate_grad_hook(lambda weight: weight.grad.mul_(0.5) is None or None)
    model[2].register_full_backward_hook(lambda _, inputs, __: (2 * inputs[0],))
    return model


@pytest.mark.parametrize(
    "make", [*(lambda each=each: mlp(seeded(each)) for each in CACHING), hooked, lambda: mlp(Merging(0.5))]
)
def test_the_servers_gradients_are_the_slopes_of_its_logits(make):
    network, x, random = network_of(make()), ROWS[0].numpy(), np.random.default_rng(0)
    model, direction = network.vector() + 0.1, random.normal(size=network.size)
    totals = []
    # Infinite weights must leave nothing behind either.
    for vector in (model + 1e-3 * direction, model * np.inf, model - 1e-3 * direction, model):
        network.load_vector(vector)
        totals.append(network.logits(x)[:, 0].sum())
    terms = network.gradients(x, None, [np.eye(3)[[0] * len(x)]])
    slope = sum(term @ direction[place] for _, place, term in terms)
    assert slope == pytest.approx((totals[0] - totals[2]) / 2e-3, rel=0.01)


@pytest.mark.parametrize("train", [None, descend()])
def test_gradient_hooks_run_once_in_each_step(train):
    assert_trains_as_torch(hooked, train=train)


def test_gradient_hooks_reach_another_process(tmp_path):
    Scratch(tmp_path).publish(hooked())
    found, expected = pickle.loads((tmp_path / ".federation").read_bytes()), hooked()
    for model in (found, expected):
        descend()(model, *ROWS)
    assert_same(found, expected, 0)


def test_dp_sgd_refuses_a_gradient_hook_by_name():
    with pytest.raises(fedveil.InputError, match=r'"0\.weight" has a gradient hook'):
        simulate(hooked(), FAINT)


def test_an_optimiser_within_the_backward_pass_steps():
    def make():
        model = mlp()
        optimizers = {each: torch.optim.SGD([each], 0.1) for each in model.parameters()}
        for each in optimizers:
            each.register_post_accumulate_grad_hook(
                lambda p: optimizers[p].step() or optimizers[p].zero_grad()
            )
        return model

    assert_trains_as_torch(make)


@pytest.mark.parametrize("once", [True, False])
def test_hooks_that_a_loop_registers_neither_pile_up_nor_vanish(once):
    def halve(model):
        model[0].weight.register_hook(lambda gradient: gradient / 2)
        model[1].register_forward_hook(lambda _, __, output: output / 2)

    def train(model, x, y):
        if not once or model not in seen:
            halve(model)
        seen.append(model)
        descend()(model, x, y)

    seen, expected = [], mlp()
    halve(expected)
    descend(steps=9)(expected, *ROWS)
    assert_same(simulate(mlp(), {"rounds": 3}, [ROWS], train=train).model, expected)


def test_returned_weights_are_taken_under_pefts_names_and_refused_under_others():
    def make():
        model = mlp(nn.Sequential())
        model[1].default = nn.Linear(8, 8)
        return model

    def renaming(old, new):
        def train(model, x, y):
            descend()(own := copy.deepcopy(model), x, y)
            return {"state": {name.replace(old, new): each for name, each in own.state_dict().items()}}

        return train

    assert_trains_as_torch(make, train=renaming(".default", ""))
    for old, new in (("default", "other"), (".", "_")):
        with pytest.raises(fedveil.InputError, match=r'returned "(1\.other\.|0_)weight", which is no name'):
            simulate(make(), train=renaming(old, new))


class Shifting(nn.Module):
    """`keep` decides where its running mean lies. `last` only records a pass."""

    def __init__(self, keep):
        super().__init__()
        self.mean, self.last = keep(torch.zeros(8)), torch.zeros(8)

    def forward(self, x):
        mean, self.last = self.mean[0] if isinstance(self.mean, list) else self.mean, x[0].detach()
        if self.training:
            mean.data.lerp_(x.detach().mean(0), 0.5)
        return x - mean


@pytest.mark.parametrize("train", [None, descend()])
@pytest.mark.parametrize("keep", [lambda mean: mean, lambda mean: nn.Parameter(mean, requires_grad=False)])
def test_state_outside_buffers_is_exchanged_and_saved(keep, train):
    assert_trains_as_torch(lambda: mlp(Shifting(keep)), train=train)
    assert network_of(mlp(Shifting(keep))).running.names == ["1.mean"]
    with pytest.raises(fedveil.InputError, match=r'"1\.mean", and dp-sgd'):
        simulate(mlp(Shifting(keep)), FAINT)


class Annealing(nn.Module):
    steps = 0

    def forward(self, x):
        self.steps += self.training
        return x / (1 + self.steps)


def tied_by_data():
    model = mlp(nn.Linear(8, 8), nn.Linear(8, 8))
    model[2].weight.data = model[1].weight.data.T
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mlp(Shifting(lambda mean: [mean])), 'layer "1", which has other values in mean'),
        (lambda: mlp(Annealing()), 'layer "1", which has other values in steps'),
        (tied_by_data, r'weight" differs'),
    ],
)
def test_what_would_be_lost_is_refused_and_the_model_left_as_it_was(make, message, tmp_path):
    model = make()
    with pytest.raises(fedveil.InputError, match=message):
        simulate(model)
    assert not list(tmp_path.iterdir())
    assert torch.equal(model(ROWS[0]), make()(ROWS[0]))


def annealing(input_shape, classes):
    return nn.Sequential(nn.Linear(*input_shape, classes), Annealing())


def test_a_factorys_model_is_checked_too():
    with pytest.raises(fedveil.InputError, match='layer "1"'):
        fedveil.run(PLAIN | {"model.name": f"{__name__}:annealing"})


def test_the_check_leaves_gradients_modes_and_generators_alone():
    model = mlp(nn.BatchNorm1d(8), nn.Dropout(), nn.Dropout().eval())
    cross_entropy(model(ROWS[0]), ROWS[1]).backward()
    before, gradient, state = copy.deepcopy(model), model[0].weight.grad.clone(), torch.get_rng_state()
    simulate(model)
    assert_same(model, before, 0)
    assert model[0].weight.grad.equal(gradient) and torch.get_rng_state().equal(state)
    assert [each.training for each in model] == [each.training for each in before]


@pytest.mark.parametrize("in_evaluation", [False, True])
def test_random_numbers_that_no_seed_reaches_are_no_difference(in_evaluation):
    model, random = mlp(), np.random.default_rng(0)
    model[0].register_forward_hook(
        lambda layer, _, x: x * random.uniform(0.5, 1) if layer.training or in_evaluation else x
    )
    assert simulate(model).summary["test_accuracy"] > 0.5


def test_a_loaded_backbone_trains_except_for_its_frozen_batch_norm():
    trains = nn.Sequential(
        nn.Linear(8, 8), nn.Dropout(), nn.BatchNorm1d(8), nn.BatchNorm1d(8).requires_grad_(False)
    )
    frozen = copy.deepcopy(trains).requires_grad_(False)
    found = network_of(mlp(trains.eval(), frozen.eval())).train().predictor
    assert [each.training for each in (*found[1], *found[2])] == [True] * 3 + [False] * 5


def test_dp_sgd_trains_past_a_batch_norm_in_evaluation_mode():
    def make():
        model = mlp(nn.BatchNorm1d(8).eval())
        model[1].running_var *= 3
        return model

    assert_trains_as_torch(make, FAINT)
    with pytest.raises(fedveil.InputError, match="is a BatchNorm1d"):
        simulate(mlp(nn.BatchNorm1d(8, track_running_stats=False).eval()), FAINT)


def test_a_complex128_buffer_is_saved_and_loaded():
    def make(phase):
        model = mlp()
        model.register_buffer("phases", torch.tensor([phase], dtype=torch.complex128))
        return model

    load_model(simulate(make(0.1 + 2j)).folder, loaded := network_of(make(0)))
    assert loaded.predictor.phases.item() == 0.1 + 2j
