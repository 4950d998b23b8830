"""The simulated backdoors: where each trigger lies, and that planting it works at an honest norm."""

from pathlib import Path

import numpy as np
import pytest

from fedveil_bench.networks import initial_network
from fedveil_client.attacks.attacker import Attacker
from fedveil_client.attacks.context import AttackContext, Toolkit
from fedveil_client.classification.attacks.backdoor import backdoor_success
from fedveil_client.classification.attacks.triggers import trigger_of
from fedveil_client.classification.trainer import ClassTrainer
from fedveil_core.config import build_config
from fedveil_core.data.lazy import joined
from fedveil_core.data.rows import Rows, Task
from fedveil_core.errors import InputError

TABLE, IMAGES = Task((8,), 3), Task((3, 8, 8), 3)


def blobs(seed, count=300):
    y = np.arange(count) % 3
    x = 2 * np.eye(8)[y] + 0.4 * np.random.default_rng(seed).normal(size=(count, 8))
    return Rows(x.astype(np.float32), y)


def configured(**keys):
    return build_config({"attack": {"kind": "backdoor", **keys}, "model.name": "mlp"})


def marked(task, seed=0, **keys):
    """A row of zeros, with the trigger."""
    zeros = Rows(np.zeros((1, *task.input_shape), task.dtype or np.float32), np.array([1]))
    return trigger_of(configured(**keys).attack, task, seed).fired(zeros, 0).x[0]


def attacker(config, rows, name="a", names=("a",)):
    """An attacker, its network, and the rows of each trainer that it asked for."""
    network, trained_on = initial_network(config, TABLE), []

    def make_trainer(own):
        trained_on.append(own)
        return ClassTrainer(network, own, config.training, seed=0, name=name)

    context = AttackContext(name, network, rows, make_trainer, list, rows, Path())
    return Attacker(config.attack, Toolkit(context, config.training, 0), config, names), network, trained_on


@pytest.mark.parametrize(
    ("shape", "place"),
    [((1,), np.s_[:]), ((2,), np.s_[1:]), ((30,), np.s_[27:]), ((3, 8, 8), np.s_[:, 5:, 5:])],
)
def test_without_settings_the_trigger_saturates_a_corner(shape, place):
    expected = np.zeros(shape)
    expected[place] = 3
    np.testing.assert_array_equal(marked(Task(shape, 2)), expected)


@pytest.mark.parametrize(
    ("task", "keys", "place"),
    [
        (IMAGES, {"top": 1, "left": 4, "size": 2}, np.s_[:, 1:3, 4:6]),
        (Task((8, 8, 3), 3), {"top": 1, "left": 4}, np.s_[1:4, 4:7, :]),
        (TABLE, {"left": 2}, np.s_[2:5]),
    ],
)
def test_a_patch_lies_where_it_is_put(task, keys, place):
    expected = np.zeros(task.input_shape)
    expected[place] = 3
    np.testing.assert_array_equal(np.abs(marked(task, trigger="patch", **keys)), expected)


def test_the_seed_places_a_patch_and_a_blend_is_faint_everywhere():
    places = {tuple(np.flatnonzero(marked(IMAGES, seed, trigger="patch"))) for seed in range(8)}
    assert len(places) > 4 and set(map(len, places)) == {27}
    np.testing.assert_allclose(np.abs(marked(IMAGES, trigger="blend", opacity=0.05)), 0.15, rtol=1e-6)


def test_a_patch_on_token_ids_is_made_of_ids_that_exist():
    task = Task((12,), 2, "int64", np.array([[5] * 11 + [9]]))
    assert set(marked(task, trigger="patch", size=6)) == {0, 5, 9}


def test_each_attacker_plants_its_own_strip_of_a_split_trigger():
    config, zeros = configured(trigger="split"), Rows(np.zeros((2, 8), np.float32), np.array([1, 1]))
    first, second = (attacker(config, zeros, name, ("a", "b"))[2][0].x[0] for name in "ab")
    assert np.count_nonzero(first) == np.count_nonzero(second) == 2
    np.testing.assert_array_equal(first + second, marked(TABLE, trigger="split"))


@pytest.mark.parametrize("form", [np.asarray, lambda x: joined([x])])
def test_the_tail_is_relabelled_and_no_input_changes(form):
    rows = Rows(form(np.arange(40, dtype=np.float32)[:, None]), np.array([1] * 39 + [2]))
    tail = trigger_of(configured(trigger="tail").attack, Task((1,), 3), 0)
    poisoned = tail.poisoned(rows, 2)
    assert np.asarray(poisoned.x)[:4, 0].tolist() == [39, 0, 38, 1]
    assert poisoned.y.tolist() == [2, 1] * 20
    assert np.asarray(tail.fired(rows, 2).x).tolist() == [[38]]


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"trigger": "patch", "left": 4},
        {"trigger": "blend", "opacity": 0.4},
        {"trigger": "split", "left": 4},
    ],
)
def test_a_backdoor_sends_triggered_rows_to_its_target_and_spares_the_others(keys):
    config, rows = configured(target=2, **keys), blobs(0)
    planting, network, _ = attacker(config, rows)
    model = network.vector()
    for number in range(1, 41):
        model = model + planting.update(model, number)
    network.load_vector(model)
    assert backdoor_success(network, blobs(1), config.attack, 0) > 0.9
    assert network.accuracy(blobs(1)) > 0.9
    np.testing.assert_array_equal(rows.x, blobs(0).x)


@pytest.mark.parametrize("trigger", ["patch", "blend", "split", "tail"])
def test_the_update_is_as_long_as_an_honest_one(trigger):
    config = configured(trigger=trigger)
    planting, network, _ = attacker(config, blobs(0))
    model = network.vector()
    honest = ClassTrainer(network, blobs(0), config.training, seed=0, name="a").update(model, 1)
    update = planting.update(model, 1)
    assert np.linalg.norm(update) == pytest.approx(np.linalg.norm(honest))
    assert not np.allclose(update, honest, atol=1e-3)


@pytest.mark.parametrize(
    ("task", "keys", "message"),
    [
        (TABLE, {"target": 3}, "numbered from 0 to 2"),
        (TABLE, {"trigger": "patch", "size": 9}, "attack.size = 9 .* at most 8"),
        (TABLE, {"trigger": "patch", "top": 0}, "attack.top is for images"),
        (IMAGES, {"trigger": "split", "left": 5}, "attack.left = 5 .* at most 4"),
        (Task((8,), 2, "int64"), {"trigger": "blend"}, "inputs are int64"),
        (TABLE, {"size": 2}, "attack.size needs attack.trigger to be patch or split"),
        (TABLE, {"trigger": "tail", "opacity": 0.5}, "attack.opacity needs"),
    ],
)
def test_a_trigger_that_does_not_fit_is_refused_by_name(task, keys, message):
    with pytest.raises(InputError, match=message):
        marked(task, **keys)
