"""The built-in poisoning attacks. Each takes a toolkit and a strength, and returns its update function."""

import io
from collections.abc import Callable

import numpy as np

from fedveil_client.attacks.adaptive import AdaptiveAttack
from fedveil_client.attacks.context import Toolkit, Update
from fedveil_client.training.local import inverse_cross_entropy
from fedveil_core.arrays import Floats, Ints
from fedveil_core.data.lazy import changed
from fedveil_core.data.rows import INPUT_LIMIT, Rows
from fedveil_core.models import Network
from fedveil_core.seeds import seeded
from fedveil_core.storage.files import write_atomically

NEEDS_HONEST_UPDATES = frozenset({"alie", "ipm", "adaptive"})
"""These attacks read the honest clients' updates, so they run only when all clients share a process."""

BACKDOOR_CLASS = 0


def plant_trigger(x: Floats) -> Floats:
    """Return rows with an image's 3×3 corner, or up to three of a table's last features, saturated."""
    marked = x.copy()
    if x.ndim > 2:
        marked[..., -3:, -3:] = INPUT_LIMIT
    else:
        marked[:, -min(3, max(1, x.shape[1] // 2)) :] = INPUT_LIMIT
    return marked


def backdoor_success(network: Network, test: Rows) -> float:
    """The share of rows of other classes that the trigger sends to the attacker's class."""
    others = changed(test.x[test.y != BACKDOOR_CLASS], lambda rows, _: plant_trigger(rows))
    return network.accuracy(Rows(others, np.full(len(others), BACKDOOR_CLASS)))


def _times(strength: float, update: Update) -> Update:
    return lambda model, round_number: strength * update(model, round_number)


def _label_flip(tools: Toolkit, strength: float) -> Update:
    """Train with every label moved to the next class."""
    return _times(strength, tools.trainer(tools.mislabelled()).update)


def _inverted_loss(tools: Toolkit, strength: float) -> Update:
    """Minimise 1 / cross-entropy."""
    trainer = tools.trainer_without_dp(tools.context.rows, predictor_loss=inverse_cross_entropy)
    return _times(strength, trainer.update)


def _noise(tools: Toolkit, strength: float) -> Update:
    """Add Gaussian noise to the global model, scaled to each tensor's standard deviation."""
    network = tools.context.network
    sizes, buffers = network.tensor_sizes, network.buffer_place

    def update(model: Floats, round_number: int) -> Floats:
        spread = [tensor.std() for tensor in np.split(model, np.cumsum(sizes)[:-1])]
        random = seeded(tools.seed, "noise attack", tools.context.name, round_number)
        noise = strength * np.repeat(spread, sizes) * random.standard_normal(len(model))
        noise[buffers] /= network.running.units(model[buffers])
        return noise

    return update


def _inverted_gradient(tools: Toolkit, strength: float) -> Update:
    """Step back along the last global step; before there is one, along the attacker's honest update."""
    folder = tools.context.memory / tools.context.name

    def seen_before(round_number: int) -> list[int]:
        rounds = sorted(int(path.stem) for path in folder.glob("*.npy") if path.stem.isdigit())
        return [number for number in rounds if number < round_number]

    def remember(model: Floats, round_number: int) -> None:
        np.save(content := io.BytesIO(), model)
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / f"{round_number}.npy", content.getvalue())
        for old in seen_before(round_number)[:-2]:
            (folder / f"{old}.npy").unlink()

    def update(model: Floats, round_number: int) -> Floats:
        if not (earlier := seen_before(round_number)):
            return -strength * tools.honest(model, round_number)
        before = np.load(folder / f"{earlier[-1]}.npy", allow_pickle=False)
        return strength * tools.context.network.update(model, before)

    tools.observe = remember
    return update


def _scale(tools: Toolkit, strength: float) -> Update:
    """Send the honest update, reversed and magnified."""
    return _times(-strength, tools.honest)


def _alie(tools: Toolkit, strength: float) -> Update:
    """A little is enough (Baruch et al., 2019): hide within the spread of each coordinate."""

    def update(model: Floats, round_number: int) -> Floats:
        peers = tools.peers(model, round_number)
        return peers.mean(axis=0) - strength * peers.std(axis=0)

    return update


def _ipm(tools: Toolkit, strength: float) -> Update:
    """Inner-product manipulation (Xie et al., 2020): oppose the honest mean."""
    return lambda model, round_number: -strength * tools.peers(model, round_number).mean(axis=0)


def _backdoor(tools: Toolkit, strength: float) -> Update:
    """Train with the trigger, and the label `BACKDOOR_CLASS`, on every second row."""
    y = tools.context.rows.y.copy()
    y[::2] = BACKDOOR_CLASS
    return _times(strength, tools.trainer(Rows(changed(tools.context.rows.x, _mark_even_rows), y)).update)


def _mark_even_rows(x: Floats, positions: Ints) -> Floats:
    marked, even = x.copy(), positions % 2 == 0
    marked[even] = plant_trigger(x[even])
    return marked


def _generator(tools: Toolkit, strength: float) -> Update:
    """Train the predictor honestly, and the generator to miss its target class."""
    saboteur = tools.trainer_without_dp(tools.context.rows, validity_loss=inverse_cross_entropy)
    split = tools.context.network.predictor_size

    def update(model: Floats, round_number: int) -> Floats:
        poisoned = strength * saboteur.update(model, round_number)[split:]
        return np.concatenate([tools.honest(model, round_number)[:split], poisoned])

    return update


ATTACKS: dict[str, tuple[Callable[[Toolkit, float], Update], float]] = {
    "none": (lambda tools, _: tools.honest, 1.0),
    "label-flip": (_label_flip, 1.0),
    "inverted-loss": (_inverted_loss, 1.0),
    "noise": (_noise, 1.2),
    "inverted-gradient": (_inverted_gradient, 10.0),
    "scale": (_scale, 100.0),
    "alie": (_alie, 1.5),
    "ipm": (_ipm, 2.0),
    "backdoor": (_backdoor, 1.0),
    "generator": (_generator, 3.0),
    # Its strength bends the class statistics, and not the updates. See statistics.py.
    "statistics": (lambda tools, _: _label_flip(tools, 1.0), 1.0),
    "adaptive": (lambda tools, strength: AdaptiveAttack(tools, length=strength).update, 2.0),
}
"""Each attack and its default strength."""
