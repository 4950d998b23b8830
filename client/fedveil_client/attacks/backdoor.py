"""Planting a backdoor, and measuring how often it works."""

import numpy as np

from fedveil_client.attacks.context import Toolkit, Update
from fedveil_client.attacks.triggers import Stamp, trigger_of
from fedveil_core.arrays import Floats
from fedveil_core.config.schema import AttackConfig
from fedveil_core.data.rows import Rows
from fedveil_core.models import Network


def backdoor(tools: Toolkit, strength: float) -> Update:
    """Train with the trigger, and the target class, on half of the rows.

    With `attack.trigger` set, the update is `strength` times as long as the attacker's honest one.
    """
    attack, context = tools.attack, tools.context
    trigger = trigger_of(attack, context.network.task, tools.seed)
    if attack.trigger == "split" and isinstance(trigger, Stamp):
        trigger = trigger.part(tools.attackers.index(context.name), len(tools.attackers))
    trainer = tools.trainer(trigger.poisoned(context.rows, attack.target or 0))

    def update(model: Floats, round_number: int) -> Floats:
        poisoned = trainer.update(model, round_number)
        if attack.trigger is None or not (norm := np.linalg.norm(poisoned)):
            return strength * poisoned
        return strength * np.linalg.norm(tools.honest(model, round_number)) / norm * poisoned

    return update


def backdoor_success(network: Network, test: Rows, attack: AttackConfig, seed: int) -> float | None:
    """The share of rows of other classes that the trigger sends to the target class; None without any."""
    fired = trigger_of(attack, network.task, seed).fired(test, attack.target or 0)
    return network.accuracy(fired) if len(fired) else None
