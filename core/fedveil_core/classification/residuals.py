"""The way in which a classifier's logits should change on each validation row."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from fedveil_core.arrays import Floats, Ints
from fedveil_core.classification.labels import one_hot
from fedveil_core.classification.rare import rare_classes, row_weights


def residuals(logits: Floats, labels: Ints, left_out: NDArray[np.bool_]) -> Floats:
    """Each row's label minus its probabilities: the descent of the cross-entropy, of shape (rows, classes).

    Three changes of the logits say nothing about a client, so they count for nothing:

    - Shrinking all of an overconfident model's logits, as a label flip does. The probabilities are those
      at the temperature that suits the rows best.
    - If a class is rare, shifting a class's logit on all rows alike, which is most of what a site with or
      without that class does. Every class then weighs the same.
    - Any change in the logit of a class that is `left_out` of the rows.
    """
    truth, weights = one_hot(labels, logits.shape[1]), row_weights(labels, logits.shape[1])

    def log_chances(scaled: Floats) -> Floats:
        return np.asarray(
            log_softmax(np.where(left_out, -np.inf, np.nan_to_num(scaled, posinf=0, neginf=0)), axis=1)
        )

    def loss(sharpness: float) -> float:
        return -float(weights @ log_chances(sharpness * logits)[np.arange(len(labels)), labels])

    errors = truth - np.exp(log_chances(minimize_scalar(loss, bounds=(0, 1)).x * logits))
    if len(rare_classes(labels)):
        errors -= np.average(errors, axis=0, weights=weights)
    return weights[:, None] * errors
