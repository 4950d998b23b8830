"""Keeps poisoned buffers out of the global model. See docs/security/guards.md.

A rule bounds how far an attacker moves the aggregate, but a small move is enough to make a variance negative,
and one channel that is divided by nearly zero swamps all others. So the server checks the opened buffers
against its own validation rows. That asks nothing of the ciphertexts, and works under every rule.
"""

import math

import numpy as np
import torch

from fedveil_core.arrays import Floats
from fedveil_core.data.rows import Rows
from fedveil_core.models import Network
from fedveil_core.models.buffers import NormLayer, padded_variance
from fedveil_core.models.network import batches
from fedveil_core.planes.reduction import brier_scores

# How far a statistic strays: in standard deviations for a mean, and as a logarithm for a variance.
_USUAL_IN_A_LAYER = math.log(2)
_USUAL_IN_A_CHANNEL = math.log(16)
_ABSURD = math.log(1000)
_HARM = 0.05
"""A rise in the mean Brier score, which runs from 0 to 2, that is more than chance."""

REMEASURED = (
    "the clients' running statistics were impossible, or strayed and did harm, so the server measured its "
    "own on the validation rows"
)
KEPT = "the clients' buffers did harm on the validation rows, so the model kept its own"


class BufferGuard:
    """Judges the running buffers of `network`, which holds the initial model, on the validation `rows`."""

    def __init__(self, network: Network, rows: Rows) -> None:
        self._network, self._rows, self._place = network, rows, network.buffer_place
        self._initial = network.vector()[self._place].copy()
        self._layers, running = network.running.norm_layers, network.running
        self._statistics = np.zeros(running.size, bool)
        for layer in self._layers:
            self._statistics[layer.mean] = self._statistics[layer.variance] = True
        self._batch_counts = np.zeros(running.size, bool)
        for name in running.counters:
            self._batch_counts[running.places[name]] = name.endswith("num_batches_tracked")

    def checked(self, previous: Floats, proposed: Floats) -> tuple[Floats, list[str]]:
        """Return the model `proposed` with buffers that can be trusted, and warnings if those are others."""
        if not self._initial.size:
            return proposed, []
        model, warnings = proposed.copy(), []
        buffers, before = model[self._place], previous[self._place]
        buffers[self._batch_counts] = np.maximum(buffers[self._batch_counts], 0)
        # What these buffers mean is unknown, so all that can be asked is whether they work.
        if (others := ~(self._statistics | self._batch_counts)).any():
            fallback = self._with(model, others, before)
            if self._is_worse(self.measured(model, before), self.measured(fallback, before)):
                model, warnings = fallback, [KEPT]
        if self._layers:
            measured = self.measured(model, before)
            strays = [self._stray(layer, model, measured) for layer in self._layers]
            worst = max(stray.max() for stray in strays)
            unusual = worst > _USUAL_IN_A_CHANNEL or max(map(_rms, strays)) > _USUAL_IN_A_LAYER
            if not worst < _ABSURD or (unusual and self._is_worse(model, measured)):
                model, warnings = measured, [*warnings, REMEASURED]
        return model, warnings

    @torch.no_grad()
    def measured(self, model: Floats, fallback: Floats | None = None) -> Floats:
        """`model` with the running statistics of the validation rows.

        Args:
            fallback: Buffers for a layer that those rows do not reach. By default, the model's own.
        """
        if not self._layers:
            return model
        network, x, seen = self._network, self._rows.x, 0
        start = model if fallback is None else self._with(model, self._statistics, fallback)
        network.load_vector(start)
        network.eval()
        momenta = [layer.module.momentum for layer in self._layers]
        # The rows may be sorted by class, and a batch must not be.
        order = np.random.default_rng(0).permutation(len(x))
        try:
            for batch in batches(x):
                seen += len(order[batch])
                for layer in self._layers:
                    layer.module.training = True
                    layer.module.momentum = len(order[batch]) / seen  # type: ignore[assignment]
                network.predict(network.inputs(x[order[batch]]))
        finally:
            for layer, momentum in zip(self._layers, momenta, strict=True):
                layer.module.momentum = momentum
        found = network.vector()[self._place]
        return self._with(start, self._statistics & np.isfinite(found), found)

    def _stray(self, layer: NormLayer, model: Floats, measured: Floats) -> Floats:
        """How far each of a layer's statistics lies off the way from its initial value to the measured one.

        Honest running statistics lie along that way, as they lag behind the true ones.
        """
        own, true = model[self._place], measured[self._place]
        if not (own[layer.variance] >= 0).all() or not np.isfinite(own[layer.mean]).all():
            return np.array([np.inf])
        padding = padded_variance(true[layer.variance], layer.eps) - true[layer.variance]
        ends = (own, self._initial, true)
        means = _outside(*(each[layer.mean] for each in ends)) / np.sqrt(true[layer.variance] + padding)
        variances = _outside(*(np.log(each[layer.variance] + padding) for each in ends))
        return np.concatenate([means, variances])

    def _is_worse(self, model: Floats, other: Floats) -> bool:
        return bool(self._brier(model) > self._brier(other) + _HARM)

    def _brier(self, model: Floats) -> float:
        self._network.load_vector(model)
        return float(brier_scores(self._network.logits(self._rows.x), self._rows.y).mean())

    def _with(self, model: Floats, which: np.ndarray, buffers: Floats) -> Floats:
        changed = model.copy()
        changed[self._place][which] = buffers[which]
        return changed


def _outside(values: Floats, a: Floats, b: Floats) -> Floats:
    return np.abs(values - np.clip(values, np.minimum(a, b), np.maximum(a, b)))


def _rms(values: Floats) -> float:
    return float(np.sqrt(np.mean(values**2)))
