"""Copies a user's module."""

import copy
from typing import Any, TypeVar

from torch import Tensor, nn

from fedveil_core.errors import users_code

M = TypeVar("M", bound=nn.Module)


def copy_module(module: M) -> M:
    """`copy.deepcopy`, also for a lazy layer's buffers, and a computed tensor such as `weight_norm` keeps."""
    computed: dict[int, Any] = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in (*vars(layer).values(), *layer.buffers(recurse=False))
        if isinstance(value, Tensor) and not value.is_leaf
    }
    for buffer in module.buffers():
        if isinstance(buffer, nn.UninitializedBuffer):
            computed[id(buffer)] = nn.UninitializedBuffer(device=buffer.device, dtype=buffer.dtype)
    with users_code("copying the model"):
        return copy.deepcopy(module, computed)
