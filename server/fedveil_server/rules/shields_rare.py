"""What `fbs` does differently when a class is rare in the validation rows. See docs/reference/shields.md.

A client without a rare class unlearns it, and the one that holds it pulls against all the others. Judged by
the error on all rows, the first look harmful, and the second looks like a label flipper.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedveil_core.arrays import Floats, Ints
from fedveil_core.data.class_weights import balanced_weights
from fedveil_core.planes.reduction import softmax

_BEYOND_CHANCE = 4
"""Standard deviations of a class's count. Among a few rows drawn from even classes, some class is scarce."""
_LEAST_SEPARATION = 0.5
"""A t-value. A step that raises a rare class's logit on all rows alike stays under it."""
_TO_STAY, _TO_RETURN = 0.05, 0.75
"""The record of teaching that a client needs: one good round while it is trusted, and four once it is not."""


@dataclass(frozen=True)
class RareEvidence:
    """One entry for each client."""

    separation: Floats
    """The t-value of how far its step sets the rows of rare classes apart from the others."""
    stands_out: NDArray[np.bool_]
    """Whether it does so far more than the others do, for the length of its update."""
    usual: NDArray[np.bool_]
    """Whether the disagreement among the clients explains its harm to the common classes."""

    @property
    def teaching(self) -> Floats:
        """The round's evidence that a client holds a rare class. Only one that stands out can gain.

        Once the holder and the others are in balance, its step is theirs reversed, as an attacker's may be.
        """
        return np.minimum(self.separation - _LEAST_SEPARATION, self.stands_out)

    def credit(self, record: Floats, trusted: NDArray[np.bool_]) -> tuple[Floats, Floats]:
        """What each client's `record` of teaching earns it in this round.

        Returns:
            The record, or 0 where it does not count. And the separation of a client that may be judged by
            that in place of its harm to the common classes, or else −∞.
        """
        separates = self.separation > 0
        teaches = separates & (record > np.where(trusted, _TO_STAY, _TO_RETURN))
        excused = teaches | (separates & self.usual & trusted)
        return record * teaches, np.where(excused, self.separation, -np.inf)


def rare_classes(labels: Ints) -> Ints:
    """The classes among `labels` with under half of an even share of the rows, and not by chance."""
    classes, counts = np.unique(labels, return_counts=True)
    even = len(labels) / len(classes)
    deviation = np.sqrt(even * (1 - 1 / len(classes)))
    return classes[counts < min(even / 2, even - _BEYOND_CHANCE * deviation)]


def separation_weights(labels: Ints, classes: int) -> Floats:
    """Weights (rows, classes) for each rare class's mean logit on its own rows, minus that on the others.

    Raising a logit on every row alike counts for nothing, and that is most of what a label flip does.
    """
    rare = rare_classes(labels)
    own = labels[:, None] == rare
    contrast = own / own.sum(axis=0) - ~own / (~own).sum(axis=0)
    return contrast @ (np.eye(classes)[rare] - 1 / classes) * own.sum(axis=0).min()


def row_weights(labels: Ints, classes: int) -> Floats:
    """If a class is rare, weights that give every class the same total; and otherwise ones."""
    return balanced_weights(labels, classes)[labels] if len(rare_classes(labels)) else np.ones(len(labels))


def is_neglected(logits: Floats, labels: Ints) -> bool:
    """Whether a model gives some rare class's rows less probability of their label than the common rows."""
    chances, rare = softmax(logits)[np.arange(len(labels)), labels], rare_classes(labels)
    common = chances[~np.isin(labels, rare)].mean()
    return any(chances[labels == label].mean() < common for label in rare)
