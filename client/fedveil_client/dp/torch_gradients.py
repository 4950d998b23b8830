"""Clipped per-row gradients of any torch model, by the fastest way that agrees with autograd."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch import Tensor

from fedveil_client.dp.clipping import network_norms
from fedveil_client.dp.opacus_gradients import by_opacus
from fedveil_client.dp.row_gradients import Objective, RowGradients, by_autograd
from fedveil_client.dp.snapshot import Snapshot
from fedveil_client.dp.trial import TRIAL_ROWS, Trial
from fedveil_core.arrays import Floats, Ints
from fedveil_core.data.lazy import Inputs
from fedveil_core.errors import InputError
from fedveil_core.models import Network
from fedveil_core.models.building import refuse_batch_statistics

_log = logging.getLogger(__name__)

_MOST_ROWS, _MOST_NUMBERS = 128, 2**24
"""Per-row gradients are held for this many rows and numbers at a time, however large the batch."""
_LONG = 2**16
"""torch's `norm` adds up in sequence, and falls short of the true norm of more numbers than this."""


class TorchGradients:
    """The `ClippedGradients` of the losses that `LocalTrainer` descends.

    After each call, `network` is in training mode and otherwise as it was when this was built.

    Attributes:
        ways: For the predictor and any generator, how it takes many rows at once. None means row by row.
    """

    def __init__(
        self, network: Network, *, clip: float, closeness: float, class_weights: Sequence[float] | None = None
    ) -> None:
        refuse_batch_statistics(network)
        self._network, self._snapshot = network, Snapshot(*network.train().children())
        self._objectives = [Objective(network)]
        if network.generator is not None:
            self._objectives.append(Objective(network, closeness))
        self._norms = network_norms(clip=clip, has_generator=network.generator is not None)
        self._class_weights = network.tensor(np.array(class_weights or [1] * network.task.classes, float))
        self._chunk = max(1, min(_MOST_ROWS, _MOST_NUMBERS // network.size))
        self._public_row, self._warned = network.task.trial_rows(1), False
        self.ways: list[RowGradients | None] = []
        with self._training():
            trial = Trial(network, self._snapshot.restore)
            trial.refuse_mixed_rows()
            for objective in self._objectives:
                expected = trial.autograd(objective)
                self.ways.append(
                    trial.batched_way(objective, expected) if self._chunk >= TRIAL_ROWS else None
                )

    def __call__(self, model: Floats, x: Inputs, labels: Ints, targets: Ints) -> Floats:
        network, model = self._network, model.astype(np.float32)
        total = np.zeros(network.size)
        sums = np.split(total, [network.predictor_size])
        with self._training():
            if self.ways[0] is not by_opacus:
                # A model that fails whatever the rows must stop the run, which no private row may do.
                self._run(by_autograd, self._objectives[0], model, self._public_row, np.zeros(1, np.int64))
            for at in range(0, len(x), self._chunk):
                chunk = slice(at, at + self._chunk)
                rows, weights = np.asarray(x[chunk]), self._class_weights[network.tensor(labels[chunk])]
                for part, classes in enumerate((labels, targets)[: len(self._objectives)]):
                    for done, gradients in self._per_row(part, model, rows, classes[chunk]):
                        sums[part] += _clipped_sum(gradients, self._norms[part], weights[done]).cpu().numpy()
        return total

    def _per_row(
        self, part: int, model: Floats, x: Inputs, classes: Ints
    ) -> Iterator[tuple[slice, list[Tensor]]]:
        """Stretches of the rows, and their gradients. A row on which the model raises is left out."""
        objective, way = self._objectives[part], self.ways[part]
        if way is not None:
            # One bad row, such as a token id out of range, must not cost the others their gradients.
            with suppress(Exception):
                yield slice(None), self._run(way, objective, model, x, classes)
                return
        for row in (slice(at, at + 1) for at in range(len(x))):
            try:
                yield row, self._run(by_autograd, objective, model, x[row], classes[row])
            except InputError as error:
                if not self._warned:
                    _log.warning("dp-sgd leaves out each row on which the model fails. For one, %s", error)
                self._warned = True

    def _run(
        self, way: RowGradients, objective: Objective, model: Floats, x: Inputs, classes: Ints
    ) -> list[Tensor]:
        self._snapshot.restore()
        self._network.load_vector(model)
        return way(objective, self._network.inputs(x), self._network.tensor(classes))

    @contextmanager
    def _training(self) -> Iterator[None]:
        try:
            # torch warns of each operation that vmap does row by row.
            with warnings.catch_warnings(action="ignore"), torch.enable_grad():
                yield
        finally:
            self._snapshot.restore()


def _clipped_sum(gradients: list[Tensor], clip: float, weights: Tensor) -> Tensor:
    # In half precision, rounding would carry a row past the clip norm.
    gradients = [part.float() for part in gradients]
    squares = [part.square().sum(1) if part.shape[1] > _LONG else part.norm(dim=1) ** 2 for part in gradients]
    norms = torch.stack(squares).sum(dim=0).sqrt()
    finite = norms.isfinite()
    if not finite.all():
        gradients, norms, weights = [part[finite] for part in gradients], norms[finite], weights[finite]
    factors = weights * clip / norms.clamp(min=clip)
    return torch.cat([factors @ part for part in gradients])
