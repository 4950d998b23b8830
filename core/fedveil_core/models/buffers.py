"""The buffers that training changes, such as BatchNorm's running statistics, as part of the model's vector.

A model's vector holds them as they are. An *update* holds their change in units of their own size, since a
variance of 1,000 must not outweigh the parameters in a norm or a distance, nor one of 0.001 drown in CKKS
noise. The units follow from the global model, so all parties agree, and a mean of updates gives the mean of
the buffers.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedveil_core.arrays import Floats
from fedveil_core.errors import InputError
from fedveil_core.models.copies import copy_module

_UNIT = 32
"""Times a buffer's size. Honest changes then add little to an update's norm, and gross ones much."""
_COUNTER_UNIT = 1024


@dataclass(frozen=True)
class NormLayer:
    """A normalisation layer, and where its mean, variance and count of batches lie among the buffers."""

    module: Any
    mean: slice
    variance: slice
    batches: slice | None
    eps: float
    momentum: float | None


class RunningBuffers:
    """The buffers of `module` with these `names`, as one vector of `size` numbers."""

    def __init__(self, module: nn.Module, names: Sequence[str]) -> None:
        self._module, self.names = module, list(names)
        self.sizes = [module.get_buffer(name).numel() for name in names]
        self.size = sum(self.sizes)
        ends = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        self.places = dict(zip(names, itertools.starmap(slice, ends), strict=True))
        self.counters = [name for name in names if not module.get_buffer(name).is_floating_point()]
        self._constants = (dict(module.named_buffers()).keys() & module.state_dict().keys()) - set(names)
        self.norm_layers = [
            NormLayer(
                layer,
                self.places[_join(path, "running_mean")],
                self.places[_join(path, "running_var")],
                self.places.get(_join(path, "num_batches_tracked")),
                layer.eps,
                layer.momentum,
            )
            for path, layer in module.named_modules()
            if isinstance(layer, nn.modules.batchnorm._NormBase)
            and {_join(path, "running_mean"), _join(path, "running_var")} <= self.places.keys()
        ]

    def tensors(self) -> list[Tensor]:
        # Found anew each time, as a layer may replace its buffer instead of writing into it.
        return [self._module.get_buffer(name) for name in self.names]

    def load(self, values: Tensor) -> None:
        for name, old in zip(self.names, self.tensors(), strict=True):
            new = values[self.places[name]].view(old.shape)
            owner, _, attribute = name.rpartition(".")
            new = new.round() if name in self.counters else new
            setattr(self._module.get_submodule(owner), attribute, new.to(old.dtype, copy=True))

    def units(self, values: Floats) -> Floats:
        """What 1 in an update stands for, for each number, when the global model has these `values`."""
        units = np.empty(self.size)
        for name, place in self.places.items():
            typical = max(float(np.sqrt(np.mean(values[place] ** 2))), 1.0)
            units[place] = _COUNTER_UNIT if name in self.counters else _UNIT * typical
        for layer in self.norm_layers:
            variance = padded_variance(values[layer.variance], layer.eps)
            units[layer.mean], units[layer.variance] = _UNIT * np.sqrt(variance), _UNIT * variance
        return units

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Undo what passes in training mode do to the buffers."""
        before = [tensor.detach().flatten().float() for tensor in self.tensors()]
        saved = torch.cat(before) if before else None
        try:
            yield
        finally:
            if saved is not None:
                self.load(saved)

    @contextmanager
    def others_constant(self) -> Iterator[None]:
        """Refuse a change to a saved buffer that is not exchanged, since it would be lost."""
        before = {name: self._module.get_buffer(name).clone() for name in self._constants}
        yield
        for name, value in before.items():
            if not same_values(value, self._module.get_buffer(name)):
                raise InputError(
                    f'training changed the buffer "{name}", which stayed the same in trial passes and so is '
                    "not exchanged.\nUpdate it in every training pass, or register it with persistent=False "
                    "if each client may keep its own."
                )


def padded_variance(variance: Floats, eps: float) -> Floats:
    """A little is added, so that a channel that is nearly always zero has a size too."""
    variance = np.maximum(variance, 0)
    return variance + 0.05 * np.median(variance) + eps


def find_running_buffers(module: nn.Module, run: Callable[[nn.Module, int], object]) -> list[str]:
    """The names of the buffers that change in training mode.

    Args:
        run: Calls a copy of the module on the batch of the given number, 0 or 1.
    """
    if not any(layer._buffers for layer in module.modules()):
        return []
    start, saved = dict(module.named_buffers()), module.state_dict().keys()
    ends = []
    for batch in (0, 1):
        trial = copy_module(module).train()
        run(trial, batch)
        run(trial, batch)
        ends.append(dict(trial.named_buffers()))
    names = []
    for name, end in ends[0].items():
        if name in start and same_values(start[name], end) and same_values(start[name], ends[1][name]):
            continue
        # A buffer that is not saved, and is the same whatever the rows, is a cache.
        if name not in trial.state_dict() and same_values(end, ends[1][name]):
            continue
        if name not in saved or start[name].shape != end.shape or not start[name].isfinite().all():
            raise InputError(
                f'training changes the buffer "{name}", which cannot be exchanged.\nRegister it as '
                "persistent, with finite values, in the shape that it will keep."
            )
        names.append(name)
    return names


def same_values(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
