"""Turns a rule's readouts, and what a cohort reads of them, into each client's `Behaviour`."""

from collections.abc import Callable, Sequence

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_core.errors import FedveilError
from fedveil_core.planes.first_order import BUCKETS, FEWEST_BUCKETS, LinearForms
from fedveil_core.planes.readouts import Behaviour, Readout
from fedveil_server.round_context import RoundContext


def first_order_behaviour(
    context: RoundContext,
    readouts: Sequence[Readout],
    squared: int,
    most_products: int,
    read_forms: Callable[[LinearForms, int | None], tuple[Floats, Floats | None]],
) -> Behaviour:
    """From at most `most_products` for each client. The first `squared` readouts get a sum of squares."""
    axes, random = context.validation.axes, np.random.default_rng(context.sketch_seed)
    coordinates = axes.sum_readouts(context.outputs)
    room = most_products - len(readouts)
    # Where products are scarce, the plane coordinates go first, and then the sketches shrink.
    if room < len(coordinates) + BUCKETS * squared:
        coordinates = []
    if (buckets := min(room // max(squared, 1), BUCKETS)) < FEWEST_BUCKETS:
        raise FedveilError(
            f"the rule's {len(readouts)} readouts take more than the {most_products} products that "
            "first-order evaluation allows for this model."
        )
    gains, scaled = _normalised([*coordinates, *readouts])
    first = len(coordinates)
    sketched = range(first, first + squared)
    forms = LinearForms(scaled, sketched, buckets, context.outputs, random)
    numbers, gradient = read_forms(forms, first if readouts else None)
    sums = numbers[:, : len(scaled)] * gains
    squares = np.full((len(numbers), len(readouts)), np.nan)
    squares[:, :squared] = (numbers[:, forms.sums :] * gains[sketched]) ** 2
    error = counterfactual = along = None
    if coordinates:
        error, counterfactual = _by_plane(axes.points_from_sums(sums[:, :first], context.outputs))
    if gradient is not None:
        length = lengths_of(gradient[None])[0]
        along = (numbers[:, first] - forms.offsets[first]) / length
        gradient = gradient / np.float32(length)
    return Behaviour(error, counterfactual, None, sums[:, first:], squares, numbers, along, gradient)


def exact_behaviour(
    context: RoundContext,
    readouts: Sequence[Readout],
    read_rows: Callable[[Sequence[Readout]], tuple[Floats, Floats | None]],
    read_sums: Callable[[Sequence[Readout], Sequence[Readout]], Floats],
) -> Behaviour:
    """From the models' true outputs, of which the round's disclosure allows either the rows or the sums."""
    axes, distances = context.validation.axes, None
    gains, scored = _normalised(readouts)
    if context.disclosure == "sums":
        axis_gains, coordinates = _normalised(axes.sum_readouts(context.outputs))
        numbers = read_sums(coordinates, scored)
        points = axes.points_from_sums(numbers[:, : len(coordinates)] * axis_gains, context.outputs)
    else:
        numbers, distances = read_rows(scored)
        origin = context.validation.row_axes.origin()
        points = numbers[:, : len(origin)] - origin
    sums, squares = np.split(numbers[:, points.shape[1] :], 2, axis=1)
    return Behaviour(*_by_plane(points), distances, sums * gains, np.maximum(squares, 0) * gains**2, numbers)


def lengths_of(vectors: Floats) -> Floats:
    return np.maximum(np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=float)), 1e-30)


def _by_plane(points: Floats) -> tuple[Floats, Floats | None]:
    return points[:, :2], points[:, 2:] if points.shape[1] > 2 else None


def _normalised(readouts: Sequence[Readout]) -> tuple[Floats, list[Readout]]:
    """Rows of weights no longer than 1 keep float32 and encrypted values in range, and small ones precise."""
    gains = np.array([max(float(np.linalg.norm(r.weights, axis=1).max()), 1e-12) for r in readouts])
    return gains, [readout.scaled(1 / gain) for readout, gain in zip(readouts, gains, strict=True)]
