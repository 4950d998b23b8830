"""The configs that an audit runs: the user's, under each protection."""

import math
from collections.abc import Mapping
from typing import Any

from fedveil_core.config import Config, build_config, flatten
from fedveil_core.errors import InputError
from fedveil_core.privacy import plan_privacy

PROTECTIONS: dict[str, dict[str, Any]] = {
    "none": {"encryption.scheme": "none", "dp.mechanism": "none", "dp.epsilon": None, "dp.sigma": None},
    "ckks": {"encryption.scheme": "ckks", "dp.mechanism": "none", "dp.epsilon": None, "dp.sigma": None},
    "dp-sgd": {"encryption.scheme": "none"},
    "ckks+dp-sgd": {"encryption.scheme": "ckks"},
}
"""For each protection, the keys to change in a config that has DP-SGD."""

ROWS = {"planes.evaluation": "exact", "planes.disclosure": "rows"}
SUMS = {"planes.evaluation": "exact", "planes.disclosure": "sums"}
FIRST_ORDER = {"planes.evaluation": "first-order"}

STANDARD = {"data.name": "digits", "rounds": 30, "participation": 0.5, "aggregation.rule": "fedavg"}
"""Used without a config file. Sampling makes the weights vary."""

FIXED = {
    "transport": "inprocess",
    "device": "cpu",
    "encryption.scheme": "ckks",
    "dp": {"mechanism": "dp-sgd", "reproducible": False},
    "attack.kind": "none",
    "repair.backdoor": False,
    "evaluation": {"baselines": False, "local_accuracy": False},
}
_DEFAULTS = {"dp.epsilon": 8.0, "encryption.workers": 0}
_KEPT = ("seed", "model.hidden", "encryption.workers", "training.", "dp.")
_DIGITS = {
    "data": {"name": "digits", "features": "raw", "partition": "iid"},
    "training": {"server_momentum": 0.0, "class_weights": None},
}


def audit_config(file: Mapping[str, Any] | None, overrides: Mapping[str, Any]) -> Config:
    """Return the config under both protections, from which `protected` derives the others."""
    layers = [flatten(layer) for layer in (STANDARD if file is None else file, overrides)]
    # If it stayed in a layer, "none" would remove the default ε.
    asked = layers[1].pop("dp.mechanism", layers[0].pop("dp.mechanism", "none"))
    if asked not in ("none", "dp-sgd"):
        raise InputError(
            f'dp.mechanism = "{asked}": the audit compares runs with and without DP-SGD.\n'
            "Set dp.mechanism to dp-sgd, or leave it out."
        )
    config = build_config(_DEFAULTS, *layers, FIXED)
    if not config.classifies:
        raise InputError(f'the audit is for classification only, and task = "{config.task}". Remove task.')
    if config.training.server_optimizer == "adam" or config.training.server_learning_rate not in (None, 1):
        raise InputError(
            "the audit reads each aggregate from the model's change, which needs plain SGD on the server.\n"
            "Remove training.server_optimizer and training.server_learning_rate. They act after the "
            "aggregate is opened, and hide nothing from the server."
        )
    if config.dp.at_keyholders:
        raise InputError(
            'dp.noise_at = "keyholder": the audit compares DP-SGD with and without encryption, and without '
            "it only clients can add noise.\nSet dp.noise_at to client. Every audit also attacks noise at "
            "the key holders, in a federation of its own."
        )
    needed = max(2, math.ceil(config.min_cohort))
    if config.clients_per_round < needed:
        raise InputError(
            f"the audit needs at least {needed} clients in a round to have an aggregate to attack, and "
            f"clients = {config.clients} with participation = {config.participation:g} gives "
            f"{config.clients_per_round}.\nRaise clients or participation."
        )
    return config


def protected(config: Config, protection: str, *keys: Mapping[str, Any]) -> Config:
    """Derive the config of one run from one that has both protections; `keys` are further changes."""
    return build_config(config.model_dump(), PROTECTIONS[protection], *keys)


def digits_config(config: Config, keys: Mapping[str, Any]) -> Config:
    """A federation of the audit's own on the public digits, with the user's seed, width, training and ε."""
    own, plan = flatten(config.model_dump()), plan_privacy(config)
    assert plan is not None
    kept = {key: value for key, value in own.items() if key.startswith(_KEPT)}
    return build_config(kept, FIXED, _DIGITS, {"dp.epsilon": plan.epsilon, "dp.decay": 0.0}, keys)
