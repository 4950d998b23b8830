"""What `data.validation = "synthetic"` refuses before a run, and what it adds to the summary."""

import math
from pathlib import Path
from typing import Any

from fedveil._parties.assembly import Federation
from fedveil._parties.synthetic import ballot_of
from fedveil_client.attacks.kinds import NEEDS_VALIDATION
from fedveil_core.classification.synthetic.stored import SYNTHETIC, SyntheticRows, stored_synthetic
from fedveil_core.classification.synthetic.votes import MOST_VOTES
from fedveil_core.config import Config
from fedveil_core.config.advice import Conflict
from fedveil_core.config.data import GIVEN
from fedveil_core.config.limits import shown
from fedveil_core.errors import InputError
from fedveil_core.privacy import plan_privacy
from fedveil_core.voting import fewest_holders

_KEY = 'data.validation = "synthetic"'
_MOST_ROWS, _MOST_VALUES = 1_000_000, 250_000_000


def check_synthetic_config(config: Config) -> None:
    if not config.data.synthetic_validation:
        if config.attackers and config.attack.kind == "statistics":
            raise Conflict(
                'attack.kind = "statistics" bends class statistics, and this run has none.',
                {"attack.kind": "label-flip"},
                otherwise=_use(config, "synthetic"),
            )
        return
    real = _use(config, "rows")
    if config.clients < (needed := fewest_holders(config)):
        raise Conflict(f"{_KEY} combines the statistics of at least {needed} clients.", otherwise=real)
    if config.attackers and config.attack.kind in NEEDS_VALIDATION:
        raise Conflict(
            f'attack.kind = "{config.attack.kind}" is handed the validation rows before the run, and with '
            f"{_KEY} there are none yet.",
            {"attack.kind": "statistics"},
            otherwise=real,
        )
    if config.repair.backdoor:
        raise Conflict(
            f"repair.backdoor trains the model on the validation rows, and with {_KEY} it could not tell "
            "what that costs on real ones.",
            {"repair.backdoor": False},
            otherwise=real,
        )
    if config.data.uncovered_client:
        raise Conflict(
            f"data.uncovered_client takes a region out of real validation rows, and {_KEY} has none.",
            {"data.uncovered_client": False},
            otherwise=real,
        )
    try:
        plan_privacy(config)
    except Conflict as conflict:
        raise Conflict(str(conflict), *conflict.remedies, otherwise=real) from None


def check_synthetic_task(federation: Federation) -> None:
    config, task = federation.config, federation.task
    if not config.data.synthetic_validation:
        return
    real = _use(config, "rows")
    if not task.is_continuous:
        raise InputError(
            f"{_KEY} draws rows around each class's mean, and {task.dtype} inputs, such as token ids, have "
            f"none.\nGive the model floating-point inputs, or {real}."
        )
    if task.dtype is not None and config.data.range is None and config.dp.mechanism != "none":
        raise InputError(
            f"under DP, {_KEY} clips each row, and these inputs reach the model as given, on a scale that "
            f"only private rows show.\nDeclare it, as in data.range = [0, 1], or {real}."
        )
    most = min(_MOST_ROWS, _MOST_VALUES // max(math.prod(task.input_shape), task.classes))
    if (rows := config.data.validation_rows or 0) > most:
        raise InputError(
            f"data.validation_rows = {shown(rows)} is over the limit of {most:,} synthetic rows of shape "
            f"{task.input_shape}.\nLower it; a few hundred are enough."
        )
    if (votes := ballot_of(federation).size // 2) > MOST_VOTES:
        raise InputError(
            f"the statistics of {task.classes:,} classes with inputs of shape {task.input_shape} take "
            f"{votes:,} numbers, over the limit of {MOST_VOTES:,} for {_KEY}.\nUse fewer features, or {real}."
        )


def _use(config: Config, kind: str) -> str:
    if config.data.name == GIVEN:
        return 'give validation="synthetic"' if kind == "synthetic" else "give real rows as validation"
    declares = any(getattr(config.data, key) for key in ("classes", "columns", "shape", "range"))
    return f'set data.validation = "{kind}"' + " and remove the declared schema" * declares


def drawn_rows(folder: Path) -> SyntheticRows:
    if (stored := stored_synthetic(folder)) is None:
        raise InputError(f"{folder} has lost {SYNTHETIC}, its validation rows. Restore that file.")
    return stored


def note_synthetic(summary: dict[str, Any], folder: Path) -> None:
    """No class is named, since warnings are passed on and must hold nothing of a user's table."""
    drawn = drawn_rows(folder)
    summary["synthetic_validation"] = {
        "rows": len(drawn.rows),
        "clients": len(drawn.admitted),
        "left_out": drawn.left_out,
        "seconds": drawn.seconds,
        "bytes": drawn.bytes,
    }
    if drawn.left_out:
        summary["warnings"].append(
            f"the synthetic validation rows leave out {len(drawn.left_out)} of the classes, which too few "
            "clients hold. Nothing checks what updates do to those; the report names them"
        )
    summary["warnings"] += [
        f"the synthetic validation rows lack the statistics of {name}: {why}"
        for name, why in drawn.missing.items()
    ]
