"""Warns of a model that is no better than a constant guess, and names the likeliest cause."""

import numpy as np

from fedveil._classification.metrics import Metrics
from fedveil._parties.assembly import Federation
from fedveil_core.arrays import Floats
from fedveil_core.data.rows import Rows
from fedveil_core.data.scenario import Scenario

# Shares of the way from always guessing the commonest class to a perfect score.
_LEAST_GAIN = 0.1
_LEAST_BALANCED_GAIN = 0.2
_UNEVEN = 1.5

_SAMPLED_ROWS, _FEWEST_ROWS = 128, 16
_OTHER_SPREAD = 8
"""One party's values are taken to be in other units if they spread this many times as far as another's."""
_USUAL_SIZES = (0.02, 20)
"""The sizes of inputs for which default learning rates and initial weights are made."""


def guessing_warning(
    metrics: Metrics, federation: Federation, scenario: Scenario | None = None
) -> str | None:
    """Say so if neither accuracy nor balanced accuracy is clearly above that of a constant guess.

    Accuracy alone would not do: a model that finds a rare class well may be right less often than the guess.
    No class is named, since an audit passes warnings on and must hold nothing of a user's table.

    Args:
        scenario: The rows of a simulation. A deployed server cannot look at the sites' rows.
    """
    rows = [count for count in metrics["rows"].values() if count]
    share, chance = max(rows) / sum(rows), 1 / len(rows)
    if len(rows) == 1:
        return (
            f"all {metrics['measured_on']} rows are of one class, so they cannot show that the "
            "model beats always guessing it. Add rows of the other classes"
        )
    gain = (metrics["accuracy"] - share) / (1 - share)
    balanced_gain = (metrics["balanced_accuracy"] - chance) / (1 - chance)
    if gain >= _LEAST_GAIN or balanced_gain >= _LEAST_BALANCED_GAIN:
        return None
    config = federation.config
    advice = scenario and _wrong_units(federation, scenario)
    if not advice and config.dp.mechanism != "none":
        less = "Raise dp.epsilon" if config.dp.epsilon is not None else "Lower dp.sigma"
        row_level = ', or use dp.mechanism = "dp-sgd", which protects single rows with less noise'
        advice = (
            f"The DP noise is the likely cause. {less}{row_level * (config.dp.mechanism == 'update')}. "
            "If a run without DP guesses too, its warning gives the cause"
        )
    advice = advice or _training_advice(federation, uneven=max(rows) > _UNEVEN * min(rows))
    if config.attackers:
        advice += ". The attack may also be the cause"
    if scenario is None:
        advice = f"First check that every site's values are in the units of the server's rows. {advice}"
    return (
        f"the model is little or no better than always guessing the commonest class, which is right on "
        f"{share:.1%} of the {metrics['measured_on']} rows. {advice}"
    )


def _training_advice(federation: Federation, *, uneven: bool) -> str:
    if federation.train is not None:
        return "Weigh the classes in your train hook's loss" if uneven else "Check your train hook"
    if not uneven:
        return "Raise rounds, or try another training.learning_rate"
    if federation.config.training.class_weights in (None, "none"):
        return 'Set training.class_weights = "balanced"'
    return "Give that class less weight, with a list of one number a class in training.class_weights"


def _wrong_units(federation: Federation, scenario: Scenario) -> str | None:
    """Advice, if two parties' values do not fit together, or reach the model on an unusual scale."""
    config, task = federation.config, federation.task
    parts = {"the validation rows": scenario.validation, "the test rows": scenario.test}
    # Clients that were dealt one data set share its units. Under DP, no fact about their rows may be stored.
    if (config.data.sites or not scenario.client_tests) and config.dp.mechanism == "none":
        parts |= {f"the rows of {name}": rows for name, rows in scenario.clients.items()}
    ranges = {name: _usual_range(rows) for name, rows in parts.items() if rows and len(rows) >= _FEWEST_ROWS}
    if not task.is_continuous or not ranges:
        return None
    (first, (low, high)), *others = ranges.items()
    for name, (other_low, other_high) in others:
        narrow, wide = np.sort([high - low, other_high - other_low], axis=0)
        apart = np.maximum(low, other_low) > np.minimum(high, other_high)
        # An indicator or a mostly empty column may have no spread at one party.
        if np.any((apart & (wide > 0)) | ((narrow > 0) & (wide > _OTHER_SPREAD * narrow))):
            return f"It seems that {name} and {first} are in different units. Convert them to the same"
    size = np.maximum(abs(low), abs(high)).max()
    if task.dtype is not None and size > 0 and not _USUAL_SIZES[0] < size < _USUAL_SIZES[1]:
        return (
            f"Inputs of a size near {size:.0e} reach the model as given. Scale every party's alike, to a "
            "mean near 0 and a spread near 1"
        )
    return None


def _usual_range(rows: Rows) -> Floats:
    """The 10th and the 90th percentile of each column, or of all of an image's values."""
    x = np.asarray(rows.x[:: -(-len(rows) // _SAMPLED_ROWS)], np.float64)
    return np.percentile(np.nan_to_num(x if x.ndim == 2 else x.reshape(-1, 1)), [10, 90], axis=0)
