"""A cohort of updates in the clear: the twin against which every encrypted operation is checked."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedveil_core.arrays import Floats, Ints
from fedveil_core.planes.axes import Readout, reduce_rows, sliced_wasserstein, squared_distances
from fedveil_core.statistics import Statistic
from fedveil_server.cohort import OpenableCohort, RoundContext

_LARGEST = 1e30


class PlainCohort(OpenableCohort):
    def __init__(
        self,
        names: Sequence[str],
        samples: Sequence[int],
        updates: Floats,
        context: RoundContext | None = None,
    ) -> None:
        super().__init__(names, samples, np.sqrt(np.einsum("ij,ij->i", updates, updates)), context)
        self._updates = updates

    def open_sum(self, predictor: Floats, generator: Floats) -> Floats:
        split = self._context.validation.predictor_size if self._context else self._updates.shape[1]
        return np.concatenate([predictor @ self._updates[:, :split], generator @ self._updates[:, split:]])

    def open_statistic(self, members: Ints, statistic: Statistic) -> Floats:
        return statistic(self._updates[members])

    def _squared_distances(self) -> Floats:
        return squared_distances(self._updates)

    def _read_rows(self, readouts: Sequence[Readout]) -> tuple[Floats, Floats | None]:
        key = self.context.validation.axes.key
        numbers, embeddings = zip(
            *(reduce_rows(values, key) for values in self._values(readouts)), strict=True
        )
        return np.array(numbers), None if key.toward is None else sliced_wasserstein(np.array(embeddings))

    def _read_sums(self, sketches: Sequence[Readout], scored: Sequence[Readout]) -> Floats:
        return np.array(
            [
                np.concatenate([values.sum(axis=1), (values[len(sketches) :] ** 2).sum(axis=1)])
                for values in self._values([*sketches, *scored])
            ]
        )

    def _values(self, readouts: Sequence[Readout]) -> Iterator[Floats]:
        for update in self._updates:
            outputs = self.context.validation.outputs(self.context.model + update)
            # A deep model can overflow on an update of modest norm; that must not spread to the others.
            with np.errstate(invalid="ignore"):
                values = np.array([readout.read(outputs) for readout in readouts])
            yield np.nan_to_num(values, nan=-_LARGEST, posinf=_LARGEST, neginf=-_LARGEST)
