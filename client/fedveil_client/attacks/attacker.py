"""A simulated attacker is a `Trainer`, and its update travels like any other."""

from dataclasses import replace

from fedveil_client.attacks.context import Toolkit, Update
from fedveil_client.attacks.kinds import ATTACKS
from fedveil_core.arrays import Floats
from fedveil_core.config.plugins import is_reference, load_plugin
from fedveil_core.config.schema import AttackConfig
from fedveil_core.errors import InputError, as_input_error


class Attacker:
    """Attacks in the rounds that `attack` names, and trains honestly in the others.

    `plugin_config` is only passed on, to a user's `factory(config, context)`.
    """

    def __init__(self, attack: AttackConfig, tools: Toolkit, plugin_config: object) -> None:
        self._attack, self._tools = attack, tools
        if is_reference(attack.kind):
            self._poison = _plugin(attack.kind, plugin_config, tools)
        else:
            build, default = ATTACKS[attack.kind]
            self._poison = build(tools, default if attack.strength is None else attack.strength)

    def update(self, model: Floats, round_number: int) -> Floats:
        self._tools.observe(model, round_number)
        since = round_number - self._attack.start
        attacking = since >= 0 and since % self._attack.every == 0
        return (self._poison if attacking else self._tools.honest)(model, round_number)


def _plugin(reference: str, config: object, tools: Toolkit) -> Update:
    factory, key = load_plugin(reference, "attack.kind"), f'attack.kind = "{reference}"'
    with as_input_error(f"{key}: factory(config, context) failed"):
        # The plugin and the honest rounds share one trainer, and with it one privacy ledger.
        trainer = factory(config, replace(tools.context, make_trainer=tools.trainer))
    if not callable(getattr(trainer, "update", None)):
        raise InputError(f"{key} must return an object with update(model, round_number).")
    return trainer.update
