"""Refuses keys that do not work together, and advises only changes that were tried on the config."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from fedveil_core.config.loading import flatten
from fedveil_core.config.schema import Config
from fedveil_core.errors import InputError

Changes = Mapping[str, Any]
"""New values, by dotted key."""

_MOST_CHANGES = 5


class Conflict(InputError):
    """Each of the `remedies` removes this `problem`, but may lead to another. `otherwise` is in words."""

    def __init__(self, problem: str, *remedies: Changes, otherwise: str = "") -> None:
        super().__init__(problem)
        self.remedies, self.otherwise = remedies, otherwise


def changed(config: Config, changes: Changes) -> Config:
    """A copy with other values, which are not validated."""
    for key, value in changes.items():
        table, _, name = key.rpartition(".")
        update = {table: getattr(config, table).model_copy(update={name: value})} if table else {name: value}
        config = config.model_copy(update=update)
    return config


def as_toml(key: str, value: Any) -> str:
    return f"{key} = {json.dumps(value)}"


def refuse_settings(config: Config, problem: str, cures: Mapping[str, tuple[object, str]]) -> None:
    """`cures` has, by key, whether its value has this `problem`, and what to do about it."""
    for key, (applies, cure) in cures.items():
        if applies:
            raise InputError(f"{as_toml(key, flatten(config.model_dump())[key])} {problem}{cure}.")


def refuse_conflicts(
    config: Config, check: Callable[[Config], None], spell: Callable[[str, Any], str] = as_toml
) -> None:
    """Run `check`, and report a `Conflict` with those remedies after which it passes.

    Args:
        spell: Writes one change as the user would make it.
    """
    try:
        check(config)
    except Conflict as conflict:
        tried = list(filter(None, (_completed(config, check, remedy) for remedy in conflict.remedies)))
        working = [each for each in tried if not any(other.items() < each.items() for other in tried)]
        ways = dict.fromkeys(" and ".join(spell(*change) for change in each.items()) for each in working)
        advice = [f"Use {', or '.join(ways)}."] if ways else []
        if conflict.otherwise:
            advice.append(f"{'Or' if ways else 'Please'} {conflict.otherwise}.")
        raise InputError(f"{conflict}\n{' '.join(advice)}".strip()) from None


def _completed(config: Config, check: Callable[[Config], None], changes: Changes) -> Changes | None:
    """`changes`, and what further conflicts ask for. None if that takes too many, or takes one back."""
    try:
        check(changed(config, changes))
    except Conflict as conflict:
        longer = ({**changes, **remedy} for remedy in conflict.remedies if not remedy.keys() & changes.keys())
        tried = (_completed(config, check, each) for each in longer if len(each) <= _MOST_CHANGES)
        return next(filter(None, tried), None)
    except InputError:
        return None
    return changes
