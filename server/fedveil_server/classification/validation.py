"""A classifier on the validation rows. Its logits tell more than its losses."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from fedveil_core.arrays import Floats, Ints
from fedveil_core.classification.axes import PlaneAxes
from fedveil_core.classification.classifier import Classifier, as_classifier
from fedveil_core.classification.labels import brier_scores, one_hot
from fedveil_core.classification.rare import rare_classes, row_weights
from fedveil_core.classification.residuals import residuals
from fedveil_core.data.rows import Rows
from fedveil_core.models import Network
from fedveil_core.planes.first_order import Term
from fedveil_core.planes.readouts import Outputs, Part, Readout
from fedveil_server.validation import Train, Validation

_HOPELESS = 100
"""A logit so far under the others has no probability."""
_FEWEST_CLASS_ROWS = 5


class ClassValidation(Validation):
    """`axes` has the flattened rows `x`, their `labels` and their counterfactual `targets`."""

    axes: PlaneAxes
    _network: Classifier

    def __init__(self, network: Network, rows: Rows, train: Train | None = None) -> None:
        self.classes = network.task.classes
        self.left_out = np.zeros(self.classes, bool)
        """The classes that synthetic rows lack. Raising their logits is not held against a client."""
        super().__init__(as_classifier(network), rows, train)

    def _choose_axes(self) -> None:
        self.axes = PlaneAxes(self._rows, self.classes, generator=self.has_generator)

    @property
    def covers_all(self) -> bool:
        return not self.left_out.any()

    @cached_property
    def has_rare_kind(self) -> bool:
        return bool(len(rare_classes(self.axes.labels)))

    @property
    def row_axes(self) -> PlaneAxes:
        return self.axes

    def inputs(self) -> dict[Part, Floats]:
        """The rows as each network takes them."""
        inputs: dict[Part, Floats] = {"predictor": self.axes.x}
        if self.has_generator:
            inputs["generator"] = np.column_stack([self.axes.x, one_hot(self.axes.targets, self.classes)])
        return inputs

    def outputs(self, model: Floats) -> Outputs:
        self._network.load_vector(model)
        logits = self._network.logits(self._rows.x)
        if not self.has_generator:
            return Outputs(logits)
        return Outputs(logits, self._network.shifts(self._rows.x, self.axes.targets).reshape(len(logits), -1))

    def error(self, outputs: Outputs) -> float:
        """The mean Brier score, which a few confident mistakes cannot swamp."""
        # No left-out class is chosen. An infinite logit would count as an overflow.
        logits = np.where(
            self.left_out, outputs.logits.min(axis=1, keepdims=True) - _HOPELESS, outputs.logits
        )
        return float(np.average(brier_scores(logits, self.axes.labels), weights=self.row_weights))

    @cached_property
    def row_weights(self) -> Floats:
        return row_weights(self.axes.labels, self.classes)

    def correction(self, outputs: Outputs) -> Readout:
        """The fall in each row's cross-entropy, to first order in the logits."""
        weights = residuals(outputs.logits, self.axes.labels, self.left_out)
        return Readout.change("predictor", weights, outputs)

    def generator_progress(self) -> list[Readout]:
        """How far each counterfactual moves along the line from its class's centre to its target's."""
        if not self.has_generator:
            return []
        axes = self.axes
        centres = np.tile(axes.x.mean(axis=0), (self.classes, 1))
        for label in np.unique(axes.labels):
            centres[label] = axes.x[axes.labels == label].mean(axis=0)
        ways = self.row_weights[:, None] * (centres[axes.targets] - centres[axes.labels])
        return [Readout("generator", ways, np.zeros(len(axes.x)))]

    def warnings(self) -> list[str]:
        counts = np.bincount(self.axes.labels, minlength=self.classes)
        thin = np.sum(counts[~self.left_out] < _FEWEST_CLASS_ROWS)
        warning = (
            f"the validation rows cover {thin} of {self.classes} classes with under {_FEWEST_CLASS_ROWS} "
            "rows each, too few to judge a client by. Raise data.validation_rows"
        )
        return [warning] if thin else []

    def _gradients(self, part: Part, rows: Ints, weights: Sequence[Floats]) -> Iterator[Term]:
        targets = self.axes.targets[rows] if part == "generator" else None
        return self._network.gradients(self._rows.x[rows], targets, weights)
