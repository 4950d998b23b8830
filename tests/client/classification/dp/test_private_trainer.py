"""The noise that a client adds, and the budget that it keeps."""

import json
import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant
from scipy import stats

from fedveil_bench.networks import initial_network
from fedveil_client.classification.dp.trainer import PrivateClassTrainer
from fedveil_client.classification.trainer import ClassTrainer
from fedveil_client.dp.ledger import BudgetExhausted
from fedveil_core.config import build_config
from fedveil_core.data.lazy import changed, joined
from fedveil_core.data.rows import Rows, Task
from fedveil_core.errors import FedveilError, InputError
from fedveil_core.privacy import plan_privacy

both_mechanisms = pytest.mark.parametrize("mechanism", ["dp-sgd", "update"])


def some_rows(count=200):
    x = np.random.default_rng(0).normal(size=(count, 6)).astype(np.float32)
    return Rows(x, (x[:, 0] + x[:, 1] > 0).astype(np.int64))


class Client:
    def __init__(self, folder, settings=(), *, rows=None, name="client-1"):
        defaults = {"rounds": 4, "dp": {"mechanism": "dp-sgd", "sigma": 2.0, "reproducible": True}}
        self.config = build_config(defaults, dict(settings))
        self.plan, self.ledger = plan_privacy(self.config), folder / "ledgers" / f"{name}.json"
        self.network = initial_network(self.config, Task((6,), 2))
        self.model, self.rows = self.network.vector(), some_rows() if rows is None else rows
        self.trainer = PrivateClassTrainer(
            self.network,
            self.rows,
            self.config.training,
            self.config.dp,
            plan=self.plan,
            seed=0,
            name=name,
            ledger=self.ledger,
            local=ClassTrainer(self.network, self.rows, self.config.training, seed=0, name=name),
        )

    def update(self, round_number=1):
        return self.trainer.update(self.model, round_number)


@pytest.mark.parametrize("round_number", [1, 3])
@pytest.mark.parametrize(
    ("mechanism", "model", "scale"),
    [
        ("dp-sgd", "quadratic", 0.2 * 8**0.5 / 20),
        ("dp-sgd", "mlp", 0.2 * 8**0.5 / 20),
        ("update", "quadratic", 1),
    ],
)
def test_the_noise_is_gaussian_with_the_scheduled_variance(tmp_path, mechanism, model, scale, round_number):
    # Rows of NaN have no gradient, which leaves the noise alone.
    blank = Rows(np.full((200, 6), np.nan, np.float32), np.zeros(200, np.int64))
    settings = {"dp": {"mechanism": mechanism, "clip": 0.3, "decay": 0.2}}
    settings["model"] = {"name": model, "hidden": 1024, "generator": True}
    client = Client(tmp_path, settings, rows=blank)
    noise = client.update(round_number) / (scale * 2.0 * 0.3 * math.exp(-0.2 * (round_number - 1)))
    for part in np.split(noise, [client.network.predictor_size]):
        assert np.mean(part**2) == pytest.approx(1, abs=0.05)
    assert stats.kstest(noise, "norm").pvalue > 1e-3


def test_batches_are_poisson_samples_and_the_divisor_is_their_expected_size(tmp_path):
    # Equal rows, all clipped, and next to no noise: an update's norm counts the rows drawn.
    same = Rows(np.ones((100, 6), np.float32), np.zeros(100, np.int64))
    settings = {"rounds": 200, "training.steps": 1, "model.generator": False}
    client = Client(
        tmp_path, {**settings, "dp": {"sigma": 1e-5, "clip": 0.01, "sample_rate": 0.02}}, rows=same
    )
    drawn = np.array([np.linalg.norm(client.update(r)) for r in range(1, 201)]) * 2 / (0.2 * 0.01)
    np.testing.assert_allclose(drawn, drawn.round(), atol=1e-2)
    assert drawn.mean() == pytest.approx(2, abs=0.35)
    assert np.mean(drawn < 0.5) == pytest.approx(0.98**100, abs=0.08)
    assert len(json.loads(client.ledger.read_text())["releases"]) == 200


@pytest.mark.parametrize(
    ("training", "optimizer"),
    [
        ({}, torch.optim.SGD),
        ({"momentum": 0.9, "weight_decay": 0.1}, partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1)),
        ({"optimizer": "adam"}, torch.optim.Adam),
        ({"proximal_mu": 5}, torch.optim.SGD),
        ({"optimizer": "adam", "proximal_mu": 5}, torch.optim.Adam),
        ({"optimizer": "adamw", "weight_decay": 0.5}, partial(torch.optim.AdamW, weight_decay=0.5)),
    ],
)
def test_faint_noise_gives_torchs_optimizer_on_clipped_and_weighted_gradients(tmp_path, training, optimizer):
    training = training | {"learning_rate": 0.1, "epochs": 3, "schedule": "cosine", "class_weights": [1, 3]}
    settings = {"training": training, "dp": {"sigma": 1e-6, "sample_rate": 1.0, "clip": 0.5}}
    client = Client(tmp_path, settings | {"model.generator": False}, rows=some_rows(6))
    found, network = client.update(3), client.network
    # Halfway through the four rounds, the cosine has halved the learning rate.
    descent = optimizer(parameters := network.predictor_parameters, lr=0.05)
    start = torch.nn.utils.parameters_to_vector(parameters).detach()
    for _ in range(3):
        descent.zero_grad(set_to_none=True)
        moved = torch.nn.utils.parameters_to_vector(parameters) - start
        (training.get("proximal_mu", 0) / 2 * moved.square().sum()).backward()
        for x, label in zip(torch.tensor(client.rows.x), torch.tensor(client.rows.y), strict=True):
            loss = torch.nn.functional.cross_entropy(network.predictor(x[None])[0], label)
            gradients = torch.autograd.grad(loss, parameters, retain_graph=True)
            norm = torch.cat([each.flatten() for each in gradients]).norm()
            (loss * min(1, 0.5 / norm) * [1, 3][label] / 6).backward()
        descent.step()
    expected = network.vector() - client.model
    assert np.linalg.norm(found - expected) < 5e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(("weights", "largest"), [([1, 5], 5), ([0.25, 0.1], 0.25)])
def test_the_noise_covers_the_largest_class_weight_even_if_no_row_has_it(tmp_path, weights, largest):
    blank = Rows(np.full((200, 6), np.nan, np.float32), np.full(200, np.argmin(weights)))
    settings = {"training": {"steps": 1, "class_weights": weights}, "model.hidden": 1024}
    assert Client(tmp_path, settings, rows=blank).update().std() == pytest.approx(
        0.2 * 2.0 * largest / 20, rel=0.03
    )


def test_epsilon_counts_every_step_of_the_epochs(tmp_path):
    blank = Rows(np.full((200, 6), np.nan, np.float32), np.zeros(200, np.int64))
    client = Client(tmp_path, {"training.epochs": 2, "model.hidden": 1024}, rows=blank)
    steps_taken = (client.update().std() / (0.2 * 2.0 / 20)) ** 2
    assert steps_taken == pytest.approx(20, abs=0.9)
    step = PoissonSampledDpEvent(0.1, GaussianDpEvent(2.0))
    true = PLDAccountant(value_discretization_interval=1e-3).compose(step, 20).get_epsilon(1e-5)
    assert true <= client.trainer.epsilon < 1.02 * true


def test_class_weights_are_never_counted_from_private_rows(tmp_path):
    with pytest.raises(InputError, match="labels of private rows"):
        Client(tmp_path, {"training.class_weights": "balanced"})


@pytest.mark.parametrize("model", ["quadratic", "mlp"])
def test_a_dataset_augments_its_rows_with_secret_random_numbers(tmp_path, model):
    rows, draws = some_rows(10), []
    augmented = changed(joined([rows.x]), lambda x, _: draws.append(torch.rand(()).item()) or x)
    settings = {"model.name": model, "training.steps": 1, "dp": {"reproducible": False, "sample_rate": 1.0}}
    client = Client(tmp_path, settings, rows=Rows(augmented, rows.y))
    for number in (1, 2):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            client.update(number)
    assert len(set(draws)) == 2


@pytest.mark.parametrize("clip", [0.01, 100.0])
def test_update_clips_what_ordinary_training_gives(tmp_path, clip):
    client = Client(tmp_path, {"dp": {"mechanism": "update", "sigma": 1e-6, "clip": clip}})
    trainer = ClassTrainer(client.network, client.rows, client.config.training, seed=0, name="client-1")
    plain = trainer.update(client.model, 1)
    np.testing.assert_allclose(
        client.update(), plain * min(1, clip / np.linalg.norm(plain)), atol=6e-6 * clip
    )


@pytest.mark.parametrize("model", ["quadratic", "mlp"])
def test_private_training_learns_a_predictor_and_a_generator(tmp_path, model):
    settings = {"rounds": 8, "dp.epsilon": 3.0, "training.learning_rate": 0.5}
    client = Client(tmp_path, {**settings, "model": {"name": model, "generator": True}}, rows=some_rows(2000))
    for number in range(1, 9):
        client.model = client.model + client.update(number)
    network, rows = client.network, client.rows
    network.load_vector(client.model)
    assert network.accuracy(rows) > 0.9
    assert network.accuracy(Rows(rows.x + network.shifts(rows.x, 1 - rows.y), 1 - rows.y)) > 0.7


@both_mechanisms
def test_a_model_of_nan_from_the_server_gets_finite_noise_back(tmp_path, mechanism):
    client = Client(tmp_path, {"dp.mechanism": mechanism})
    client.model = np.full_like(client.model, np.nan)
    assert not client.trainer.overflowed
    assert np.isfinite(client.update()).all()
    assert client.trainer.overflowed == (mechanism == "update")


@both_mechanisms
def test_only_the_reproducible_mode_repeats_its_noise(tmp_path, mechanism):
    def twice(reproducible, names=("a", "a")):
        shutil.rmtree(tmp_path / "ledgers", ignore_errors=True)
        settings = {"dp": {"mechanism": mechanism, "reproducible": reproducible}}
        return [Client(tmp_path, settings, name=name).update() for name in names]

    assert np.array_equal(*twice(True))
    assert not np.any(np.equal(*twice(True, names=("a", "b"))))
    assert not np.any(np.equal(*twice(False)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_clients_draw_independent_noise(tmp_path):
    client = Client(tmp_path, {"dp": {"mechanism": "update", "reproducible": False}})
    if (child := os.fork()) == 0:
        try:
            np.save(tmp_path / "child.npy", client.update())
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert abs(np.corrcoef(client.update(), np.load(tmp_path / "child.npy"))[0, 1]) < 0.25


def test_epsilon_follows_the_releases_and_ends_at_the_plans(tmp_path):
    client = Client(tmp_path, {"dp.decay": 0.1})
    # As fedveil 0.1.0 stated them, which did not use dp-accounting.
    released = [0.7371, 1.0726, 1.4036, 1.7602]
    assert client.trainer.epsilon == 0
    for r in range(4):
        client.update(r + 1)
        assert client.trainer.epsilon == pytest.approx(released[r], rel=1e-3)
    assert client.trainer.epsilon == pytest.approx(client.plan.epsilon)


@both_mechanisms
@pytest.mark.parametrize(
    ("settings", "granted", "refused"),
    [
        ({}, [1, 2, 3, 4], 5),
        ({}, [1, 1, 1, 1], 1),
        ({"dp.decay": 0.3}, [4, 1, 3, 2], 1),
        ({"dp.decay": 0.3}, [1, 2, 2, 3], 4),
        ({"dp.decay": 0.3}, [4], 4),
        ({"dp.decay": 0.3}, [10**18], 10**18),
        ({"dp.decay": 0.3, "participation": 0.5}, [3, 4], 1),
    ],
)
def test_a_client_stops_at_its_budget_whatever_is_asked_and_across_restarts(
    tmp_path, mechanism, settings, granted, refused
):
    settings = {**settings, "dp.mechanism": mechanism}
    for number in granted:
        Client(tmp_path, settings).update(number)
    client = Client(tmp_path, settings)
    before = client.ledger.read_bytes()
    with pytest.raises(BudgetExhausted):
        client.update(refused)
    assert client.ledger.read_bytes() == before
    assert 0 < client.trainer.epsilon <= client.plan.epsilon


def test_a_huge_round_number_gets_the_last_rounds_noise(tmp_path):
    client = Client(tmp_path, {"dp": {"mechanism": "update", "decay": 0.1, "sigma": 100.0}})
    assert client.update(10**9).std() == pytest.approx(100 * math.exp(-0.3), rel=0.1)


def test_two_trainers_on_one_ledger_share_one_budget(tmp_path):
    def spend(client):
        for granted in range(100):
            try:
                client.update()
            except BudgetExhausted:
                return granted
        return math.inf

    clients = [Client(tmp_path, {"rounds": 20, "training.steps": 1}) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        assert sum(pool.map(spend, clients)) == 20


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: "{}",
        lambda text: text[:-30],
        lambda text: text.replace('"sigma": 2.0', '"sigma": 9.0'),
        lambda text: json.dumps({**json.loads(text), "releases": []}),
        lambda text: text.replace('"format": 1', '"format": 2'),
    ],
)
def test_a_damaged_or_newer_ledger_is_never_read_as_empty(tmp_path, damage):
    client = Client(tmp_path)
    client.update()
    client.ledger.write_text(damage(client.ledger.read_text()))
    with pytest.raises(InputError, match="ledger"):
        Client(tmp_path)
    with pytest.raises(InputError, match="ledger"):
        client.update(2)


def test_a_running_client_notices_that_its_ledger_is_gone(tmp_path):
    client = Client(tmp_path)
    client.update()
    client.ledger.unlink()
    with pytest.raises(InputError, match="lost entries"):
        client.update(2)


def test_a_ledger_kept_under_other_terms_is_refused(tmp_path):
    Client(tmp_path).update()
    with pytest.raises(InputError, match=r"sample_rate = 0\.1"):
        Client(tmp_path, {"dp.sample_rate": 0.01})


def test_a_ledger_that_overspent_a_stricter_plan_reports_it_and_releases_no_more(tmp_path):
    Client(tmp_path, {"dp.sigma": 0.5}).update()
    client = Client(tmp_path)
    assert client.trainer.epsilon > client.plan.epsilon
    with pytest.raises(BudgetExhausted):
        client.update(2)


@both_mechanisms
@pytest.mark.parametrize("decay", [0.0, 0.1])
@pytest.mark.parametrize("scale", [0.998, 1.002])
def test_a_ledger_begun_with_another_versions_calibration_ends_within_the_budget(
    tmp_path, mechanism, decay, scale
):
    settings = {"dp.mechanism": mechanism, "dp.decay": decay}
    target = {**settings, "dp.sigma": None, "dp.epsilon": 3.0}
    earlier = Client(tmp_path, {**settings, "dp.sigma": scale * Client(tmp_path, target).plan.sigma})
    for number in (1, 2):
        earlier.update(number)
    client = Client(tmp_path, target)
    for number in (3, 4):
        client.update(number)
    with pytest.raises(BudgetExhausted):
        client.update(1)
    sigmas = np.array([release["sigma"] for release in json.loads(client.ledger.read_text())["releases"]])
    assert client.plan.epsilon_of(sigmas=sigmas) / 1.01 < client.trainer.epsilon <= 3


@both_mechanisms
def test_a_ledger_begun_with_less_noise_than_the_margin_covers_releases_no_more(tmp_path, mechanism):
    Client(tmp_path, {"dp.mechanism": mechanism, "dp.sigma": 1.97}).update()
    with pytest.raises(BudgetExhausted):
        Client(tmp_path, {"dp.mechanism": mechanism}).update(2)


def test_nothing_is_released_when_the_ledger_cannot_be_written(tmp_path):
    client = Client(tmp_path)
    client.ledger.parent.write_text("a file in the folder's place")
    with pytest.raises(FedveilError, match="cannot write"):
        client.update()
