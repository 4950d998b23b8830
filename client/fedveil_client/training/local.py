"""Local training of the predictor and the counterfactual generator."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedveil_client.training.quadratic import Batch, Slope, is_quadratic, train_quadratic
from fedveil_core.arrays import Floats
from fedveil_core.config import TrainingConfig
from fedveil_core.data.rows import Rows
from fedveil_core.models import Network
from fedveil_core.seeds import seeded

Loss = Callable[[Tensor, Tensor], Tensor]

_SOFTENING = 1e-3


def inverse_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """A loss that is least when the model is most wrong, and stays finite when it is perfect."""
    return (cross_entropy(logits, labels) + _SOFTENING).reciprocal()


_SLOPES: dict[Loss, Slope | None] = {
    cross_entropy: None,
    inverse_cross_entropy: lambda entropy: -1 / (entropy + _SOFTENING) ** 2,
}
"""The losses whose gradients are known in closed form."""


class Trainer(Protocol):
    """Turns the global model into this client's update. Rounds are numbered from 1."""

    def update(self, model: Floats, round_number: int) -> Floats: ...


class LocalTrainer:
    """Clipped SGD whose batches depend only on the seed, the client and the round, so that runs resume."""

    def __init__(
        self,
        network: Network,
        rows: Rows,
        settings: TrainingConfig,
        *,
        seed: int,
        name: str,
        predictor_loss: Loss = cross_entropy,
        validity_loss: Loss = cross_entropy,
    ) -> None:
        self._network, self._rows, self._settings = network, rows, settings
        self._seed, self._name = seed, name
        self._predictor_loss, self._validity_loss = predictor_loss, validity_loss

    def update(self, model: Floats, round_number: int) -> Floats:
        random = seeded(self._seed, "batches", self._name, round_number)
        batches = self._batches(random)
        if is_quadratic(self._network) and self._predictor_loss in _SLOPES and self._validity_loss in _SLOPES:
            return train_quadratic(
                self._network,
                model,
                batches,
                self._settings,
                predictor_slope=_SLOPES[self._predictor_loss],
                validity_slope=_SLOPES[self._validity_loss],
            )
        with _seeded_dropout(seeded(self._seed, "dropout", self._name, round_number)):
            return self._train_by_autograd(model, batches)

    def _batches(self, random: np.random.Generator) -> Iterator[Batch]:
        size = min(self._settings.batch_size, len(self._rows))
        classes = self._network.task.classes
        for offsets in random.integers(1, classes, (self._settings.steps, size)):
            batch = self._rows.take(random.choice(len(self._rows), size, replace=False))
            yield batch.x, batch.y, (batch.y + offsets) % classes

    def _train_by_autograd(self, model: Floats, batches: Iterator[Batch]) -> Floats:
        network = self._network
        network.load_vector(model)
        start = network.vector()
        network.train()
        for batch in batches:
            x, y, targets = network.tensor(batch[0]), network.tensor(batch[1]), network.tensor(batch[2])
            self._descend(self._predictor_loss(network.predictor(x), y), network.predictor_parameters)
            if network.generator is not None:
                # Only the generator moves: letting this loss into the predictor costs accuracy.
                self._descend(self._generator_loss(x, targets), network.generator_parameters)
        return network.vector() - start

    def _generator_loss(self, x: Tensor, targets: Tensor) -> Tensor:
        shift = self._network.shift(x, targets)
        validity = self._validity_loss(self._network.predictor(x + shift), targets)
        return validity.add(shift.abs().mean(), alpha=self._settings.closeness)

    def _descend(self, loss: Tensor, parameters: list[nn.Parameter]) -> None:
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        norm = float(torch.cat([gradient.flatten() for gradient in gradients]).norm())
        rate = self._settings.learning_rate / max(1.0, norm / self._settings.clip)
        with torch.no_grad():
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.sub_(gradient, alpha=rate)


@contextmanager
def _seeded_dropout(random: np.random.Generator) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(random.integers(2**32)))
        yield
