"""First-order evaluation: readouts as linear functions of an update, for any model.

To first order, an update Δ changes row k's outputs by Jₖ·Δ, where Jₖ is the global model's Jacobian. A
readout with weights dₖ then changes by ⟨Jₖᵀdₖ, Δ⟩, and Jₖᵀdₖ is what a backward pass computes.

A sum over the rows is therefore one inner product with Δ. A sum of squares is estimated by a CountSketch:
each row falls into one of a few buckets, with a random sign, and the squares of the buckets' sums add up to
an unbiased estimate. As the buckets share no rows, all of them together cost one backward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fedveil_core.arrays import Floats, Ints
from fedveil_core.planes.readouts import Outputs, Part, Readout

BUCKETS = 8
"""With this many, the estimate of a root sum of squares has a standard error of at most about a quarter."""
FEWEST_BUCKETS = 2

Array = TypeVar("Array", bound=NDArray[Any])
Term = tuple[int, slice, NDArray[np.float32]]
"""A summand of Σₖ Jₖᵀdₖ: which readout it belongs to, which of the parameters it covers, and its values."""
Gradients = Callable[[Part, Ints, Sequence[Floats]], Iterator[Term]]
"""Yields the terms for one network, some row numbers, and several readouts' weights for those rows."""


class LinearForms:
    """The functions Δ ↦ ⟨vector, Δ⟩ + offset: the `sums`, and then sketches of so many `buckets`.

    There is one for the sum of each of `readouts`, and then a sketch of each readout at the positions
    `sketched`. `outputs` are the global model's, and `random` draws each row's bucket and sign.
    """

    def __init__(
        self,
        readouts: Sequence[Readout],
        sketched: Sequence[int],
        buckets: int,
        outputs: Outputs,
        random: np.random.Generator,
    ) -> None:
        self._readouts, self._sketched = readouts, sketched
        self.sums, self.buckets = len(readouts), buckets
        starts = np.array([readout.read(outputs) for readout in readouts]).reshape(len(readouts), -1)
        # A row's group is twice its bucket, plus 1 if its sign is negative.
        self._groups = random.integers(2 * buckets, size=starts.shape[1])
        signs = 1 - 2 * (self._groups % 2)
        sketches = [np.bincount(self._groups // 2, signs * starts[at], buckets) for at in sketched]
        self.offsets: Floats = _finite(np.concatenate([starts.sum(axis=1), *sketches]))

    def vectors(self, gradients: Gradients, parameters: int) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """Yield each form's position and vector, in an order in which few are held at a time."""
        readouts, sketched = self._readouts, self._sketched
        for at in set(range(len(readouts))) - set(sketched):
            rows, vector = np.flatnonzero(readouts[at].weights.any(axis=1)), np.zeros(parameters, np.float32)
            for _, where, term in gradients(readouts[at].part, rows, [readouts[at].weights[rows]]):
                vector[where] += term
            yield at, _finite(vector)

        # The rows of one bucket and sign share a backward pass, which then serves the sum and the sketch.
        totals = np.zeros((len(sketched), parameters), np.float32)
        for bucket in range(self.buckets):
            sketches = np.zeros(totals.shape, np.float32)
            for group, add in ((2 * bucket, np.add), (2 * bucket + 1, np.subtract)):
                rows = np.flatnonzero(self._groups == group)
                for part in dict.fromkeys(readouts[at].part for at in sketched):
                    own = [place for place, at in enumerate(sketched) if readouts[at].part == part]
                    weights = [readouts[sketched[place]].weights[rows] for place in own]
                    for at, where, term in gradients(part, rows, weights):
                        totals[own[at], where] += term
                        add(sketches[own[at], where], term, out=sketches[own[at], where])
            for place, vector in enumerate(sketches):
                yield self.sums + self.buckets * place + bucket, _finite(vector)
        yield from zip(sketched, map(_finite, totals), strict=True)

    def reduced(self, products: Floats) -> Floats:
        """From the products with the vectors along the last axis, the sums and each sketch's norm."""
        return self._reduced(products + self.offsets)

    def joint_lengths(self, lengths: Floats) -> Floats:
        """The vectors' `lengths`, with that of its whole sketch in place of each bucket's."""
        joint = self._reduced(lengths)
        return np.concatenate([joint[: self.sums], np.repeat(joint[self.sums :], self.buckets)])

    def _reduced(self, values: Floats) -> Floats:
        sketches = values[..., self.sums :].reshape(*values.shape[:-1], len(self._sketched), self.buckets)
        return np.concatenate([values[..., : self.sums], np.linalg.norm(sketches, axis=-1)], axis=-1)


def _finite(values: Array) -> Array:
    """A gradient that overflows gives no direction to judge an update by."""
    if not np.isfinite(values).all():
        np.nan_to_num(values, copy=False, posinf=0, neginf=0)
    return values
