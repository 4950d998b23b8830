"""Local training of the predictor and the counterfactual generator."""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedveil_client.training.quadratic import Batch, Slope, is_quadratic, train_quadratic
from fedveil_core.arrays import Floats
from fedveil_core.config.schema import TrainingConfig
from fedveil_core.data.rows import Rows
from fedveil_core.models import Network
from fedveil_core.models.devices import seeded_torch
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


@dataclass
class LocalTrainer:
    """Clipped SGD whose batches depend only on the seed, the client and the round, so that runs resume."""

    network: Network
    rows: Rows
    settings: TrainingConfig
    _: KW_ONLY
    seed: int
    name: str
    predictor_loss: Loss = cross_entropy
    validity_loss: Loss = cross_entropy

    def update(self, model: Floats, round_number: int) -> Floats:
        batches = self._batches(seeded(self.seed, "batches", self.name, round_number))
        if is_quadratic(self.network) and self.predictor_loss in _SLOPES and self.validity_loss in _SLOPES:
            slopes = _SLOPES[self.predictor_loss], _SLOPES[self.validity_loss]
            return train_quadratic(self.network, model, batches, self.settings, slopes)
        dropout = seeded(self.seed, "dropout", self.name, round_number)
        with seeded_torch(self.network.device, int(dropout.integers(2**32))):
            return self._train_by_autograd(model, batches)

    def _batches(self, random: np.random.Generator) -> Iterator[Batch]:
        size = min(self.settings.batch_size, len(self.rows))
        classes = self.network.task.classes
        for offsets in random.integers(1, classes, (self.settings.steps, size)):
            batch = self.rows.take(random.choice(len(self.rows), size, replace=False))
            yield batch.x, batch.y, (batch.y + offsets) % classes

    def _train_by_autograd(self, model: Floats, batches: Iterator[Batch]) -> Floats:
        network = self.network
        network.load_vector(model)
        start = network.vector()
        network.train()
        for batch in batches:
            x, y, targets = network.tensor(batch[0]), network.tensor(batch[1]), network.tensor(batch[2])
            self._descend(self.predictor_loss(network.predictor(x), y), network.predictor_parameters)
            if network.generator is not None:
                # Only the generator moves: letting this loss into the predictor costs accuracy.
                self._descend(self._generator_loss(x, targets), network.generator_parameters)
        return network.vector() - start

    def _generator_loss(self, x: Tensor, targets: Tensor) -> Tensor:
        shift = self.network.shift(x, targets)
        validity = self.validity_loss(self.network.predictor(x + shift), targets)
        return validity.add(shift.abs().mean(), alpha=self.settings.closeness)

    def _descend(self, loss: Tensor, parameters: list[nn.Parameter]) -> None:
        # An embedding may have a sparse gradient.
        gradients = [
            each.to_dense() for each in torch.autograd.grad(loss, parameters, materialize_grads=True)
        ]
        norm = float(torch.cat([gradient.flatten() for gradient in gradients]).norm())
        rate = self.settings.learning_rate / max(1.0, norm / self.settings.clip)
        with torch.no_grad():
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.sub_(gradient, alpha=rate)
