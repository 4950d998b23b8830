"""The mathematics of the two behavioural planes, shared by plaintext runs and the key holder.

Everything that the server learns about a model comes from *readouts*: one number for each validation row,
linear in the model's outputs, which CKKS can therefore compute.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedveil_core.arrays import Floats, Ints
from fedveil_core.data.rows import Rows

Part = Literal["predictor", "generator"]

_ANGLES = np.linspace(0, np.pi, 32, endpoint=False)
DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)


@dataclass(frozen=True)
class Outputs:
    """One model on the validation rows: logits (rows, classes) and counterfactual − row (rows, features)."""

    logits: Floats
    shifts: Floats | None


@dataclass(frozen=True)
class Readout:
    """For each validation row k, ⟨weights[k], output[k]⟩ + offset[k]; the output is logits or a shift."""

    part: Part
    weights: Floats
    offset: Floats

    @classmethod
    def change(cls, part: Part, weights: Floats, reference: Outputs) -> "Readout":
        """⟨weights[k], output[k] − reference's output[k]⟩."""
        return cls(part, weights, -cls(part, weights, np.zeros(len(weights))).read(reference))

    def read(self, outputs: Outputs) -> Floats:
        output = outputs.logits if self.part == "predictor" else outputs.shifts
        if output is None:
            raise ValueError("a generator readout needs a model with a generator")
        return np.einsum("kc,kc->k", self.weights, output) + self.offset

    def scaled(self, factor: float) -> "Readout":
        return Readout(self.part, self.weights * factor, self.offset * factor)


@dataclass(frozen=True)
class Behaviour:
    """What the server learns of each client's model; the first axis of each array is the client.

    `sums` and `squares` hold Σₖ yₖ and Σₖ yₖ² for each readout y that the rule asked for. The counterfactual
    fields are None without a generator, and the distances also under `planes.disclosure = "sums"`.
    `released` holds the numbers from which the points and sums are computed, as the key holder gives them.
    """

    error_points: Floats
    counterfactual_points: Floats | None
    counterfactual_distances: Floats | None
    sums: Floats
    squares: Floats
    released: Floats | None = None


@dataclass(frozen=True)
class RowKey:
    """All that is needed, and all that the key holder is told, to reduce per-row values to plane numbers.

    `toward[k]` has the sign of the way from row k's class to its target class along each principal
    component; it is None without a generator.
    """

    labels: Ints
    classes: int
    toward: Floats | None

    @property
    def plane_readouts(self) -> int:
        return self.classes + (0 if self.toward is None else 2)

    def error_shares(self) -> Floats:
        """(2, rows): averages over the rows of the lower and of the upper half of the classes."""
        upper = self.labels >= (self.classes + 1) // 2
        groups = np.stack([~upper, upper]).astype(float)
        return groups / np.maximum(groups.sum(axis=1, keepdims=True), 1)


class PlaneAxes:
    """The axes of both planes. They depend on the validation rows alone, so they never change in a run."""

    def __init__(self, rows: Rows, classes: int, *, generator: bool) -> None:
        self.x = rows.x.reshape(len(rows), -1).astype(np.float64)
        self.labels = rows.y
        self.targets = counterfactual_targets(rows.y, classes)
        self.key = RowKey(rows.y, classes, None)
        if generator:
            centred = self.x - self.x.mean(axis=0)
            self.components = _principal_pair(centred)
            self.positions = centred @ self.components.T
            centres = np.zeros((classes, 2))
            for label in np.unique(rows.y):
                centres[label] = self.positions[rows.y == label].mean(axis=0)
            self.key = RowKey(rows.y, classes, np.where(centres[self.targets] >= centres[rows.y], 1.0, -1.0))

    def row_readouts(self) -> list[Readout]:
        """Each logit, then each coordinate of the counterfactuals: what `reduce_rows` takes."""
        count = len(self.labels)
        readouts = [
            Readout("predictor", np.tile(unit, (count, 1)), np.zeros(count))
            for unit in np.eye(self.key.classes)
        ]
        if self.key.toward is not None:
            readouts += [
                Readout("generator", np.tile(component, (count, 1)), position)
                for component, position in zip(self.components, self.positions.T, strict=True)
            ]
        return readouts

    def origin(self) -> Floats:
        """What `reduce_rows` gives for a perfect predictor and a generator that moves nothing."""
        if self.key.toward is None:
            return np.zeros(2)
        return np.concatenate([np.zeros(2), (self.key.toward * self.positions).mean(axis=0)])

    def sketches(self, reference: Outputs) -> list[Readout]:
        """Readouts from whose sums `sketched_points` finds the plane coordinates.

        For each error axis it is the mean change, from the model `reference`, in the true class's margin.
        """
        count = len(self.labels)
        truth = np.eye(self.key.classes)[self.labels]
        margin = truth - softmax(np.where(truth > 0, -np.inf, reference.logits))
        readouts = [
            Readout.change("predictor", share[:, None] * margin, reference)
            for share in self.key.error_shares()
        ]
        if self.key.toward is not None:
            readouts += [
                Readout("generator", np.outer(signs, component) / count, np.zeros(count))
                for signs, component in zip(self.key.toward.T, self.components, strict=True)
            ]
        return readouts

    def sketched_points(self, sums: Floats, reference: Outputs) -> Floats:
        """Turn (clients, sketches) sums into points. The counterfactual point is exact. Softmax is no
        polynomial, so the error point is an estimate: as if every row's margin had changed by the mean."""
        truth = np.eye(self.key.classes)[self.labels]
        points = sums.copy()
        for axis, share in enumerate(self.key.error_shares()):
            moved = softmax(reference.logits + sums[:, axis, None, None] * truth)
            points[:, axis] = (1 - (moved * truth).sum(axis=2)) @ share
        return points


def counterfactual_targets(labels: Ints, classes: int) -> Ints:
    """A fixed other class for each row, cycling through all of them."""
    return (labels + 1 + np.arange(len(labels)) % (classes - 1)) % classes


def softmax(logits: Floats) -> Floats:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def reduce_rows(values: Floats, key: RowKey) -> tuple[Floats, Floats | None]:
    """Reduce one model's (readouts, rows) values: the axes' row readouts, then any of the rule's.

    Returns the numbers for the server (plane coordinates, then each sum, then each sum of squares of the
    rule's readouts), and the embedding that `sliced_wasserstein` compares, which the server never gets.
    """
    probabilities = softmax(values[: key.classes].T)
    numbers = [key.error_shares() @ (1 - probabilities[np.arange(len(key.labels)), key.labels])]
    embedding = None
    if key.toward is not None:
        positions = values[key.classes : key.plane_readouts]
        numbers.append((key.toward.T * positions).mean(axis=1))
        embedding = np.sort(DIRECTIONS @ positions, axis=1).ravel()
    scored = values[key.plane_readouts :]
    return np.concatenate([*numbers, scored.sum(axis=1), (scored**2).sum(axis=1)]), embedding


def sliced_wasserstein(embeddings: Floats) -> Floats:
    """Sliced 2-Wasserstein distances between all pairs, from sorted projections on fixed directions."""
    return np.sqrt(squared_distances(embeddings) / embeddings.shape[1])


def squared_distances(vectors: Floats) -> Floats:
    """All pairwise squared Euclidean distances, by one matrix product."""
    gram = vectors @ vectors.T
    lengths = np.diag(gram)
    return np.maximum(lengths[:, None] + lengths[None, :] - 2 * gram, 0)


def _principal_pair(centred: Floats) -> Floats:
    components = np.zeros((2, centred.shape[1]))
    found = np.linalg.svd(centred, full_matrices=False)[2][:2]
    # The decomposition leaves signs open, and libraries differ.
    components[: len(found)] = [c * np.sign(c[np.abs(c).argmax()]) for c in found]
    return components
