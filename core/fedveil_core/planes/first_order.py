"""First-order evaluation: readouts as linear functions of an update, for any model.

To first order, an update Δ changes row k's outputs by Jₖ·Δ, where Jₖ is the global model's Jacobian. A
readout with weights dₖ then changes by ⟨Jₖᵀdₖ, Δ⟩, and Jₖᵀdₖ is what a backward pass computes.

A sum over the rows is therefore one inner product with Δ. A sum of squares is estimated by a CountSketch:
each row falls into one of a few buckets, with a random sign, and the squares of the buckets' sums add up to
an unbiased estimate. As the buckets share no rows, all of them together cost one backward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedveil_core.arrays import Floats, Ints
from fedveil_core.planes.readouts import Outputs, Part, Readout

BUCKETS = 8
"""With this many, the estimate of a root sum of squares has a standard error of at most about a quarter."""

Term = tuple[int, slice, NDArray[np.float32]]
"""A summand of Σₖ Jₖᵀdₖ: which readout it belongs to, which of the parameters it covers, and its values."""
Gradients = Callable[[Part, Ints, Sequence[Floats]], Iterator[Term]]
"""Yields the terms for one network, some row numbers, and several readouts' weights for those rows."""


@dataclass(frozen=True)
class LinearForms:
    """The functions Δ ↦ ⟨vector, Δ⟩ + offset. The first `sums` are sums, and the rest come in sketches.

    Attributes:
        vectors: Shape (sums + BUCKETS × sketches, parameters).
    """

    vectors: Floats
    offsets: Floats
    sums: int

    @property
    def sketches(self) -> int:
        return (len(self.vectors) - self.sums) // BUCKETS


def linearise(
    readouts: Sequence[Readout],
    sketched: Sequence[int],
    along: Floats | None,
    outputs: Outputs,
    gradients: Gradients,
    parameters: int,
    random: np.random.Generator,
) -> LinearForms:
    """A form for the sum of each of `readouts`, one for the vector `along` if there is one, and then a sketch
    of each readout at the positions `sketched`.

    `outputs` and `gradients` are the global model's. `random` draws the buckets and the signs.
    """
    starts = np.array([readout.read(outputs) for readout in readouts])
    sums = len(readouts) + (along is not None)
    vectors = np.zeros((sums + BUCKETS * len(sketched), parameters), np.float32)
    offsets = np.pad(starts.sum(axis=1), (0, len(vectors) - len(readouts)))
    if along is not None:
        vectors[len(readouts)] = along
    for at, readout in enumerate(readouts):
        if at not in sketched:
            rows = np.flatnonzero(readout.weights.any(axis=1))
            for _, where, term in gradients(readout.part, rows, [readout.weights[rows]]):
                vectors[at, where] += term

    # The rows of one bucket and sign share a backward pass, which then serves the sum and the sketch.
    groups = random.integers(2 * BUCKETS, size=starts.shape[1])
    for group in np.unique(groups):
        rows, sign = np.flatnonzero(groups == group), (-1) ** int(group)
        buckets = {at: sums + BUCKETS * place + group // 2 for place, at in enumerate(sketched)}
        for at, bucket in buckets.items():
            offsets[bucket] += sign * starts[at, rows].sum()
        for part in dict.fromkeys(readouts[at].part for at in sketched):
            own = [at for at in sketched if readouts[at].part == part]
            for place, where, term in gradients(part, rows, [readouts[at].weights[rows] for at in own]):
                vectors[own[place], where] += term
                vectors[buckets[own[place]], where] += sign * term

    # A gradient that overflows gives no direction to judge an update by.
    for values in (*vectors, offsets):
        np.nan_to_num(values, copy=False, posinf=0, neginf=0)
    return LinearForms(vectors, offsets, sums)


def reduce_sketches(values: Floats, sums: int) -> Floats:
    """From the forms' values along the last axis, keep the `sums`, and give each sketch's Euclidean norm."""
    sketches = values[..., sums:].reshape(*values.shape[:-1], -1, BUCKETS)
    return np.concatenate([values[..., :sums], np.linalg.norm(sketches, axis=-1)], axis=-1)
