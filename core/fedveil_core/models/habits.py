"""Tries a model on a few rows, to learn how it must be called."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from fedveil_core.data.lazy import Inputs
from fedveil_core.data.rows import Task
from fedveil_core.errors import InputError, users_code
from fedveil_core.models.buffers import find_running_buffers
from fedveil_core.models.devices import CPU, seeded_torch
from fedveil_core.models.outputs import as_logits, count_classes, ends_in_sigmoid

_TRIAL_ROWS = 4


@dataclass(frozen=True)
class Habits:
    """How to call a predictor, and what it changes.

    Attributes:
        dtype: The type in which it takes its inputs.
        probability: Its one output for two classes has been through a sigmoid.
        needs_pairs: It goes wrong on a single row, typically for a `.squeeze()` of the batch axis.
        running_buffers: The names of the buffers that training changes.
    """

    dtype: torch.dtype = torch.float32
    probability: bool = False
    needs_pairs: bool = False
    running_buffers: tuple[str, ...] = ()

    def inputs(self, x: Inputs, device: torch.device = CPU) -> Tensor:
        """A copy, since a model may write into its input."""
        return torch.tensor(np.require(x, requirements="C"), dtype=self.dtype, device=device)


def find_habits(predictor: nn.Module, task: Task, what: str) -> Habits:
    """Raise an `InputError` that begins with `what`, unless the model gives logits for the `task`."""
    if not any(each.requires_grad for each in predictor.parameters()):
        raise InputError(f"{what} must be a torch.nn.Module with trainable parameters.")
    for name, parameter in predictor.named_parameters():
        if parameter.is_complex():
            raise InputError(f'{what}: "{name}" is complex. Keep it as real pairs, with view_as_complex.')
    habits = Habits(_input_type(predictor, task))
    rows = task.trial_rows(2 * _TRIAL_ROWS)
    with torch.enable_grad():
        output = _call(predictor.eval(), habits.inputs(rows[:2]), what)
    try:
        habits = replace(habits, probability=ends_in_sigmoid(output))
        logits = as_logits(output, 2, task.classes)
    except InputError as error:
        raise InputError(f"{what}: {error}") from None

    def train(copy: nn.Module, batch: int) -> None:
        with seeded_torch(CPU, 0):
            _call(copy, habits.inputs(rows[batch::2]), what)

    with torch.no_grad(), seeded_torch(CPU, 0):
        needs_pairs = True
        with suppress(Exception):
            alone = as_logits(predictor(habits.inputs(rows[:1])), 1, task.classes)
            needs_pairs = not torch.allclose(alone[0], logits[0], rtol=0.05, atol=0.05, equal_nan=True)
        running = find_running_buffers(predictor, train)
    return replace(habits, needs_pairs=needs_pairs, running_buffers=tuple(running))


def classes_of(predictor: nn.Module, task: Task) -> int:
    """How many classes `predictor` tells apart, whatever `task.classes` says."""
    x = Habits(_input_type(predictor, task)).inputs(task.trial_rows(_TRIAL_ROWS))
    with torch.no_grad():
        return count_classes(_call(predictor.eval(), x, "the model"), len(x))


def _call(predictor: nn.Module, x: Tensor, what: str) -> object:
    kind = str(x.dtype).removeprefix("torch.")
    with users_code(f"{what}, on a batch of {kind} of shape {tuple(x.shape)},"):
        return predictor(x)


def _input_type(predictor: nn.Module, task: Task) -> torch.dtype:
    """Inputs that are given keep their type, and encoded features take that of the model."""
    if task.dtype is not None:
        if not isinstance(dtype := getattr(torch, task.dtype, None), torch.dtype):
            raise InputError(f"the inputs are {task.dtype}, which torch has no type for.")
        return dtype
    types = {each.dtype for each in predictor.parameters() if each.is_floating_point()}
    return types.pop() if len(types) == 1 else torch.float32
