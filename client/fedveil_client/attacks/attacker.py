"""A simulated attacker is a `Trainer`, and its update travels like any other."""

from dataclasses import replace

from fedveil_client.attacks.context import AttackContext, Toolkit, Update
from fedveil_client.attacks.kinds import ATTACKS
from fedveil_core.arrays import Floats
from fedveil_core.config import AttackConfig, TrainingConfig
from fedveil_core.config.plugins import is_reference, load_plugin
from fedveil_core.errors import InputError


class Attacker:
    """Attacks in the rounds that `attack` names, and trains honestly in the others.

    `plugin_config` is only passed on, to a user's `factory(config, context)`.
    """

    def __init__(
        self,
        attack: AttackConfig,
        context: AttackContext,
        *,
        training: TrainingConfig,
        seed: int,
        plugin_config: object,
    ) -> None:
        self._attack, self._tools = attack, Toolkit(context, training, seed)
        if is_reference(attack.kind):
            # The plugin and the honest rounds share one trainer, and with it one privacy ledger.
            self._poison = _plugin(
                attack.kind, plugin_config, replace(context, make_trainer=self._tools.trainer)
            )
        else:
            build, default = ATTACKS[attack.kind]
            self._poison = build(self._tools, default if attack.strength is None else attack.strength)

    def update(self, model: Floats, round_number: int) -> Floats:
        self._tools.observe(model, round_number)
        since = round_number - self._attack.start
        attacking = since >= 0 and since % self._attack.every == 0
        return (self._poison if attacking else self._tools.honest)(model, round_number)


def _plugin(reference: str, config: object, context: AttackContext) -> Update:
    factory = load_plugin(reference, "attack.kind")
    try:
        trainer = factory(config, context)
    except Exception as error:
        raise InputError(f'attack.kind = "{reference}": factory(config, context) failed: {error}') from error
    if not callable(getattr(trainer, "update", None)):
        raise InputError(
            f'attack.kind = "{reference}" must return an object with update(model, round_number).'
        )
    return trainer.update
