"""The backend for updates in the clear: the twin against which every encrypted operation is checked."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import starmap

import numpy as np

from fedveil_core.arrays import Floats, Ints
from fedveil_core.planes.axes import RowAxes
from fedveil_core.planes.readouts import Readout
from fedveil_core.planes.reduction import reduce_rows, sliced_wasserstein, squared_distances
from fedveil_core.statistics import Statistic
from fedveil_proto.transport.arrays import unpack_floats
from fedveil_proto.transport.errors import Code, Refused
from fedveil_server.admission import OUT_OF_RANGE, Drop, Submission, check_norm
from fedveil_server.backends.base import Backend
from fedveil_server.cohort import OpenableCohort
from fedveil_server.round_context import RoundContext
from fedveil_server.upload_store import StoredBytes

_LARGEST = 1e30
_MEMORY_BYTES = 256 << 20
"""Updates that take more than this together, as float64, stay in the upload store."""
_BLOCK_BYTES = 16 << 20


class PlainBackend(Backend):
    def __init__(self, size: int, max_norm: float) -> None:
        self._size, self._max_norm = size, max_norm
        self.update_limit = 4 * size

    def admit(
        self, submissions: Mapping[str, Submission], context: RoundContext | None
    ) -> tuple[OpenableCohort | None, dict[str, Drop]]:
        drops = {name: drop for name, each in submissions.items() if (drop := self._check(each))}
        admitted = {name: each for name, each in submissions.items() if name not in drops}
        if not admitted:
            return None, drops
        stored = StoredUpdates([each.update for each in admitted.values()], self._size)
        small = 8 * len(admitted) * self._size <= _MEMORY_BYTES
        updates = stored.columns(slice(0, self._size)) if small else stored
        samples = [each.upload.samples for each in admitted.values()]
        return PlainCohort(list(admitted), samples, updates, context), drops

    def _check(self, submission: Submission) -> Drop | None:
        try:
            update = unpack_floats(bytes(submission.update), self._size, "<f4")
        except Refused as refusal:
            return OUT_OF_RANGE if refusal.code == Code.OUT_OF_RANGE else Drop("form", refusal.text)
        return check_norm(float(np.linalg.norm(update)), self._max_norm)


class StoredUpdates:
    """A matrix of shape (clients, parameters), whose rows lie in the upload store as float32."""

    def __init__(self, rows: Sequence[StoredBytes | bytes], parameters: int) -> None:
        self._rows, self.shape = rows, (len(rows), parameters)

    def __iter__(self) -> Iterator[Floats]:
        return (np.frombuffer(bytes(row), "<f4").astype(np.float64) for row in self._rows)

    def columns(self, part: slice) -> Floats:
        block = np.empty((len(self._rows), part.stop - part.start))
        for values, row in zip(block, self._rows, strict=True):
            values[:] = np.frombuffer(bytes(row[4 * part.start : 4 * part.stop]), "<f4")
        return block


class PlainCohort(OpenableCohort):
    """`updates` has shape (clients, parameters), and `samples` has each client's number of rows."""

    def __init__(
        self,
        names: Sequence[str],
        samples: Sequence[int],
        updates: Floats | StoredUpdates,
        context: RoundContext | None = None,
    ) -> None:
        super().__init__(names, samples, np.zeros(len(names)), updates.shape[1], context)
        self._updates = updates
        self.norms = np.sqrt(self._sum(lambda block, _: np.einsum("ij,ij->i", block, block)))

    def open_sum(self, predictor: Floats, generator: Floats) -> Floats:
        parts, size = [], self._context.validation.predictor_size if self._context else self.parameters
        for block, columns in self._blocks():
            split = max(size - columns.start, 0)
            parts += [predictor @ block[:, :split], generator @ block[:, split:]]
        return np.concatenate(parts)

    def open_statistic(self, members: Ints, statistic: Statistic) -> Floats:
        return np.concatenate([statistic(block[members]) for block, _ in self._blocks()])

    def open_votes(self, statistic: Statistic) -> Floats:
        return statistic(np.array(list(self._updates)).reshape(2 * len(self), -1))

    def _inner_products(self, vectors: Floats, lengths: Floats, *, planes: bool) -> Floats:
        return self._sum(lambda block, columns: np.array([block @ each[columns] for each in vectors]).T)

    def _squared_distances(self) -> Floats:
        return self._sum(lambda block, _: squared_distances(block))

    def _sum(self, term: Callable[[Floats, slice], Floats]) -> Floats:
        return reduce(np.add, starmap(term, self._blocks()))

    def _blocks(self) -> Iterator[tuple[Floats, slice]]:
        """The updates in blocks of columns, each with its place. Updates in memory are one block."""
        if not isinstance(self._updates, StoredUpdates):
            yield self._updates, slice(0, self.parameters)
            return
        width = max(_BLOCK_BYTES // (8 * len(self)), 1)
        for start in range(0, self.parameters, width):
            self._meter.advance(start, self.parameters)
            columns = slice(start, min(start + width, self.parameters))
            yield self._updates.columns(columns), columns

    def _read_rows(self, scored: Sequence[Readout]) -> tuple[Floats, Floats | None]:
        axes = self.context.validation.row_axes
        reduced = (reduce_rows(values, axes.reduction) for values in self._values(scored, axes))
        numbers, embeddings = zip(*reduced, strict=True)
        distances = None if axes.reduction.toward is None else sliced_wasserstein(np.array(embeddings))
        return np.array(numbers), distances

    def _read_sums(self, coordinates: Sequence[Readout], scored: Sequence[Readout]) -> Floats:
        sums = [
            [*values.sum(axis=1), *(values[len(coordinates) :] ** 2).sum(axis=1)]
            for values in self._values([*coordinates, *scored])
        ]
        return np.array(sums)

    def _values(self, readouts: Sequence[Readout], axes: RowAxes | None = None) -> Iterator[Floats]:
        """For each client, what any `axes` read on each row, and then what the `readouts` do."""
        for done, update in enumerate(self._updates):
            self._meter.advance(done, len(self))
            validation = self.context.validation
            outputs = validation.outputs(validation.moved(self.context.model, update))
            # A deep model can overflow on an update of modest norm; that must not spread to the others.
            with np.errstate(invalid="ignore"):
                first = [axes.row_values(outputs)] if axes else []
                values = np.vstack([*first, *(readout.read(outputs) for readout in readouts)])
            yield np.nan_to_num(values, nan=-_LARGEST, posinf=_LARGEST, neginf=-_LARGEST)
