"""How well a classifier does, in ways that a common class cannot flatter. See docs/reference/outputs.md.

The definitions are scikit-learn's, which takes over a second to import.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedveil_core.arrays import Floats, Ints
from fedveil_core.config import Config
from fedveil_core.data.rows import Rows
from fedveil_core.models import Network
from fedveil_server.rules.shields_rare import rare_classes

# Shares of the way from always guessing the commonest class to a perfect score.
_LEAST_GAIN = 0.1
_LEAST_BALANCED_GAIN = 0.2
_UNEVEN = 1.5

Metrics = dict[str, Any]


def measure(logits: Floats, labels: Ints, class_names: Sequence[str]) -> Metrics:
    """The metrics of `logits`, of shape (rows, classes). The prediction is the class of the largest."""
    classes, predicted = len(class_names), logits.argmax(axis=1)
    rows, guesses, hits = (
        np.bincount(each, minlength=classes) for each in (labels, predicted, labels[predicted == labels])
    )
    present, named = rows > 0, rows + guesses > 0
    recall = hits / np.maximum(rows, 1)
    return {
        "accuracy": float(np.mean(predicted == labels)),
        "balanced_accuracy": float(recall[present].mean()),
        "macro_f1": float(np.mean(2 * hits[named] / (rows + guesses)[named])),
        "auc": _macro_auc(logits, labels),
        "recall": {name: float(recall[at]) if rows[at] else None for at, name in enumerate(class_names)},
        "rows": dict(zip(class_names, rows.tolist(), strict=True)),
    }


def final_metrics(
    network: Network, validation: Rows, test: Rows | None, class_names: list[str]
) -> Metrics | None:
    """Measure the model on the test rows, or without any on the real validation rows, if there are any."""
    which, rows = ("validation", validation) if test is None else ("test", test)
    if not len(rows):
        return None
    return measure(network.logits(rows.x), rows.y, class_names) | {"measured_on": which}


def round_scores(network: Network, rows: Rows, which: str) -> dict[str, float]:
    """The fields of a round's record for the "test" or "validation" rows."""
    right = network.logits(rows.x).argmax(axis=1) == rows.y
    scores = {f"{which}_accuracy": float(right.mean())}
    if len(rare_classes(rows.y)):
        recalls = [right[rows.y == label].mean() for label in np.unique(rows.y)]
        scores[f"{which}_balanced_accuracy"] = float(np.mean(recalls))
    return scores


def guessing_warning(metrics: Metrics, config: Config, *, own_training: bool = False) -> str | None:
    """Say so if neither accuracy nor balanced accuracy is clearly above that of a constant guess.

    Accuracy alone would not do: a model that finds a rare class well may be right less often than the guess.
    No class is named, since an audit passes warnings on and must hold nothing of a user's table.
    """
    rows = {name: count for name, count in metrics["rows"].items() if count}
    commonest = max(rows, key=rows.__getitem__)
    share, chance = rows[commonest] / sum(rows.values()), 1 / len(rows)
    if len(rows) == 1:
        return (
            f"all {metrics['measured_on']} rows are of one class, so they cannot show that the "
            "model beats always guessing it. Add rows of the other classes"
        )
    gain = (metrics["accuracy"] - share) / (1 - share)
    balanced_gain = (metrics["balanced_accuracy"] - chance) / (1 - chance)
    if gain >= _LEAST_GAIN or balanced_gain >= _LEAST_BALANCED_GAIN:
        return None
    uneven = rows[commonest] > _UNEVEN * min(rows.values())
    return (
        f"the model is little or no better than always guessing the commonest class, which is "
        f"right on {share:.1%} of the {metrics['measured_on']} rows. {_advice(config, uneven, own_training)}"
    )


def _advice(config: Config, uneven: bool, own_training: bool) -> str:
    if own_training:
        advice = "Weigh the classes in your train hook's loss" if uneven else "Check your train hook"
    elif not uneven:
        advice = "Raise rounds, or try another training.learning_rate"
    elif config.training.class_weights in (None, "none"):
        advice = 'Set training.class_weights = "balanced"'
    else:
        advice = "Give that class less weight, with a list of one number a class in training.class_weights"
    return advice + (". The attack may also be the cause" if config.attackers else "")


def _macro_auc(logits: Floats, labels: Ints) -> float | None:
    """The mean over the classes that have rows, of the AUC of each one's probability against the rest."""
    present = np.unique(labels)
    if len(present) < 2 or not np.isfinite(logits).all():
        return None
    shifted = logits - logits.max(axis=1, keepdims=True)
    # With log1p of all but the largest term, probabilities that round to 1 keep their order.
    scores = shifted - np.log1p(np.exp(np.sort(shifted, axis=1)[:, :-1]).sum(axis=1, keepdims=True))
    return float(np.mean([_auc(scores[:, label], labels == label) for label in present]))


def _auc(scores: Floats, positive: NDArray[np.bool_]) -> float:
    """The chance that a positive row scores above a negative one, a tie counting half."""
    negatives, positives = np.sort(scores[~positive]), scores[positive]
    below = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(below.mean() / (2 * len(negatives)))
