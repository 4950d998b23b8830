"""Local training whose every update is differentially private."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch

from fedveil_client.dp.clipping import ClippedGradients, clip_update
from fedveil_client.dp.ledger import Ledger
from fedveil_client.dp.quadratic_gradients import QuadraticGradients
from fedveil_client.training.local import LocalTrainer
from fedveil_client.training.quadratic import is_quadratic
from fedveil_core.arrays import Floats
from fedveil_core.config import Config
from fedveil_core.data.rows import Rows
from fedveil_core.models import Network
from fedveil_core.privacy import PrivacyPlan
from fedveil_crypto.randomness import SecureRandom

_log = logging.getLogger(__name__)


class PrivateTrainer:
    """A `Trainer` that follows `plan`, and raises `BudgetExhausted` rather than go beyond it."""

    def __init__(
        self, config: Config, plan: PrivacyPlan, network: Network, rows: Rows, *, name: str, ledger: Path
    ) -> None:
        self._config, self._name = config, name
        self._ledger = Ledger(ledger, plan, name=name)
        self._mechanism = (
            _NoisySteps(config, plan, network, rows)
            if plan.mechanism == "dp-sgd"
            else _NoisyUpdate(config, network, rows, name)
        )

    @property
    def epsilon(self) -> float:
        """What the ledger has spent so far, at the plan's δ."""
        return self._ledger.epsilon

    @property
    def overflowed(self) -> bool:
        """Whether the last update was noise alone, as training diverged. ε does not cover this."""
        return isinstance(self._mechanism, _NoisyUpdate) and self._mechanism.overflowed

    def update(self, model: Floats, round_number: int) -> Floats:
        sigma = self._ledger.charge(round_number)
        key = None
        if self._config.dp.reproducible:
            key = repr((self._config.seed, "dp", self._name, round_number)).encode()
        return self._mechanism.release(model, round_number, sigma=sigma, random=SecureRandom(key))


class _NoisySteps:
    """DP-SGD: Poisson batches, each row's gradient clipped, and noise on every sum."""

    def __init__(self, config: Config, plan: PrivacyPlan, network: Network, rows: Rows) -> None:
        self._plan, self._rows, self._classes = plan, rows, network.task.classes
        self._clip = clip = config.dp.clip
        # The expected batch size follows from the public row count. The drawn one is a secret.
        self._rate = config.training.learning_rate / (plan.sample_rate * max(len(rows), 1))
        self._closed_form = is_quadratic(network)
        self._gradients: ClippedGradients
        if self._closed_form:
            self._gradients = QuadraticGradients(network, clip=clip, closeness=config.training.closeness)
        else:
            # Opacus takes seconds to import.
            from fedveil_client.dp.opacus_gradients import OpacusGradients

            self._gradients = OpacusGradients(network, clip=clip, closeness=config.training.closeness)

    def release(self, model: Floats, round_number: int, *, sigma: float, random: SecureRandom) -> Floats:
        update = np.zeros(len(model))
        for _ in range(self._plan.steps):
            batch = self._rows.take(np.flatnonzero(random.uniform(len(self._rows)) < self._plan.sample_rate))
            offsets = 1 + (random.uniform(len(batch)) * (self._classes - 1)).astype(np.int64)
            with self._dropout(random):
                total = self._gradients(model + update, batch.x, batch.y, (batch.y + offsets) % self._classes)
            update -= self._rate * (total + sigma * self._clip * random.normal(len(model)))
        return update

    def _dropout(self, random: SecureRandom) -> AbstractContextManager[None]:
        return nullcontext() if self._closed_form else _reseeded_torch(random)


class _NoisyUpdate:
    """Ordinary local training, then one clipping and one draw of noise for the whole update."""

    def __init__(self, config: Config, network: Network, rows: Rows, name: str) -> None:
        self._clip, self.overflowed = config.dp.clip, False
        # Its batches may be public: the bound holds for any two updates within the clip norm.
        self._trainer = LocalTrainer(network, rows, config.training, seed=config.seed, name=name)

    def release(self, model: Floats, round_number: int, *, sigma: float, random: SecureRandom) -> Floats:
        update = self._trainer.update(model, round_number)
        self.overflowed = not np.isfinite(update).all()
        return noisy_update(update, clip=self._clip, sigma=sigma, random=random)


def noisy_update(update: Floats, *, clip: float, sigma: float, random: SecureRandom) -> Floats:
    """The mechanism `update`. The caller has charged `sigma` to the ledger."""
    if not np.isfinite(update).all():
        _log.info("training diverged, so this update is noise alone; lower training.learning_rate")
    return clip_update(update, clip=clip) + sigma * clip * random.normal(len(update))


@contextmanager
def _reseeded_torch(random: SecureRandom) -> Iterator[None]:
    """Forked clients share torch's generator, and dropout masks that the server can guess are no secret."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(int(random.uniform(1)[0] * 2**52))
        yield
