"""Clipped per-row gradients of any torch model, from Opacus's hooks."""

import copy
import warnings

import numpy as np
import torch
from opacus import GradSampleModule
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedveil_client.dp.clipping import network_norms
from fedveil_core.arrays import Floats, Ints
from fedveil_core.errors import InputError, as_input_error
from fedveil_core.models import Network
from fedveil_core.models.devices import seeded_torch

_MOST_ROWS, _MOST_NUMBERS = 128, 2**24
"""Per-row gradients are held for this many rows and numbers at a time, however large the batch."""


class OpacusGradients:
    """The `ClippedGradients` of the losses that `LocalTrainer` descends."""

    def __init__(self, network: Network, *, clip: float, closeness: float) -> None:
        # Hooks go on a copy, as the caller may use its network for other things.
        self._network = network = copy.deepcopy(network).train()
        for layer in network.modules():
            # Opacus's hooks forbid overwriting a layer's output.
            if getattr(layer, "inplace", False):
                setattr(layer, "inplace", False)  # noqa: B010
        self._closeness = closeness
        self._norms = network_norms(clip=clip, has_generator=network.generator is not None)
        self._chunk = max(1, min(_MOST_ROWS, _MOST_NUMBERS // network.size))
        advice = '\nUse layers that it supports, with no in-place operations, or dp.mechanism = "update".'
        with as_input_error("Opacus cannot compute this model's per-row gradients", ending=advice):
            self._hooks = GradSampleModule(network.predictor, loss_reduction="sum")
            if network.generator is not None:
                GradSampleModule(network.generator, loss_reduction="sum")
            independent = self._rows_are_independent()
        if not independent:
            raise InputError(
                "this model lets one row affect another's gradient, or keeps statistics of the rows, so "
                "dp-sgd cannot bound a row's influence. Normalise with torch.nn.GroupNorm, never over the "
                'batch, or use dp.mechanism = "update".'
            )

    def __call__(self, model: Floats, x: Floats, labels: Ints, targets: Ints) -> Floats:
        network = self._network
        network.load_vector(model)
        total = np.zeros(network.size)
        for at in range(0, len(x), self._chunk):
            chunk = [network.tensor(part[at : at + self._chunk]) for part in (x, labels, targets)]
            sums = map(_clipped_sum, self._per_row(*chunk), self._norms)
            total += torch.cat(list(sums)).cpu().numpy()
        return total

    def _per_row(self, x: Tensor, labels: Tensor, targets: Tensor) -> list[list[Tensor]]:
        """For each network, each parameter's gradients, one row of the batch to a row."""
        network = self._network
        self._hooks.enable_hooks()
        loss = cross_entropy(network.predictor(x), labels, reduction="sum")
        gradients = [_collect(loss, network.predictor_parameters, len(x))]
        if network.generator is not None:
            # With the hooks on, this pass would add the generator's loss to the predictor's gradients.
            self._hooks.disable_hooks()
            shift = network.shift(x, targets)
            validity = cross_entropy(network.predictor(x + shift), targets, reduction="sum")
            loss = validity + self._closeness * shift.abs().flatten(1).mean(dim=1).sum()
            gradients.append(_collect(loss, network.generator_parameters, len(x)))
        network.zero_grad()
        return gradients

    def _rows_are_independent(self) -> bool:
        """Try made-up rows: changing the others must leave the first's gradient, and every buffer, alone."""
        network = self._network
        buffers = [buffer.clone() for buffer in network.buffers()]
        rows = np.random.default_rng(0).normal(size=(5, *network.task.input_shape))
        labels = network.tensor(np.zeros(3, np.int64))
        first = []
        for chosen in ([0, 1, 2], [0, 3, 4]):
            with seeded_torch(network.device, 0):
                gradients = self._per_row(network.tensor(rows[chosen]), labels, labels)
            first.append(torch.cat([part[0] for parts in gradients for part in parts]))
        unchanged = all(map(torch.equal, buffers, network.buffers()))
        return unchanged and bool((first[0] - first[1]).norm() <= 1e-4 * first[0].norm())


def _collect(loss: Tensor, parameters: list[nn.Parameter], rows: int) -> list[Tensor]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Full backward hook is firing")
        loss.backward()
    gradients = []
    for parameter in parameters:
        found = getattr(parameter, "grad_sample", None)
        if found is None and parameter.grad is None:
            found = parameter.new_zeros(rows, parameter.numel())
        if not isinstance(found, Tensor) or len(found) != rows:
            raise ValueError("a parameter is used outside its layer, or on something other than the batch.")
        gradients.append(found.reshape(rows, -1))
        parameter.grad_sample = None  # type: ignore[attr-defined]
    return gradients


def _clipped_sum(gradients: list[Tensor], clip: float) -> Tensor:
    norms = torch.stack([part.norm(dim=1) for part in gradients]).norm(dim=0)
    finite = norms.isfinite()
    if not finite.all():
        gradients, norms = [part[finite] for part in gradients], norms[finite]
    factors = clip / norms.clamp(min=clip)
    return torch.cat([factors @ part for part in gradients])
