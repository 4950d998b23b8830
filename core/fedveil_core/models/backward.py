"""Gradients of a model's output."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def gradients_of(
    output: Tensor, parameters: Sequence[Tensor], factors: Tensor | None = None, *, retain_graph: bool = False
) -> Sequence[Tensor | None]:
    """`torch.autograd.grad`, also through reentrant checkpointing. An unused parameter has None."""
    if not _is_checkpointed(output):
        return torch.autograd.grad(output, parameters, factors, retain_graph=retain_graph, allow_unused=True)
    # Only a full backward pass reaches the parameters within a checkpoint.
    for parameter in parameters:
        parameter.grad = None
    torch.autograd.backward(output, factors, retain_graph=retain_graph)
    found = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    return found


def _is_checkpointed(output: Tensor) -> bool:
    waiting: list[Any] = [output.grad_fn]
    seen = {None}
    while waiting:
        if (step := waiting.pop()) not in seen:
            if "Checkpoint" in step.name():
                return True
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    return False
