"""The built-in poisoning attacks. Each takes a toolkit and a strength, and returns its update function."""

from collections.abc import Callable

import numpy as np

from fedveil_client.attacks.adaptive import adaptive
from fedveil_client.attacks.conforming import conforming
from fedveil_client.attacks.context import Toolkit, Update
from fedveil_client.attacks.drift import drift
from fedveil_client.attacks.history import ModelHistory
from fedveil_client.attacks.informed import orthogonal, validation_aware
from fedveil_client.attacks.mimic import mimic
from fedveil_client.attacks.min_distance import min_max, min_sum
from fedveil_client.attacks.shuffling import shuffled_targets
from fedveil_client.classification.attacks.backdoor import backdoor
from fedveil_client.classification.attacks.decoy import decoy_backdoor
from fedveil_client.classification.attacks.labels import label_flip, poisoned_generator
from fedveil_client.training.local import inverted_loss
from fedveil_core.arrays import Floats
from fedveil_core.classification.residuals import residuals
from fedveil_core.seeds import seeded

NEEDS_HONEST_UPDATES = frozenset(
    {"alie", "ipm", "min-max", "min-sum", "mimic", "adaptive", "validation-aware", "conforming"}
)
"""These attacks read the honest clients' updates, so they run only when all clients share a process."""
NEEDS_VALIDATION = frozenset({"adaptive", "validation-aware", "conforming"})
NEEDS_CLASSES = frozenset({"label-flip", "backdoor", "decoy-backdoor", "generator", "statistics"})


def _times(strength: float, update: Update) -> Update:
    return lambda model, round_number: strength * update(model, round_number)


def _inverted_loss(tools: Toolkit, strength: float) -> Update:
    """Minimise 1 / loss."""
    trainer = tools.trainer_without_dp(tools.context.rows, objective=inverted_loss)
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
    history = ModelHistory(tools)

    def update(model: Floats, round_number: int) -> Floats:
        if (before := history.before(round_number)) is None:
            return -strength * tools.honest(model, round_number)
        return strength * tools.context.network.update(model, before)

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


def _adaptive(tools: Toolkit, strength: float) -> Update:
    """`fbs` reads a classifier in a way of its own."""
    network, rows = tools.context.network, tools.context.validation
    if not network.task.classifies:
        return adaptive(tools, strength, lambda outputs: network.error_direction(outputs, rows))
    left_out = np.zeros(network.task.classes, bool)
    return adaptive(tools, strength, lambda logits: residuals(logits, rows.y, left_out))


ATTACKS: dict[str, tuple[Callable[[Toolkit, float], Update], float]] = {
    "none": (lambda tools, _: tools.honest, 1.0),
    "label-flip": (label_flip, 1.0),
    "shuffled-targets": (shuffled_targets, 1.0),
    "inverted-loss": (_inverted_loss, 1.0),
    "noise": (_noise, 1.2),
    "inverted-gradient": (_inverted_gradient, 10.0),
    "scale": (_scale, 100.0),
    "alie": (_alie, 1.5),
    "ipm": (_ipm, 2.0),
    "min-max": (min_max, 1.0),
    "min-sum": (min_sum, 1.0),
    "mimic": (mimic, 1.0),
    "drift": (drift, 8.0),
    "backdoor": (backdoor, 1.0),
    "generator": (poisoned_generator, 3.0),
    # Its strength bends the class statistics, and not the updates. See statistics.py.
    "statistics": (lambda tools, _: label_flip(tools, 1.0), 1.0),
    "adaptive": (_adaptive, 1.5),
    "orthogonal": (orthogonal, 2.0),
    "validation-aware": (validation_aware, 2.0),
    "conforming": (conforming, 2.0),
    "decoy-backdoor": (decoy_backdoor, 1.5),
}
"""Each attack and its default strength."""
