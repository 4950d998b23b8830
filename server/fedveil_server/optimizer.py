"""The server's optimiser, which turns a rule's step into a change of the global model."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_core.config.training import TrainingConfig

_ADAM_LEARNING_RATE, _BETA2, _TAU = 0.01, 0.99, 1e-3


class Moments(NamedTuple):
    """`velocity` is the decaying sum of the steps, and `second` Adam's running mean of their squares."""

    velocity: Floats
    second: Floats | None = None


@dataclass(frozen=True)
class ServerOptimizer:
    """SGD with momentum, or FedAdam (Reddi et al., 2021, algorithm 2), as `settings` say.

    The `buffers` of the model's vector take each step as it is: a learning rate or momentum would carry a
    variance past its true value, and below zero.
    """

    settings: TrainingConfig
    buffers: slice

    def step(self, moments: Moments, step: Floats) -> tuple[Floats, Moments]:
        """The model's change, and the new moments. The old ones are left as they were."""
        settings, rate = self.settings, self.settings.server_learning_rate
        velocity, second = settings.server_momentum * moments.velocity, None
        velocity += step
        velocity[self.buffers] = 0
        change: Floats
        if self._is_adam:
            beta2 = _BETA2 if settings.server_beta2 is None else settings.server_beta2
            second = (1 - beta2) * step**2 + (0 if moments.second is None else beta2 * moments.second)
            first = (1 - settings.server_momentum) * velocity
            change = (rate or _ADAM_LEARNING_RATE) * first / (np.sqrt(second) + (settings.server_tau or _TAU))
        else:
            # Without a copy where none is needed, as these arrays make the server's peak.
            change = velocity if rate is None else rate * velocity
        if step[self.buffers].size:
            change = change.copy()
            change[self.buffers] = step[self.buffers]
        return change, Moments(velocity, second)

    def preview(self, moments: Moments, step: Floats) -> Floats:
        """The change by which a rule should judge `step`. SGD's momentum is left out."""
        if not self._is_adam and self.settings.server_learning_rate is None:
            return step
        return self.step(moments if self._is_adam else Moments(np.zeros_like(step)), step)[0]

    @property
    def _is_adam(self) -> bool:
        return self.settings.server_optimizer == "adam"
