"""Local training whose every update is differentially private."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch

from fedveil_client.dp.clipping import ClippedGradients
from fedveil_client.dp.ledger import Ledger
from fedveil_client.dp.quadratic_gradients import QuadraticGradients
from fedveil_client.training.local import LocalTrainer
from fedveil_client.training.quadratic import is_quadratic
from fedveil_core.arrays import Floats
from fedveil_core.config import TrainingConfig
from fedveil_core.config.dp import DpConfig
from fedveil_core.data.rows import Rows
from fedveil_core.models import Network
from fedveil_core.privacy import PrivacyPlan
from fedveil_crypto.randomness import SecureRandom

_log = logging.getLogger(__name__)


class PrivateTrainer:
    """A `Trainer` that follows `plan`, and raises `BudgetExhausted` rather than go beyond it.

    `ledger` is the file of its releases. `seed` gives the noise only under `dp.reproducible`.
    """

    def __init__(
        self,
        network: Network,
        rows: Rows,
        settings: TrainingConfig,
        dp: DpConfig,
        *,
        plan: PrivacyPlan,
        seed: int,
        name: str,
        ledger: Path,
    ) -> None:
        self._dp, self._seed, self._name = dp, seed, name
        self._ledger = Ledger(ledger, plan, name=name)
        self._trainer: _NoisySteps | LocalTrainer
        if plan.mechanism == "dp-sgd":
            self._trainer = _NoisySteps(network, rows, settings, plan, dp.clip)
        else:
            # Its batches may be public: the bound holds for any two updates within the clip norm.
            self._trainer = LocalTrainer(network, rows, settings, seed=seed, name=name)
        self.overflowed = False
        """Whether the last update was noise alone, as training diverged. ε does not cover this."""

    @property
    def epsilon(self) -> float:
        """What the ledger has spent so far, at the plan's δ."""
        return self._ledger.epsilon

    def update(self, model: Floats, round_number: int) -> Floats:
        sigma = self._ledger.charge(round_number)
        key = repr((self._seed, "dp", self._name, round_number)).encode()
        random = SecureRandom(key if self._dp.reproducible else None)
        if isinstance(self._trainer, _NoisySteps):
            return self._trainer.update(model, sigma=sigma, random=random)
        update = self._trainer.update(model, round_number)
        update, self.overflowed = noisy_update(update, clip=self._dp.clip, sigma=sigma, random=random)
        return update


def noisy_update(update: Floats, *, clip: float, sigma: float, random: SecureRandom) -> tuple[Floats, bool]:
    """Clip a whole update and add noise. The caller has charged `sigma` to the ledger.

    Returns:
        The noisy update, and whether training had overflowed, in which case it is noise alone.
    """
    noise = sigma * clip * random.normal(len(update))
    with np.errstate(all="ignore"):
        norm = float(np.linalg.norm(update))
    if not math.isfinite(norm):
        _log.info("training diverged, so this update is noise alone; lower training.learning_rate")
        return noise, True
    return update * (clip / max(norm, clip)) + noise, False


class _NoisySteps:
    """DP-SGD: Poisson batches, each row's gradient clipped, and noise on every sum."""

    def __init__(
        self, network: Network, rows: Rows, settings: TrainingConfig, plan: PrivacyPlan, clip: float
    ) -> None:
        self._plan, self._rows, self._clip, self._classes = plan, rows, clip, network.task.classes
        # The expected batch size follows from the public row count. The drawn one is a secret.
        self._rate = settings.learning_rate / (plan.sample_rate * max(len(rows), 1))
        self._closed_form = is_quadratic(network)
        self._gradients: ClippedGradients
        if self._closed_form:
            self._gradients = QuadraticGradients(network, clip=clip, closeness=settings.closeness)
        else:
            # Opacus takes seconds to import.
            from fedveil_client.dp.opacus_gradients import OpacusGradients

            self._gradients = OpacusGradients(network, clip=clip, closeness=settings.closeness)

    def update(self, model: Floats, *, sigma: float, random: SecureRandom) -> Floats:
        update = np.zeros(len(model))
        for _ in range(self._plan.steps):
            batch = self._rows.take(np.flatnonzero(random.uniform(len(self._rows)) < self._plan.sample_rate))
            offsets = 1 + (random.uniform(len(batch)) * (self._classes - 1)).astype(np.int64)
            with nullcontext() if self._closed_form else _reseeded_torch(random):
                total = self._gradients(model + update, batch.x, batch.y, (batch.y + offsets) % self._classes)
            update -= self._rate * (total + sigma * self._clip * random.normal(len(model)))
        return update


@contextmanager
def _reseeded_torch(random: SecureRandom) -> Iterator[None]:
    """Forked clients share torch's generator, and dropout masks that the server can guess are no secret."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(int(random.uniform(1)[0] * 2**52))
        yield
