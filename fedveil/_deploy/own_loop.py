"""A site that trains with its user's own loop."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor, nn

from fedveil._parties.assembly import LEDGER, ClientBuilder, Federation
from fedveil_client.dp.ledger import Ledger
from fedveil_client.dp.trainer import noisy_update
from fedveil_client.training.local import LocalTrainer, Trainer
from fedveil_core.arrays import Floats
from fedveil_core.data.rows import Rows
from fedveil_core.errors import InputError
from fedveil_core.privacy import plan_privacy
from fedveil_crypto.randomness import SecureRandom

Loop = Callable[[nn.Module, Tensor, Tensor], object]
"""Trains a model in place on features and class indices."""


class OwnLoopBuilder(ClientBuilder):
    def __init__(self, federation: Federation, name: str, state: Path, loop: Loop) -> None:
        if federation.config.dp.mechanism == "dp-sgd":
            raise InputError(
                'dp.mechanism = "dp-sgd" clips the gradient of each row, which fedveil cannot do inside your '
                'own training loop.\nUse dp.mechanism = "update", or leave the training to fedveil.'
            )
        super().__init__(federation, name, state)
        plan = plan_privacy(federation.config)
        self._loop, self._ledger = loop, Ledger(state / LEDGER, plan, name=name) if plan else None

    def trainer(self, rows: Rows) -> Trainer:
        config, self._rows = self.federation.config, rows
        self._built_in = LocalTrainer(self.network, rows, config.training, seed=config.seed, name=self.name)
        return self

    def spent(self) -> float | None:
        return self._ledger.epsilon if self._ledger else None

    def update(self, model: Floats, round_number: int) -> Floats:
        if self._ledger is None:
            return self._train(model, round_number)
        sigma, clip = self._ledger.charge(round_number), self.federation.config.dp.clip
        # The guarantee rests on the clip norm alone, so it holds whatever the loop does with the rows.
        update = self._train(model, round_number)
        return noisy_update(update, clip=clip, sigma=sigma, random=SecureRandom())[0]

    def _train(self, model: Floats, round_number: int) -> Floats:
        network, predictor = self.network, slice(self.network.predictor_size)
        # The loop knows nothing of the counterfactual generator, so that is trained as usual.
        update = self._built_in.update(model, round_number) if network.generator else 0 * model
        network.load_vector(model)
        network.train().zero_grad()
        self._loop(network.predictor, network.tensor(self._rows.x), network.tensor(self._rows.y))
        update[predictor] = (network.vector() - model)[predictor]
        return update
