import numpy as np
import pytest

from fedveil_bench.networks import initial_network
from fedveil_client.attacks.attacker import Attacker
from fedveil_client.attacks.context import AttackContext, Toolkit
from fedveil_client.attacks.informed import unit, weighted_gradient
from fedveil_client.classification.trainer import ClassTrainer
from fedveil_core.classification.residuals import residuals
from fedveil_core.config import build_config
from fedveil_core.data.rows import Rows, Task

CONFIG = build_config({"attack.kind": "adaptive", "model.name": "mlp", "model.generator": False})


def blobs(seed):
    """Each seed has class centres of its own, so that the clients differ."""
    random, y = np.random.default_rng(seed), np.arange(90) % 3
    centres = np.eye(8)[:3] + random.normal(size=(3, 8)) * (seed > 0)
    return Rows((centres[y] + random.normal(size=(90, 8))).astype(np.float32), y)


def attacker(network, peers, memory):
    context = AttackContext("a", network, blobs(0), None, lambda: list(peers), blobs(0), memory)
    return Attacker(CONFIG.attack, Toolkit(context, CONFIG.training, 0), CONFIG, ["a", "b"])


@pytest.fixture
def second_round(tmp_path):
    network = initial_network(CONFIG, Task((8,), 3))
    first = network.vector()
    trainers = [ClassTrainer(network, blobs(seed), CONFIG.training, seed=0, name="h") for seed in range(1, 9)]
    peers = np.array([trainer.update(first, 1) for trainer in trainers])
    attacker(network, peers, tmp_path).update(first, 1)
    model = first + peers.mean(axis=0)
    return network, first, model, np.array([trainer.update(model, 2) for trainer in trainers])


def test_it_cancels_the_honest_mean_while_it_helps_and_spares_some_clients(second_round, tmp_path):
    network, first, model, peers = second_round
    update, rows = attacker(network, peers, tmp_path).update(model, 2), blobs(0)
    network.load_vector(model)
    logits = network.outputs(rows)
    descent = unit(weighted_gradient(network, rows, residuals(logits, rows.y, np.zeros(3, bool))))
    own, *others = (unit(each - (each @ descent) * descent) for each in (update, *peers))
    cosines = np.sort(np.array(others) @ own)

    assert np.linalg.norm(update) == pytest.approx(1.5 * np.sort(np.linalg.norm(peers, axis=1))[4], rel=1e-3)
    assert unit(update) @ unit(peers.mean(axis=0)) < -0.2
    assert unit(update) @ unit(model - first) > -1e-3
    assert update @ descent > -1e-6
    assert cosines[4] > -0.21 and cosines[0] < -0.3


def test_a_replayed_round_gives_the_same_update_and_needs_the_memory(second_round, tmp_path):
    network, _, model, peers = second_round
    running = attacker(network, peers, tmp_path)
    update = running.update(model, 2)
    running.update(model + update, 3)
    assert np.array_equal(attacker(network, peers, tmp_path).update(model, 2), update)
    assert not np.allclose(attacker(network, peers, tmp_path / "empty").update(model, 2), update)


def test_an_attacker_among_peers_that_do_not_move_sends_zeros(tmp_path):
    network = initial_network(CONFIG, Task((8,), 3))
    model, still = network.vector(), attacker(network, [np.zeros(network.size)], tmp_path)
    assert not any(still.update(model, number).any() for number in (1, 2))
