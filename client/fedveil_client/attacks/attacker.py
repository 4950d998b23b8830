"""A simulated attacker is a `Trainer`, and its update travels like any other."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fedveil_client.attacks.context import Toolkit, Update
from fedveil_client.attacks.kinds import ATTACKS
from fedveil_client.training.local import Trainer
from fedveil_core.arrays import Floats
from fedveil_core.config.plugins import (
    call_plugin,
    described,
    is_reference,
    load_plugin,
    real_array,
    wrong_result,
)
from fedveil_core.config.schema import AttackConfig
from fedveil_core.data.rows import Rows


class Attacker:
    """Attacks in the rounds that `attack` names, and trains honestly in the others.

    `plugin_config` is only passed on, to a user's `factory(config, context)`.
    """

    def __init__(
        self, attack: AttackConfig, tools: Toolkit, plugin_config: object, attackers: Sequence[str] = ()
    ) -> None:
        self._attack, self._tools = attack, tools
        tools.attack, tools.attackers = attack, list(attackers or tools.attackers)
        if is_reference(attack.kind):
            self._poison = _plugin(attack.kind, plugin_config, tools)
        else:
            build, default = ATTACKS[attack.kind]
            self._poison = build(tools, default if attack.strength is None else attack.strength)

    def update(self, model: Floats, round_number: int) -> Floats:
        self._tools.observe(model, round_number)
        attacking = self._attack.is_active(round_number)
        return (self._poison if attacking else self._tools.honest)(model, round_number)


class _LentTrainer:
    """An honest trainer in a plug-in's hands. It refuses wrong arguments, so any later fault is fedveil's."""

    def __init__(self, tools: Toolkit, rows: Rows) -> None:
        task = tools.context.network.task
        x, y = getattr(rows, "x", 0), getattr(rows, "y", 0)
        has_targets = np.ndim(y) and np.shape(y)[1:] == tools.context.rows.y.shape[1:]
        if not has_targets or tuple(np.shape(x)) != (len(rows), *task.input_shape):
            raise TypeError(
                f"make_trainer(rows) takes rows like context.rows: a label y for each x of shape "
                f"{task.input_shape}. Use dataclasses.replace(context.rows, x=..., y=...)"
            )
        if task.classifies and not np.isin(rows.y, range(task.classes)).all():
            raise ValueError(f"make_trainer(rows) takes labels from 0 to {task.classes - 1}")
        self._size = tools.context.network.size
        # The plug-in and the honest rounds share one trainer, and with it one privacy ledger.
        self._trainer: Trainer = tools.trainer(rows)

    def update(self, model: Floats, round_number: int) -> Floats:
        if np.shape(model) != (self._size,):
            raise ValueError(f"a trainer takes a model of shape ({self._size},), not {described(model)}")
        return self._trainer.update(model, round_number)


def _plugin(reference: str, config: object, tools: Toolkit) -> Update:
    factory, key = load_plugin(reference, "attack.kind"), f'attack.kind = "{reference}"'
    call = partial(call_plugin, interface=("_LentTrainer.",))
    context = replace(tools.context, make_trainer=partial(_LentTrainer, tools))
    attack = call(f"{key}: factory(config, context)", factory, config, context)
    if not callable(getattr(attack, "update", None)):
        problem = f"must return an object with update(model, round_number), and gave {described(attack)}"
        raise wrong_result(f"{key} {problem}.", factory)

    def update(model: Floats, round_number: int) -> Floats:
        given = call(f"{key}: update(model, round_number)", attack.update, model, round_number)
        if (array := real_array(given)) is None or array.shape != model.shape:
            problem = f"must return real numbers of the model's shape, {model.shape}"
            raise wrong_result(f"{key}: update {problem}, and gave {described(given)}.", attack.update)
        return array

    return update
