"""Keeps poisoned buffers out of the global model. See docs/security/guards.md.

A rule bounds how far an attacker moves the aggregate, but a small move is enough to make a variance negative,
and one channel that is divided by nearly zero swamps all others. So the server checks the opened buffers
against its own validation rows. That asks nothing of the ciphertexts, and works under every rule.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from fedveil_core.arrays import Floats
from fedveil_core.data.rows import Rows
from fedveil_core.models import Network
from fedveil_core.models.buffers import NormLayer, padded_variance
from fedveil_core.models.network import batches
from fedveil_core.planes.reduction import brier_scores

# How far a statistic strays: in standard deviations for a mean, and as a logarithm for a variance.
_USUAL_IN_A_LAYER = math.log(2)
_USUAL_IN_A_CHANNEL = math.log(8)
_ABSURD = math.log(1000)
_HARM = 0.05
"""A rise in the mean Brier score, which runs from 0 to 2, that is more than chance."""
_SLOW_ROUNDS, _FEWEST_BATCHES = 3, 8
"""After so many rounds, a robust rule expects this many batches in each, whatever the clients count."""
_LONGEST_START = 4.0
"""The norm that the way from the initial statistics to the true ones may have, as an update."""

REMEASURED = (
    "the clients' running statistics were impossible, or strayed and did harm, so the server measured its "
    "own on the validation rows"
)
KEPT = "the clients' buffers did harm on the validation rows, so the model kept its own"


class BufferGuard:
    """Judges the running buffers of `network`, which holds the initial model, on the validation `rows`.

    Attributes:
        robust: Whether the rule is meant to withstand attackers. A plain average is left alone for longer.
        round: The number of the round in progress.
    """

    def __init__(self, network: Network, rows: Rows) -> None:
        self._network, self._rows, self._place = network, rows, network.buffer_place
        self.robust, self.round = True, 1
        self._initial = network.vector()[self._place].copy()
        self._layers = network.running.norm_layers
        self._statistics, self._batch_counts = np.zeros((2, network.running.size), bool)
        for layer in self._layers:
            self._statistics[layer.mean] = self._statistics[layer.variance] = True
            self._batch_counts[layer.batches or slice(0)] = True

    def start(self, model: Floats, max_norm: float) -> Floats:
        """The initial `model`, with measured statistics if its own are far off, as for unscaled inputs.

        Mending those would otherwise be most of each first update, and hide an attack in its norm.
        """
        measured = self.measured(model)
        length = np.linalg.norm(self._network.update(model, measured))
        return measured if length > (_LONGEST_START if self.robust else max_norm / 4) else model

    def checked(self, previous: Floats, proposed: Floats) -> tuple[Floats, list[str]]:
        """Return the model `proposed` with buffers that can be trusted, and warnings if those are others."""
        if not self._initial.size:
            return proposed, []
        model, warnings = proposed.copy(), []
        buffers, before = model[self._place], previous[self._place]
        counts = self._batch_counts
        counted_down = (buffers[counts] < before[counts] - 0.5).any()
        buffers[counts] = np.maximum(buffers[counts], before[counts])
        # What these buffers mean is unknown, so all that can be asked is whether they work.
        if (others := ~(self._statistics | self._batch_counts)).any():
            fallback = self._with(model, others, before)
            if self._is_worse(self.measured(model, before), self.measured(fallback, before)):
                model, warnings = fallback, [KEPT]
        if self._layers:
            measured = self.measured(model, before)
            ever = np.concatenate([self._stray(layer, model, measured, (0, 1)) for layer in self._layers])
            now = [self._stray(layer, model, measured, self._lags(layer, model)) for layer in self._layers]
            unusual = any(each.max() > _USUAL_IN_A_CHANNEL or _rms(each) > _USUAL_IN_A_LAYER for each in now)
            if counted_down or not ever.max() < _ABSURD or (unusual and self._is_worse(model, measured)):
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
        # The rows may be sorted by class, and a batch must not be.
        order = np.random.default_rng(0).permutation(len(x))
        try:
            for batch in batches(x):
                seen += len(order[batch])
                for layer in self._layers:
                    layer.module.training = True
                    layer.module.momentum = len(order[batch]) / seen
                network.predict(network.inputs(x[order[batch]]))
        finally:
            for layer in self._layers:
                layer.module.momentum = layer.momentum
        found = network.vector()[self._place]
        return self._with(start, self._statistics & np.isfinite(found), found)

    def _lags(self, layer: NormLayer, model: Floats) -> tuple[float, float]:
        """The least and the most of their initial value that honest running averages still hold."""
        counted = 0.0
        if layer.batches is not None:
            counted = float((model[self._place] - self._initial)[layer.batches].sum())
        batches = max(counted, self.round, self.robust * _FEWEST_BATCHES * (self.round - _SLOW_ROUNDS))
        keep = 0.0 if layer.momentum is None else 1 - layer.momentum
        return keep ** (2 * batches) if counted else 0, keep ** (batches / 2)

    def _stray(self, layer: NormLayer, model: Floats, measured: Floats, lags: tuple[float, float]) -> Floats:
        """How far each of a layer's statistics lies from ones that lag behind the measured by `lags`."""
        own, true = model[self._place], measured[self._place]
        if not (own[layer.variance] >= 0).all() or not np.isfinite(own[layer.mean]).all():
            return np.array([np.inf])
        padding = padded_variance(true[layer.variance], layer.eps) - true[layer.variance]
        ends = (own, *(true + lag * (self._initial - true) for lag in lags))
        means = _outside(*(each[layer.mean] for each in ends)) / np.sqrt(true[layer.variance] + padding)
        variances = _outside(*(np.log(each[layer.variance] + padding) for each in ends))
        return np.concatenate([means, variances])

    def _is_worse(self, model: Floats, other: Floats) -> bool:
        return bool(self._brier(model) > self._brier(other) + _HARM)

    def _brier(self, model: Floats) -> float:
        self._network.load_vector(model)
        return float(brier_scores(self._network.logits(self._rows.x), self._rows.y).mean())

    def _with(self, model: Floats, which: NDArray[np.bool_], buffers: Floats) -> Floats:
        changed = model.copy()
        changed[self._place][which] = buffers[which]
        return changed


def _outside(values: Floats, a: Floats, b: Floats) -> Floats:
    return np.abs(values - np.clip(values, np.minimum(a, b), np.maximum(a, b)))


def _rms(values: Floats) -> float:
    return float(np.sqrt(np.mean(values**2)))
