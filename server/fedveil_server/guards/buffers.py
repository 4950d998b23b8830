"""Keeps poisoned buffers out of the global model. See docs/security/guards.md.

A rule bounds how far an attacker moves the aggregate, but a small move is enough to make a variance negative,
and one channel that is divided by nearly zero swamps all others. So the server checks the opened buffers
against its own validation rows. That asks nothing of the ciphertexts, and works under every rule.
"""

import itertools
import math

import numpy as np
import torch
from numpy.typing import NDArray

from fedveil_core.arrays import Floats
from fedveil_core.data.rows import Rows
from fedveil_core.models import Network
from fedveil_core.models.buffers import NormLayer, padded_variance
from fedveil_core.models.devices import seeded_torch

# How far a statistic strays: in standard deviations for a mean, and as a logarithm for a variance.
_USUAL_IN_A_LAYER = math.log(2)
_USUAL_IN_A_CHANNEL = math.log(8)
_ABSURD = math.log(1000)
_HARM = 0.05
"""A rise in `Network.badness`, as a share of its scale, that is more than chance."""
_SLOW_ROUNDS, _FEWEST_BATCHES = 3, 8
"""After so many rounds, a robust rule expects this many batches in each, whatever the clients count."""
_LONGEST_START = 4.0
"""The norm that the way from the initial statistics to the true ones may have, as an update."""

REMEASURED = (
    "the clients' running statistics were impossible, or strayed and did harm, so the server measured its "
    "own on the validation rows"
)
KEPT = "the clients' buffers did harm on the validation rows, so the model kept its own"
RERUN = (
    "the clients' buffers did harm, so the server made its own in training passes over the validation rows"
)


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
        # The rows may be sorted by class, and a batch must not be.
        self._order = np.random.default_rng(0).permutation(len(rows))
        self._layers = network.running.norm_layers
        self._statistics, self._batch_counts = np.zeros((2, network.running.size), bool)
        for layer in self._layers:
            self._statistics[layer.mean] = self._statistics[layer.variance] = True
            self._batch_counts[layer.batches or slice(0)] = True

    def start(self, model: Floats, max_norm: float) -> Floats:
        """The initial `model`, with measured statistics if its own are far off, as for unscaled inputs.

        Mending those would otherwise be most of each first update, and hide an attack in its norm.
        """
        if not len(self._rows):
            return model
        measured = self.measured(model)
        length = np.linalg.norm(self._network.update(model, measured))
        return measured if length > (_LONGEST_START if self.robust else max_norm / 4) else model

    def checked(self, previous: Floats, proposed: Floats) -> tuple[Floats, list[str]]:
        """Return the model `proposed` with buffers that can be trusted, and warnings if those are others."""
        if not self._initial.size:
            return proposed, []
        model = proposed.copy()
        warnings: list[str] = []
        buffers, before = model[self._place], previous[self._place]
        counts = self._batch_counts
        counted_down = (buffers[counts] < before[counts] - 0.5).any()
        buffers[counts] = np.maximum(buffers[counts], before[counts])
        if not len(self._rows):
            for layer in self._layers:
                variance = buffers[layer.variance]
                variance[:] = np.where(variance < 0, before[layer.variance], variance)
            return model, []
        # What these buffers mean is unknown, so all that can be asked is whether they work.
        if (others := ~(self._statistics | self._batch_counts)).any():
            model, warnings = self._best(model, others, before)
        if self._layers:
            measured = self.measured(model, before)
            ever = np.concatenate([self._stray(layer, model, measured, (0, 1)) for layer in self._layers])
            now = [self._stray(layer, model, measured, self._lags(layer, model)) for layer in self._layers]
            unusual = any(each.max() > _USUAL_IN_A_CHANNEL or _rms(each) > _USUAL_IN_A_LAYER for each in now)
            if counted_down or not ever.max() < _ABSURD or (unusual and self._is_worse(model, measured)):
                model, warnings = measured, [*warnings, REMEASURED]
        return model, warnings

    def _best(self, model: Floats, others: NDArray[np.bool_], before: Floats) -> tuple[Floats, list[str]]:
        """`model`, unless the old values of the `others` buffers, or the server's own, are clearly better."""

        def score(candidate: Floats) -> tuple[float, float]:
            return self._badness(self.measured(candidate, before))

        kept = self._with(model, others, before)
        (proposed, _), (old, scale) = score(model), score(kept)
        if not self.robust and self.round <= _SLOW_ROUNDS and proposed <= old + _HARM * scale:
            return model, []
        # With the old values as the only choice, one client could hold them at their start for ever.
        own = self._after_training_passes(kept)
        rerun = self._with(kept, others & np.isfinite(own), own)
        if proposed <= min(old, new := score(rerun)[0]) + _HARM * scale:
            return model, []
        return (rerun, [RERUN]) if new < old else (kept, [KEPT])

    @torch.no_grad()
    def _after_training_passes(self, model: Floats) -> Floats:
        """The buffers that a client with the validation rows would get, if it moved no parameter."""
        network, rows = self._network, self._rows
        network.load_vector(model)
        network.train()
        with seeded_torch(network.device, self.round):
            for batch in itertools.islice(itertools.cycle(network.passes(rows)), _FEWEST_BATCHES):
                network.batch_outputs(network.batch(rows.take(self._order[batch])))
        return network.vector()[self._place]

    @torch.no_grad()
    def measured(self, model: Floats, fallback: Floats | None = None) -> Floats:
        """`model` with the running statistics of the validation rows.

        Args:
            fallback: Buffers for a layer that those rows do not reach. By default, the model's own.
        """
        if not self._layers:
            return model
        network, seen = self._network, 0
        start = model if fallback is None else self._with(model, self._statistics, fallback)
        # TorchScript fixes a layer's momentum, so its averages start from zero and are corrected for that.
        scripted = [layer for layer in self._layers if isinstance(layer.module, torch.jit.ScriptModule)]
        eager, zeroed = [layer for layer in self._layers if layer not in scripted], start.copy()
        for layer in scripted:
            for place in (layer.mean, layer.variance, layer.batches or slice(0)):
                zeroed[self._place][place] = 0
        network.load_vector(zeroed)
        network.eval()
        for layer in self._layers:
            layer.module.training = True
        try:
            for rows in (passes := [self._order[batch] for batch in network.passes(self._rows)]):
                seen += len(rows)
                for layer in eager:
                    layer.module.momentum = len(rows) / seen
                network.batch_outputs(network.batch(self._rows.take(rows)))
        finally:
            for layer in eager:
                layer.module.momentum = layer.momentum
        found = network.vector()[self._place]
        for layer in scripted:
            count = found[layer.batches or slice(0)].sum() or len(passes)
            reached = found[layer.variance].any()
            share = 1 - (1 - (layer.momentum or 1)) ** count if reached else np.nan
            for place in (layer.mean, layer.variance):
                found[place] = found[place] / share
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
        (own, _), (others, scale) = self._badness(model), self._badness(other)
        return own > others + _HARM * scale

    def _badness(self, model: Floats) -> tuple[float, float]:
        self._network.load_vector(model)
        return self._network.badness(self._rows)

    def _with(self, model: Floats, which: NDArray[np.bool_], buffers: Floats) -> Floats:
        changed = model.copy()
        changed[self._place][which] = buffers[which]
        return changed


def _outside(values: Floats, a: Floats, b: Floats) -> Floats:
    return np.abs(values - np.clip(values, np.minimum(a, b), np.maximum(a, b)))


def _rms(values: Floats) -> float:
    return float(np.sqrt(np.mean(values**2)))
