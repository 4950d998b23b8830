"""Kits for a Flower app, which brings its own model, rows and training. `model.name = "given"` marks them."""

from pathlib import Path

from fedveil_core.config import Config, Needs
from fedveil_core.config.advice import changed, refuse_settings
from fedveil_core.config.data import GIVEN
from fedveil_core.errors import InputError

_USES = {
    "server": 'fedveil.flower.Strategy("{kit}")',
    "client": "flower-supernode --node-config 'fedveil-kit=\"{kit}\"'",
}


def is_for_flower(config: Config) -> bool:
    return config.model.name == GIVEN


def how_to_use(config: Config, role: str, kit: Path) -> str | None:
    """None unless Flower runs this party. A key holder runs as in any deployment."""
    return _USES[role].format(kit=kit.resolve()) if is_for_flower(config) and role in _USES else None


def flower_config(config: Config, needs: Needs) -> Config:
    """Refuse what would need fedveil to read the rows, to train, or to hand over the model."""
    cures = {
        "dp.mechanism": (config.dp.mechanism == "dp-sgd", 'Use "update"'),
        "data.validation": (config.data.synthetic_validation, "Give the strategy real validation rows"),
        "data.path": (config.data.path, "Give the strategy its validation rows"),
        "model.generator": (config.model.generator, "Remove it"),
        "aggregation.rule": (needs.generator, "Choose a rule without a generator"),
        "training.proximal_mu": (config.training.proximal_mu, "Add that term in the ClientApp"),
        "repair.backdoor": (config.repair.backdoor, "Remove it"),
    }
    refuse_settings(config, f'does not work inside Flower, which model.name = "{GIVEN}" stands for.\n', cures)
    return changed(config, {"data.name": GIVEN})


def require_kind(config: Config, role: str, kit: Path, *, flower: bool) -> None:
    """`flower` says whether Flower is about to use the `kit`."""
    if flower and not is_for_flower(config):
        raise InputError(f'{kit} is not a kit for Flower. Provision with model.name = "{GIVEN}".')
    if not flower and (use := how_to_use(config, role, kit)):
        raise InputError(f"{kit} is a kit for Flower. Use it with {use}.")
