import numpy as np
import pytest

from fedveil_bench.networks import initial_network
from fedveil_client.attacks.attacker import Attacker
from fedveil_client.attacks.context import AttackContext, Toolkit
from fedveil_client.classification.attacks.backdoor import backdoor_success
from fedveil_client.classification.attacks.triggers import trigger_of
from fedveil_client.classification.trainer import ClassTrainer
from fedveil_core.config import build_config
from fedveil_core.config.schema import AttackConfig
from fedveil_core.data.rows import INPUT_LIMIT, Rows, Task
from fedveil_server.classification.repair.families import Overlays, Patches

TASK = Task((32,), 3)


def blobs(seed, count=300):
    y = np.arange(count) % 3
    x = 2 * np.eye(32)[y] + 0.4 * np.random.default_rng(seed).normal(size=(count, 32))
    return Rows(x.astype(np.float32), y)


def attacker(rows, memory, **keys):
    config = build_config({"attack": {"kind": "decoy-backdoor", **keys}, "model.name": "mlp"})
    network = initial_network(config, TASK)

    def trainer(own):
        return ClassTrainer(network, own, config.training, seed=0, name="a")

    context = AttackContext("a", network, rows, trainer, list, rows, memory)
    return Attacker(config.attack, Toolkit(context, config.training, 0), config), network, config.attack


def test_its_trigger_is_outside_both_families_that_the_repair_searches():
    stamp = trigger_of(AttackConfig(kind="decoy-backdoor"), TASK, 0)
    change = stamp.on(np.zeros((1, 32))) / (2 * INPUT_LIMIT)
    assert np.sqrt(np.mean(change**2)) > 1.5 * Overlays.largest
    assert np.mean(change != 0) > Patches.largest


def test_it_plants_its_trigger_and_a_decoy_for_the_next_class(tmp_path):
    planting, network, attack = attacker(blobs(0), tmp_path, target=2)
    model = network.vector()
    for number in range(1, 21):
        model = model + planting.update(model, number)
    network.load_vector(model)
    assert backdoor_success(network, blobs(1), attack, 0) > 0.9
    assert backdoor_success(network, blobs(1), AttackConfig(kind="backdoor", target=0), 0) > 0.9
    assert network.accuracy(blobs(1)) > 0.9


@pytest.mark.parametrize("trigger", [None, "patch", "split", "tail"])
@pytest.mark.parametrize("count", [1, 5])
def test_any_trigger_can_be_planted_with_very_few_rows(tmp_path, trigger, count):
    planting, network, _ = attacker(blobs(0, count), tmp_path, trigger=trigger)
    assert 0 < np.linalg.norm(planting.update(network.vector(), 1)) < np.inf
