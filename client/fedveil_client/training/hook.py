"""Local training by a user's own loop."""

import logging
from collections.abc import Callable, Mapping, ValuesView
from contextlib import nullcontext
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedveil_client.training.local import Trainer
from fedveil_core.arrays import Floats
from fedveil_core.data.rows import Rows
from fedveil_core.errors import InputError, users_code
from fedveil_core.models import Network
from fedveil_core.models.buffers import same_values
from fedveil_core.models.copies import copy_module, named_tensors
from fedveil_core.models.devices import seeded_torch
from fedveil_core.seeds import seeded

Hook = Callable[[nn.Module, Tensor, Tensor], object]
"""Trains a model on inputs and class indices, in place or by returning the trained state."""

_WRAPPERS = ("module.", "_orig_mod.")
"""What DataParallel and torch.compile put before each key of a state dict."""

_log = logging.getLogger(__name__)


@dataclass
class HookTrainer:
    """A `Trainer` that leaves the predictor to `hook`.

    Attributes:
        built_in: Trains the counterfactual generator, of which the hook knows nothing.
        seed: Seeds torch for the hook, so that a simulation repeats. A real site's hook may draw secrets, and
            has None.
    """

    network: Network
    rows: Rows
    hook: Hook
    built_in: Trainer
    name: str
    seed: int | None

    def __post_init__(self) -> None:
        # The hook may replace, cast or freeze parts of its model, so it gets a copy. It is the same copy in
        # every round, for a hook that keeps its optimiser.
        self._model = copy_module(self.network.predictor)
        self._warned: set[str] = set()

    def update(self, model: Floats, round_number: int) -> Floats:
        network, predictor = self.network, slice(self.network.predictor_size)
        update = self.built_in.update(model, round_number) if network.generator else np.zeros(len(model))
        network.load_vector(model)
        start = network.vector()
        self._adopt(self._train(round_number))
        update[predictor] = network.update(start, network.vector())[predictor]
        if not update[predictor].any():
            self._warn("left the model as it was. Change it in place, or return the trained state dict")
        return update

    def _train(self, round_number: int) -> Mapping[str, object]:
        network = self.network
        x, y = network.inputs(self.rows.x), network.tensor(self.rows.y)
        seed = None if self.seed is None else seeded(self.seed, "hook", self.name, round_number)
        seeding = nullcontext() if seed is None else seeded_torch(network.device, int(seed.integers(2**32)))
        with users_code("the train hook"), seeding, torch.enable_grad():
            self._reset()
            returned = _state_in(self.hook(self._model, x, y), network.predictor)
            return {**self._model.state_dict(), **_with_tied(returned, network.predictor)}

    def _reset(self) -> None:
        """Make the hook's model the global one again, in the same tensors, which an optimiser may hold."""
        predictor, own = self.network.predictor, named_tensors(self._model)
        self.network.habits.train(self._model, one_row=len(self.rows) == 1).zero_grad()
        for name, wanted in named_tensors(predictor).items():
            if (tensor := own.get(name)) is None:
                continue
            if (tensor.dtype, tensor.device) != (wanted.dtype, wanted.device):
                tensor.data = wanted.detach().clone()
            if isinstance(tensor, nn.Parameter):
                tensor.requires_grad_(wanted.requires_grad)
        self._model.load_state_dict(predictor.state_dict())

    @torch.no_grad()
    def _adopt(self, state: Mapping[str, object]) -> None:
        network = self.network
        exchanged = {id(each) for each in (*network.predictor_parameters, *network.running.tensors())}
        for name, own in network.predictor.state_dict(keep_vars=True).items():
            if not isinstance(own, Tensor):
                continue
            if name not in state:
                raise InputError(f'the train hook removed "{name}" from the model.')
            with users_code(f'reading "{name}" from what the train hook gave'):
                new = torch.as_tensor(state[name]).to(own)
            if new.shape != own.shape:
                raise InputError(
                    f'the train hook gave "{name}" the shape {tuple(new.shape)}, and the model has '
                    f"{tuple(own.shape)}."
                )
            if id(own) in exchanged:
                own.copy_(new)
            elif not same_values(own, new):
                self._warn(
                    f'changed "{name}", and that is lost: only trainable parameters, and buffers that a '
                    "forward pass changes, are exchanged"
                )

    def _warn(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            _log.warning("warning: the train hook of %s %s.", self.name, problem)


def _state_in(returned: object, model: nn.Module) -> Mapping[str, object]:
    """The trained state in what a hook returned. Anything else, such as a loss or metrics, is ignored."""
    if isinstance(returned, nn.Module):
        returned = returned.state_dict()
    if isinstance(returned, Mapping):
        names = model.state_dict().keys()
        state = {
            key if key in names else _unwrapped(key): value
            for key, value in returned.items()
            if isinstance(key, str)
        }
        if any(name in state and hasattr(state[name], "shape") for name in names):
            return state
        returned = [each for each in returned.values() if isinstance(each, Mapping | nn.Module)]
    if isinstance(returned, tuple | list | GeneratorType | ValuesView):
        parts = list(returned)
        return _named(parts, model) or next(filter(None, (_state_in(each, model) for each in parts)), {})
    return {}


def _named(values: list[Any], model: nn.Module) -> Mapping[str, object]:
    """Name arrays or tensors that are the state dict, all parameters or the trainable ones, in order."""
    if not values or not all(isinstance(each, np.ndarray | Tensor) for each in values):
        return {}
    state = {name: each for name, each in model.state_dict().items() if isinstance(each, Tensor)}
    trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
    for tensors in (state, dict(model.named_parameters()), trainable):
        if [each.shape for each in values] == [each.shape for each in tensors.values()]:
            return dict(zip(tensors, values, strict=True))
    # Flower's form with a wrong shape, which will be named. Two tensors may as well be a loss and a metric.
    is_flowers = len(values) == len(state) and all(isinstance(each, np.ndarray) for each in values)
    return dict(zip(state, values, strict=True)) if is_flowers else {}


def _with_tied(state: Mapping[str, object], model: nn.Module) -> Mapping[str, object]:
    """`state` with every name of a tensor that has several, of which `named_parameters` gives only one."""
    known = model.state_dict(keep_vars=True)
    given = {id(each): state[name] for name, each in known.items() if name in state}
    return {name: given[id(each)] for name, each in known.items() if id(each) in given}


def _unwrapped(key: str) -> str:
    while key.startswith(_WRAPPERS):
        key = key.partition(".")[2]
    return key
