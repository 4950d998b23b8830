"""`fedveil.simulate`: the arguments, the run folder and the transports."""

import copy
import json
import random
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import fedveil
from fedveil._report import write_report
from fedveil_core.config.schema import RULES
from fedveil_core.storage.files import read_records
from support.own_models import (
    CLIENTS,
    FULL_BATCH,
    PLAIN,
    TEST,
    VALIDATION,
    assert_same,
    blobs,
    descend,
    fedavg_by_hand,
    mlp,
    seeded,
    simulate,
)


class OneByOne(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, at):
        return self.x[at].numpy(), int(self.y[at])


def test_fedavg_gives_the_model_of_a_hand_written_loop_and_leaves_the_given_one_alone():
    model = mlp(nn.BatchNorm1d(8))
    before, state = copy.deepcopy(model), torch.get_rng_state()
    result = simulate(model, FULL_BATCH | {"rounds": 4})
    assert torch.equal(torch.get_rng_state(), state)
    assert_same(model, before, 0)
    assert model.training and not result.model.training and type(result.model) is nn.Sequential
    assert_same(result.model, fedavg_by_hand(model, [descend()] * 4))
    correct = result.model(TEST[0]).argmax(1) == TEST[1]
    assert result.summary["test_accuracy"] == pytest.approx(correct.float().mean())


@pytest.mark.parametrize(
    "form",
    [
        TensorDataset,
        OneByOne,
        lambda x, y: (x.numpy(), y.numpy().astype(np.uint8)),
        lambda x, y: [x.tolist(), y.float()[:, None]],
        lambda x, y: list(zip(x, y, strict=True)),
        lambda x, y: Subset(TensorDataset(x.flip(0), y.flip(0)), range(len(y))[::-1]),
        lambda x, y: Subset(
            Subset(OneByOne(x.flip(0), y.flip(0)), range(len(y))[::-1]), torch.arange(len(y))
        ),
        lambda x, y: ConcatDataset([TensorDataset(x[:7], y[:7]), OneByOne(x[7:], y[7:])]),
    ],
)
def test_every_form_of_the_same_rows_gives_the_same_model(form):
    settings = {"aggregation.rule": "fbs", "attack.kind": "backdoor", "model.generator": True}
    settings |= {"evaluation.baselines": True, "evaluation.local_accuracy": True}
    found = simulate(mlp(), settings, [form(*pair) for pair in CLIENTS], form(*VALIDATION), form(*TEST))
    expected = simulate(mlp(), settings)
    assert_same(found.model, expected.model, 0)
    for key in ("baselines", "backdoor_success", "local_accuracy", "counterfactuals"):
        assert found.summary[key] == expected.summary[key] is not None


def test_a_dataset_is_never_held_whole(monkeypatch):
    monkeypatch.setattr("fedveil._parties.assembly._VALIDATION_BYTES", 0)

    class Batched(OneByOne):
        def __getitems__(self, positions):
            sizes.append(len(positions))
            return [self[at] for at in positions]

    sizes, data = [], Batched(*blobs(3000))
    settings = {"aggregation.rule": "fbs", "planes.evaluation": "first-order", "attack.kind": "backdoor"}
    simulate(mlp(nn.BatchNorm1d(8)), settings | {"training.epochs": 0.1}, [data] * 2, data, data)
    assert sum(sizes) > 4 * 3000 and max(sizes) <= 1024


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.float64, torch.bfloat16])
def test_inputs_reach_the_model_as_given(dtype):
    def spy(_, given):
        seen.extend(given[0])
        return given[0].flatten(1).float()

    seen, model = [], mlp()
    x = (torch.arange(72).view(12, 2, 3) ** 5 + (0.1 if dtype.is_floating_point else 0)).to(dtype)
    model.register_forward_pre_hook(spy)
    rows = x, torch.arange(12) % 3
    simulate(model, {"aggregation.rule": "fbs"}, [rows, TensorDataset(*rows)], rows, rows)
    assert {row.dtype for row in seen} == {dtype}
    assert {repr(row.tolist()) for row in seen} == {repr(row.tolist()) for row in x}


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_takes_a_model_with_buffers(rule):
    clients = [blobs(24, seed) for seed in range(11)]
    settings = {"aggregation.rule": rule, "rounds": 2, "attack.kind": "label-flip"}
    result = simulate(mlp(nn.BatchNorm1d(8)), settings, clients)
    assert result.summary["test_accuracy"] > 0.7 and result.model[1].num_batches_tracked > 0


def test_the_folder_is_an_ordinary_one_and_clients_keep_their_names():
    names = ["St. Mary's", "Zürich <b>", 7]
    result = simulate(mlp(), clients=dict(zip(names, CLIENTS, strict=True)), test=None, out="run")
    (record,) = read_records(result.folder / "rounds.jsonl")
    weights = {name: entry["weight"] for name, entry in record["clients"].items()}
    assert weights == pytest.approx({"St. Mary's": 30 / 135, "Zürich <b>": 45 / 135, "7": 60 / 135})
    assert result.summary["test_accuracy"] is None and result.summary["validation_accuracy"] > 0.5
    saved = {key.removeprefix("predictor."): v for key, v in load_file("run/model.safetensors").items()}
    torch.testing.assert_close(saved, dict(result.model.state_dict()))
    assert "Zürich <b>" not in write_report(result.folder).read_text()
    again = fedveil.resume("run")
    assert again.summary == result.summary
    with pytest.raises(fedveil.InputError, match=r"module that fedveil\.simulate was given"):
        _ = again.model
    with pytest.raises(fedveil.InputError, match="not empty"):
        simulate(mlp(), out="run")


def test_an_interrupted_run_continues_when_simulate_is_called_again():
    def failing(model, x, y):
        calls.append(1)
        descend()(model, x / (len(calls) != 5 or {}["oops"]), y)

    calls, settings = [], {"rounds": 3}
    with pytest.raises(fedveil.InputError, match=r"simulate with out='run'"):
        simulate(mlp(), settings, train=failing, out="run")
    with pytest.raises(fedveil.InputError, match=r"simulate with out='run'"):
        fedveil.resume("run")
    with pytest.raises(fedveil.InputError, match="not empty"):
        simulate(mlp(), {"rounds": 4}, train=failing, out="run")
    result = simulate(mlp(), settings, train=failing, out="run")
    assert len(calls) == 5 + 6
    assert_same(result.model, fedavg_by_hand(mlp(), [descend()] * 3))


def test_run_and_resume_give_the_model_too():
    result = fedveil.run({"rounds": 1, "transport": "inprocess", "encryption.scheme": "none"}, out="run")
    assert torch.equal(
        result.model.first.weight, load_file("run/model.safetensors")["predictor.first.weight"]
    )
    assert_same(fedveil.resume("run").model, result.model, 0)


def test_a_presets_model_and_data_give_way_to_the_arguments(tmp_path):
    (tmp_path / "my.toml").write_text(
        'rounds = 1\nclients = 9\nencryption.scheme = "none"\nmodel.name = "mlp"\ndata.name = "digits"'
    )
    result = fedveil.simulate(mlp(), CLIENTS, VALIDATION, config="my.toml")
    assert result.summary["parameters"] == 6 * 8 + 8 + 8 * 3 + 3


NOTEBOOK = """
import json, torch, fedveil
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2)
    def forward(self, x): return self.head(self.norm(x))
class Points(torch.utils.data.Dataset):
    def __init__(self, count): self.count = count
    def __len__(self): return self.count
    def __getitem__(self, at): return torch.tensor([at % 2, at / 9]), at % 2
class ByNorm(fedveil.Rule):
    def decide(self, cohort): return fedveil.Decision(cohort.norms)
def train(model, x, y):
    torch.nn.functional.cross_entropy(model(x + torch.rand(x.shape)), y).backward()
    return {name: p - p.grad for name, p in model.named_parameters()}
model, config = Net(), {"rounds": 2, "encryption.scheme": "none", "aggregation.rule": "__main__:ByNorm"}
for transport in ({}, {"transport": "grpc"}):
    clients = {"Zürich": Points(8), "St. Mary's": Points(12)}
    trained = fedveil.simulate(model, clients, Points(10), config=config | transport, train=train).model
    assert type(trained) is Net and not torch.equal(trained.head.weight, model.head.weight)
    print(json.dumps([value.tolist() for value in trained.state_dict().values()]))
"""


def test_a_notebooks_model_dataset_rule_and_hook_give_the_same_over_grpc():
    done = subprocess.run([sys.executable, "-c", NOTEBOOK], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    in_process, over_grpc = map(json.loads, done.stdout.splitlines())
    assert over_grpc == in_process


def test_what_cannot_leave_the_process_works_by_default_and_is_refused_over_grpc():
    data = OneByOne(*CLIENTS[0])
    data.lock = threading.Lock()
    assert simulate(mlp(), clients=[data, data]).summary["untrained"] is None
    with pytest.raises(fedveil.InputError, match=r'(?s)rows of client-1 .*lock.*transport = "inprocess"'):
        simulate(mlp(), {"transport": "grpc"}, [data, data])


X, Y = CLIENTS[0]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(())


@pytest.mark.parametrize(
    ("client", "message"),
    [
        (DataLoader(TensorDataset(X, Y)), r"DataLoader\. Give its \.dataset"),
        (Stream(), "IterableDataset"),
        (X, r"Dataset or a pair \(x, y\), not Tensor"),
        ((X, Y[1:]), r"29 labels, and inputs of shape \(30, 6\)"),
        ((X[:0], Y[:0]), "no rows"),
        ((X, Y + 1), "label 3, and the model tells 3 classes apart"),
        ((X, Y - 1), "label -1"),
        ((X, Y / 2), "label 0.5"),
        ((X, nn.functional.one_hot(Y)), r"one-hot labels, y\.argmax\(1\)"),
        ((X, ["a"] * 30), "array of numbers"),
        ((X.double(), Y), r"float64 of shape \(6,\), and those of validation are float32"),
        ([(X[0], 0), (X[1], 1), (X[2, :4], 2)], r"item 2 .* shape \(4,\).* Pad"),
        (TensorDataset(X, X, Y), "one is 3 values"),
        ([{"x": X[0], "y": 0}] * 3, "one is a dict"),
        (OneByOne(X[:9], Y), r"(?s)IndexError.*test_simulate\.py, line \d+, in __getitem__"),
    ],
)
def test_bad_rows_are_refused_by_name_before_a_folder_is_made(client, message, tmp_path):
    with pytest.raises(fedveil.InputError, match=message) as refusal:
        simulate(mlp(), clients={"a": CLIENTS[1], "b": client})
    assert "clients['b']" in str(refusal.value) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": nn.Linear}, "an instance, not the class"),
        ({"model": mlp().requires_grad_(False)}, "trainable parameters"),
        ({"clients": TensorDataset(X, Y)}, "a list, or a dict by name"),
        ({"clients": {"a/b": CLIENTS[0]}}, "no slash"),
        ({"clients": {"Server": CLIENTS[0]}}, "taken by another party"),
        ({"clients": {"a": CLIENTS[0], "A": CLIENTS[0]}}, "would share a folder"),
        ({"train": "adam"}, "must be a function"),
        ({"settings": {"clients": 8}}, "3 clients from its arguments. Remove clients"),
        ({"settings": {"data.partition": "iid"}}, "Remove data.partition"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(fedveil.InputError, match=message):
        simulate(**{"model": mlp()} | arguments)


def test_token_ids_get_no_generator():
    model = seeded(lambda: nn.Sequential(nn.EmbeddingBag(9, 4), nn.Linear(4, 3)))
    rows = torch.arange(36).view(12, 3) % 9, torch.arange(12) % 3
    settings = {"aggregation.rule": "fbs-paper"}
    with pytest.raises(fedveil.InputError, match=r"inputs are int64\.\nSet model\.generator = false"):
        simulate(model, settings, [rows] * 2, rows, rows)
    settings |= {"model.generator": False, "aggregation.planes": "error"}
    assert simulate(model, settings, [rows] * 2, rows, rows).summary["untrained"] is None


def interrupted(settings=None, clients=CLIENTS):
    with pytest.raises(fedveil.InputError, match="ZeroDivisionError"):
        simulate(mlp(), settings, clients, train=lambda *_: 1 / 0, out="run")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"model": mlp(nn.ReLU())}, "the model's layers"),
        ({"clients": [(X[1:], Y[1:]), *CLIENTS[1:]]}, r"the number of rows of clients\[0\]"),
        ({"clients": [(X, Y.flip(0)), *CLIENTS[1:]]}, r"the labels of clients\[0\]"),
        ({"clients": [OneByOne(2 * X, Y), *CLIENTS[1:]]}, r"the inputs of clients\[0\]"),
        ({"validation": blobs(90, 12)}, "the inputs of validation"),
    ],
)
def test_an_unfinished_run_is_not_continued_with_another_model_or_other_rows(other, message, caplog):
    interrupted()
    with pytest.raises(fedveil.InputError, match=f"{message} changed"):
        simulate(**{"model": mlp()} | other, out="run")
    assert "continuing" not in caplog.text
    other_weights = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    assert simulate(other_weights, out="run").summary["untrained"] is None
    assert "continuing the unfinished run in run" in caplog.text


def test_under_dp_no_digest_of_a_clients_rows_is_stored_and_a_newer_format_is_refused(tmp_path):
    interrupted(settings := {"dp.mechanism": "update", "dp.sigma": 1.0})
    stored = json.loads((path := tmp_path / "run/given.json").read_text())
    assert [value for what, value in stored["digests"].items() if "clients" in what] == ["30", "45", "60"]
    path.write_text(json.dumps(stored | {"format": 2}))
    with pytest.raises(fedveil.InputError, match=r"given\.json"):
        simulate(mlp(), settings, out="run")


class Jittered(OneByOne):
    def __init__(self, draw):
        super().__init__(X, Y)
        self.draw = draw

    def __getitem__(self, at):
        return self.x[at] + self.draw(), self.y[at]


def test_a_dataset_with_a_generator_of_its_own_continues():
    clients = [Jittered(np.random.default_rng().random)]
    interrupted(clients=clients)
    assert simulate(mlp(), clients=clients, out="run").summary["untrained"] is None


@pytest.mark.parametrize("draw", [random.random, np.random.random, lambda: torch.rand(())])
def test_augmentation_from_a_global_generator_repeats(draw):
    first = simulate(mlp(), None, [Jittered(draw)], Jittered(draw), Jittered(draw))
    draw()
    second = simulate(mlp(), None, [Jittered(draw)], Jittered(draw), Jittered(draw))
    assert_same(first.model, second.model, 0)
    assert first.summary["test_accuracy"] == second.summary["test_accuracy"]
    assert not torch.equal(first.model[0].weight, simulate(mlp(), None, [(X, Y)]).model[0].weight)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_autograd_and_autocast_modes_change_nothing(mode):
    def models():
        own = simulate(mlp(nn.BatchNorm1d(8)), {"aggregation.rule": "fbs"}).model
        built_in = fedveil.run(PLAIN | {"model.name": "mlp", "transport": "inprocess"}).model
        return nn.ModuleList([own, simulate(mlp(), train=descend()).model, built_in])

    with mode():
        found = models()
    assert_same(found, models(), 0)


@pytest.mark.parametrize("form", [lambda x, y: (x, y), TensorDataset, OneByOne])
def test_a_row_that_is_not_finite_is_named(form, caplog):
    x, y = blobs(600)
    x[[300, 599], 2] = torch.tensor([torch.nan, torch.inf])
    simulate(mlp(), clients={"a": CLIENTS[0], "b": form(x, y)})
    assert "row 300 of clients['b'] holds NaN or an infinity (such rows: 2 of 600)" in caplog.text
    assert caplog.text.count("holds NaN") == 1
