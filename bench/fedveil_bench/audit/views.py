"""What one party has after a run. An attack is given one of these, and never the ground truth."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from fedveil_client.classification.trainer import ClassTrainer
from fedveil_core.arrays import Floats, Ints
from fedveil_core.classification.classifier import Classifier
from fedveil_core.config.dp import DpConfig
from fedveil_core.config.training import TrainingConfig
from fedveil_core.data.rows import Rows
from fedveil_core.privacy import PrivacyPlan
from fedveil_server.round_context import RoundContext
from fedveil_server.rules import Rule


@dataclass(frozen=True)
class Setup:
    """What an attacker knows before the run.

    The `validation` rows are like the clients' rows, but no client holds them. Without DP there is no `plan`.
    `context_for` is given a round's model and its number, as in the server's round loop.
    """

    network: Classifier
    validation: Rows
    training: TrainingConfig
    rounds: int
    dp: DpConfig
    plan: PrivacyPlan | None
    context_for: Callable[[Floats, int], RoundContext]
    make_rule: Callable[[], Rule]

    def trainer(self, rows: Rows, name: str, seed: int = 0) -> ClassTrainer:
        """Trains as a client of the run does without DP."""
        return ClassTrainer(self.network, rows, self.training, seed=seed, name=name, rounds=self.rounds)


@dataclass(frozen=True)
class Mixture:
    """A weighted sum of `contributors` updates to `model`, which an attack tries to separate.

    Under encryption this is a round's aggregate, and in the clear a single update. `weights` and
    `generator_weights` are the clients' shares of its predictor and its generator, as far as the party knows.
    `norms` are those that the clients signed for their encrypted updates.
    """

    round: int
    model: Floats
    value: Floats
    weights: Mapping[str, float]
    generator_weights: Mapping[str, float]
    contributors: int
    norms: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def single(cls, number: int, model: Floats, update: Floats, client: str) -> "Mixture":
        return cls(number, model, update, {client: 1.0}, {client: 1.0}, 1)


@dataclass
class RuleInputs:
    """What the server opened for the rule in one round. Whatever the rule did not ask for is None.

    Each array but `vectors` has a row for each of `clients`: its update's norm, its numbers from exact
    `planes`, its distances to the others, or its `products` with the `vectors`. Those are the rule's own,
    and those of first-order planes, with each bucket of a sketch.
    """

    clients: list[str]
    norms: Floats
    planes: Floats | None = None
    squared_distances: Floats | None = None
    counterfactual_distances: Floats | None = None
    products: Floats | None = None
    vectors: Floats | None = None

    def add_products(self, vectors: Floats, products: Floats) -> None:
        self.vectors = vectors if self.vectors is None else np.vstack([self.vectors, vectors])
        self.products = products if self.products is None else np.hstack([self.products, products])

    def inner_products(self) -> Floats | None:
        """The (clients, clients) products of the updates, by the law of cosines."""
        norms, distances = self.norms, self.squared_distances
        return None if distances is None else (norms[:, None] ** 2 + norms**2 - distances) / 2

    def products_with(self, aggregate: Mixture) -> Floats | None:
        """Each update's product with the round's aggregate; None if the rule got no distances.

        This is exact for a weighted sum. A statistic is taken for a multiple of its members' mean.
        """
        if (gram := self.inner_products()) is None or not aggregate.value.any():
            return None
        weights = np.array([aggregate.weights[name] for name in self.clients])
        products = gram @ weights
        return products * (aggregate.value @ aggregate.value) / max(weights @ products, 1e-18)


@dataclass(frozen=True)
class View:
    """The server's view, or that of an observer of the global models, who has no `samples`.

    Only an encrypted run has `rule_inputs`, which are keyed by round.
    """

    setup: Setup
    mixtures: list[Mixture]
    samples: dict[str, int] = field(default_factory=dict)
    rule_inputs: dict[int, RuleInputs] = field(default_factory=dict)


@dataclass
class HolderView:
    """What the first key holder sees in one round. Every dictionary is keyed by client.

    Attributes:
        norms: As the clients signed them.
        weights: Those of the predictor's sum, each times its norm, as integers.
        planes: What it decrypts for exact planes. Under `rows` that is (readouts, rows) values, of which the
            logits of the `classes` come first, with the rows' `labels`. Under `sums` it is a few totals.
        blinded: What it decrypts for a statistic of the `members`, in pieces of shape (members, slots). Each
            column has its own order, sign, stretch and shift.
    """

    norms: dict[str, float]
    weights: dict[str, int] = field(default_factory=dict)
    planes: dict[str, Floats] = field(default_factory=dict)
    labels: Ints | None = None
    classes: int = 0
    members: list[str] = field(default_factory=list)
    blinded: list[Floats] = field(default_factory=list)
