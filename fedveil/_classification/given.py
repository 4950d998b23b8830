"""Reads the rows that `simulate` was given as inputs and class indices, and checks them against the model."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from fedveil_core.classification.traits import classes_of
from fedveil_core.data.given import Given, given_rows, matched_by_name
from fedveil_core.data.rows import Rows, Task
from fedveil_core.data.tables.text import listed
from fedveil_core.data.verbatim import Verbatim
from fedveil_core.errors import InputError
from fedveil_core.models.copies import Untouched
from fedveil_core.models.devices import uncompiled

_log = logging.getLogger(__name__)


def classified(
    sources: dict[str, Any], model: nn.Module, original: nn.Module
) -> tuple[dict[str, Rows], Verbatim]:
    """`sources` are by their name in a message. `model` is a copy of the user's `original`."""
    parts = _parts(sources)
    schema = _schema(model, original, parts)
    _warn_of_missing_values(parts)
    return {what: part.rows for what, part in parts.items()}, schema


def _parts(sources: dict[str, Any]) -> dict[str, Given]:
    parts = {what: given_rows(source, what) for what, source in sources.items()}
    matched = matched_by_name(parts)
    classes = next(iter(matched.values())).classes
    numbering = listed([f"{label}: {name}" for label, name in classes.items()])
    for what, part in matched.items():
        if classes and (unnamed := set(part.rows.y.tolist()) - classes.keys()):
            raise InputError(
                f"{what} has the label {min(unnamed)}, and the other Datasets name only the classes "
                f"{numbering}, so the numbers may not mean the same.\nGive a Dataset whose `classes` "
                "name every label here too, or give all as (x, y) with one numbering."
            )
    if any(not part.classes.items() <= classes.items() for part in parts.values()):
        _log.warning("the Datasets' classes differ, and were matched by name as %s.", numbering)
    return matched


def _warn_of_missing_values(parts: dict[str, Given]) -> None:
    """Only in the log: under DP, the run folder must hold no fact about a private row."""
    for what, part in parts.items():
        if len(part.not_finite):
            _log.warning(
                "warning: row %d of %s holds NaN or an infinity (such rows: %d of %d). Unless the model "
                "deals with them, fill them in, as with torch.nan_to_num, or leave those rows out.",
                *(part.not_finite[0], what, len(part.not_finite), len(part.rows)),
            )


def _schema(model: nn.Module, original: nn.Module, parts: dict[str, Given]) -> Verbatim:
    # Without validation rows, the first client's show the type and the shape of all inputs.
    first, server = next(iter(parts.items()))
    task = Task(server.rows.x.shape[1:], 0, server.dtype, np.array(server.rows.x[:4]))
    for what, part in parts.items():
        _check_inputs(part, task, what, first)
    with uncompiled(), Untouched(original):
        task = replace(task, classes=classes_of(model, task))
    for what, part in parts.items():
        if len(wrong := part.rows.y[(part.rows.y < 0) | (part.rows.y >= task.classes)]):
            names = f" The Datasets name the classes {listed([*part.classes.values()])}."
            raise InputError(
                f"{what} has the label {wrong[0]}, and the model tells {task.classes} classes apart, so "
                f"labels run from 0 to {task.classes - 1}.{names if part.classes else ''}"
            )
    return Verbatim(
        [str(label) for label in range(task.classes)], task.input_shape, server.dtype, server.columns
    )


def _check_inputs(part: Given, task: Task, what: str, first: str) -> None:
    if (part.dtype, part.rows.x.shape[1:]) != (task.dtype, task.input_shape):
        raise InputError(
            f"the inputs of {what} are {part.dtype} of shape {part.rows.x.shape[1:]}, and those of "
            f"{first} are {task.dtype} of shape {task.input_shape}. All must have one type and shape."
        )
