"""`simulate` with a user's loss, metrics and collator, against hand-written torch."""

import copy
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector as flat
from torch.nn.utils.rnn import pad_sequence

import fedveil
from fedveil_core.storage.files import read_records

PLAIN = {"encryption.scheme": "none", "aggregation.rule": "fedavg", "rounds": 2, "training.steps": 2}
WHOLE_BATCHES = PLAIN | {"training.batch_size": 1000, "training.clip": 1e6, "training.learning_rate": 0.05}
SHIELDS = PLAIN | {"aggregation.rule": "fbs"}


def pairs(count, seed):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return x, x[:, 0] - 2 * x[:, 1]


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 1))


def squared(model, batch):
    x, y = batch
    return (model(x)[:, 0] - y) ** 2


def cox(model, batch):
    x, time, event = batch
    order = time.argsort(descending=True)
    risk, event = model(x)[order, 0], event[order]
    return -((risk - risk.logcumsumexp(0)) * event).sum() / event.sum()


def survival(count, seed):
    x, y = pairs(count, seed)
    return x, (-y).exp(), (x[:, 3] > -1).float()


def by_hand(model, batches, loss):
    """FedAvg with whole batches, as WHOLE_BATCHES has it. Each batch comes with its number of rows."""
    model = copy.deepcopy(model)
    for _ in range(2):
        trained = []
        for batch, _ in batches:
            optimizer = torch.optim.SGD((local := copy.deepcopy(model)).parameters(), 0.05)
            for _ in range(2):
                optimizer.zero_grad()
                loss(local, batch).mean().backward()
                optimizer.step()
            trained.append(flat(local.parameters()).detach())
        rows = torch.tensor([float(count) for _, count in batches])
        nn.utils.vector_to_parameters(rows / rows.sum() @ torch.stack(trained), model.parameters())
    return model


def assert_same(found, expected):
    torch.testing.assert_close(flat(found.parameters()), flat(expected.parameters()), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("rows", "loss"), [(pairs, squared), (survival, cox)])
def test_fedavg_gives_the_model_of_a_hand_written_loop(rows, loss, tmp_path):
    clients, test = [rows(count, count) for count in (12, 20, 30)], rows(25, 9)

    def metrics(model, batches):
        return {"rows": sum(len(batch[0]) for batch in batches), "<b>": torch.tensor(np.nan)}

    result = fedveil.simulate(
        mlp(), clients, None, test, config=WHOLE_BATCHES, loss=loss, metrics=metrics, out=tmp_path
    )

    expected = by_hand(mlp(), [(batch, len(batch[0])) for batch in clients], loss)
    assert_same(result.model, expected)
    assert_same(fedveil.load_model(tmp_path, mlp()), expected)
    own = pytest.approx(loss(expected, test).mean().item(), rel=1e-4)
    assert result.summary["metrics"] == {"loss": own, "rows": 25, "<b>": None, "measured_on": "test"}
    assert "Loss by round" in (tmp_path / "report.html").read_text()


def test_rows_are_dicts_of_tensors_that_differ_in_length(tmp_path):
    def collate(items):
        return {key: pad_sequence([item[key] for item in items], batch_first=True) for key in items[0]}

    def loss(model, batch):
        errors = (model(batch["steps"])[..., 0] - batch["target"]) ** 2
        return (errors * batch["mask"]).sum(1) / batch["mask"].sum(1)

    def rows(seed):
        parts = (pairs(length, seed + length) for length in range(1, 7))
        return [{"steps": x, "target": y, "mask": torch.ones(len(y))} for x, y in parts]

    clients = [rows(seed) for seed in (10, 20, 30)]
    result = fedveil.simulate(
        mlp(), clients, rows(0), config=WHOLE_BATCHES, loss=loss, collate=collate, out=tmp_path
    )

    assert_same(result.model, by_hand(mlp(), [(collate(own), 6) for own in clients], loss))
    with pytest.raises(fedveil.InputError, match="collate"):
        fedveil.simulate(mlp(), clients, rows(0), config=PLAIN, loss=loss, out=tmp_path / "unpadded")


@pytest.mark.parametrize(("rows", "loss"), [(pairs, squared), (survival, cox)])
@pytest.mark.parametrize("attack", ["shuffled-targets", "inverted-loss"])
def test_shields_take_the_weight_of_an_attacker_on_any_loss(rows, loss, attack, tmp_path):
    config = SHIELDS | {"rounds": 8, "attack.kind": attack, "training.learning_rate": 0.1}
    clients = [rows(64, seed) for seed in range(4)]

    result = fedveil.simulate(mlp(), clients, rows(128, 9), config=config, loss=loss, out=tmp_path)

    assert result.summary["attacker_last_weight"] < 0.1


def test_an_error_point_is_the_true_mean_loss_after_a_short_step(tmp_path):
    clients, validation = [pairs(20, seed) for seed in range(3)], pairs(40, 9)
    config = WHOLE_BATCHES | {
        "rounds": 1,
        "training.steps": 1,
        "training.learning_rate": 1e-3,
        "planes.record": True,
    }
    fedveil.simulate(mlp(), clients, validation, config=config, loss=squared, out=tmp_path)

    before = squared(model := mlp(), validation).detach()
    squared(model, clients[0]).mean().backward()
    torch.optim.SGD(model.parameters(), 1e-3).step()
    halves = before.argsort().view(2, -1)
    [record] = read_records(tmp_path / "rounds.jsonl")
    start, point = record["global"]["error_point"], record["clients"]["client-1"]["error_point"]
    np.testing.assert_allclose(start, before[halves].mean(1), rtol=1e-5)
    change = (squared(model, validation).detach() - before)[halves].mean(1)
    np.testing.assert_allclose(np.subtract(point, start), change, rtol=0.02)


@pytest.mark.parametrize("attack", ["orthogonal", "validation-aware", "conforming", "adaptive"])
def test_an_informed_attack_raises_any_loss_under_fedavg(attack, tmp_path):
    clients, validation = [pairs(32, seed) for seed in range(3)], pairs(32, 9)

    def final(kind):
        config = PLAIN | {"attack.kind": kind, "rounds": 4}
        result = fedveil.simulate(
            mlp(nn.BatchNorm1d(8)), clients, validation, config=config, loss=squared, out=tmp_path / kind
        )
        return result.summary["metrics"]["loss"]

    assert final(attack) > final("none")


def test_a_hook_that_asks_gets_the_round_its_name_and_a_loader(tmp_path):
    calls = []

    def train(model, loader, name, round):
        calls.append((round, name, len(loader.dataset), [len(x) for x, _ in loader]))
        model[0].bias.data += 1

    clients = {"north": pairs(5, 0), "south": pairs(4, 1)}
    config = PLAIN | {"training.batch_size": 3}
    fedveil.simulate(mlp(), clients, None, config=config, train=train, loss=squared, out=tmp_path)

    each_round = [("north", 5, [3, 2]), ("south", 4, [3, 1])]
    assert calls == [(number, *call) for number in (1, 2) for call in each_round]


def test_a_classifier_keeps_its_metrics_beside_a_users_and_needs_no_validation_rows(tmp_path):
    x, y = pairs(30, 0)
    rows = x, (y > 0).long()

    def metrics(model, batches):
        return {"hits": sum((model(x).argmax(1) == y).sum() for x, y in batches)}

    result = fedveil.simulate(
        nn.Linear(4, 2), [rows, rows], None, rows, config=PLAIN, metrics=metrics, out=tmp_path
    )

    found = result.summary["metrics"]
    assert found["hits"] == pytest.approx(30 * found["accuracy"])
    assert found["loss"] == pytest.approx(
        nn.functional.cross_entropy(result.model(x), rows[1]).item(), rel=1e-5
    )


@pytest.mark.parametrize("evaluation", ["first-order", "exact"])
def test_memory_does_not_grow_with_the_square_of_the_classes(evaluation, tmp_path):
    classes = 5_000
    rows = pairs(8, 0)[0][:, :1], torch.arange(8) * (classes // 8)
    config = SHIELDS | {"rounds": 1, "planes.evaluation": evaluation, "attack.kind": "orthogonal"}
    config |= {"planes.disclosure": "rows"} if evaluation == "exact" else {}
    tracemalloc.start()
    try:
        fedveil.simulate(nn.Linear(1, classes), [rows] * 3, rows, config=config, out=tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak < 100 * 8 * classes * 8


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.steps = 0

    def forward(self, x):
        self.steps += self.training
        return super().forward(x) * (1 + self.steps)


class Centring(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.is_set = False

    def forward(self, x):
        if not self.is_set:
            self.bias.data, self.is_set = x.mean()[None], True
        return super().forward(x)


DP = {"dp.mechanism": "dp-sgd", "dp.epsilon": 3}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": {"attack.kind": "label-flip"}}, '"label-flip" is for classification only'),
        ({"config": {"aggregation.rule": "fbs-paper"}}, '"fbs-paper" is for classification only'),
        ({"config": {"repair.backdoor": True}}, "repair.backdoor = true is for classification only"),
        ({"config": {"aggregation.rule": "fbs"}, "validation": None}, "validation is None"),
        ({"config": {"aggregation.rule": "fltrust"}, "validation": None}, "validation is None"),
        (
            {"config": DP, "loss": lambda model, batch: squared(model, batch).mean()},
            "one number for the batch",
        ),
        (
            {"config": DP, "loss": lambda model, batch: model(batch[0]).softmax(0)},
            "depends on the other rows",
        ),
        (
            {"loss": lambda model, batch: (model(batch[0]) - batch[1]) ** 2},
            "pairs every row with every other",
        ),
        ({"loss": lambda model, batch: 1.0}, "returned a float"),
        ({"loss": nn.MSELoss()}, "takes outputs and targets"),
        ({"metrics": lambda model, batches: 0.5}, "must return a dict"),
        (
            {
                "config": {"attack.kind": "shuffled-targets"},
                "loss": lambda model, batch: model(batch[0]) ** 2,
            },
            "would do nothing",
        ),
        ({"model": Centring(), "config": DP, "validation": None}, "from the first rows that it sees"),
        ({"model": Counting()}, "would not train this model as plain torch does"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(changes, message, tmp_path):
    arguments = {
        "model": mlp(),
        "clients": [pairs(8, 0)] * 3,
        "validation": pairs(8, 1),
        "loss": squared,
    } | changes
    with pytest.raises(fedveil.InputError, match=message):
        fedveil.simulate(**arguments | {"config": PLAIN | changes.get("config", {})}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_dp_sgd_clips_each_rows_gradient_as_autograd_gives_it(tmp_path):
    x, y = pairs(10, 0)
    y[3] = np.nan
    config = PLAIN | {"rounds": 1, "training.steps": 1, "dp.mechanism": "dp-sgd", "dp.sample_rate": 1.0}
    config |= {"dp.sigma": 1.0, "dp.clip": 3.0, "dp.reproducible": True, "training.learning_rate": 1.0}

    def trained(loss, name):
        result = fedveil.simulate(mlp(), [(x, y)], pairs(8, 1), config=config, loss=loss, out=tmp_path / name)
        return flat(result.model.parameters())

    # The same seed draws the same noise, and a loss without a gradient leaves that alone.
    step = trained(lambda model, batch: 0 * model(batch[0]), "noise") - trained(squared, "real")

    model = mlp()
    rows = torch.stack(
        [
            flat(torch.autograd.grad(squared(model, (x[[at]], y[[at]])), model.parameters()))
            for at in range(10)
            if at != 3
        ]
    )
    norms = rows.norm(dim=1, keepdim=True)
    assert norms.min() < 3 < norms.max()
    torch.testing.assert_close(step, (rows * (3 / norms).clamp(max=1)).sum(0) / 10, atol=1e-5, rtol=0)
