"""The backend for updates in the clear: the twin against which every encrypted operation is checked."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fedveil_core.arrays import Floats, Ints
from fedveil_core.planes.first_order import LinearForms, reduce_sketches
from fedveil_core.planes.readouts import Readout
from fedveil_core.planes.reduction import reduce_rows, sliced_wasserstein, squared_distances
from fedveil_core.statistics import Statistic
from fedveil_proto.transport.arrays import unpack_floats
from fedveil_proto.transport.errors import Code, Refused
from fedveil_server.admission import OUT_OF_RANGE, Drop, Submission, check_norm
from fedveil_server.backends.base import ENVELOPE_BYTES, Backend
from fedveil_server.cohort import OpenableCohort, RoundContext

_LARGEST = 1e30


class PlainBackend(Backend):
    def __init__(self, size: int, max_norm: float) -> None:
        self._size, self._max_norm = size, max_norm
        self.upload_limit = 4 * size + ENVELOPE_BYTES

    def admit(
        self, submissions: Mapping[str, Submission], context: RoundContext | None
    ) -> tuple[OpenableCohort | None, dict[str, Drop]]:
        updates, drops = {}, {}
        for name, submission in submissions.items():
            try:
                update = unpack_floats(submission.upload.plaintext, self._size, "<f4")
            except Refused as refusal:
                drops[name] = (
                    OUT_OF_RANGE if refusal.code == Code.OUT_OF_RANGE else Drop("form", refusal.text)
                )
                continue
            if drop := check_norm(float(np.linalg.norm(update)), self._max_norm):
                drops[name] = drop
            else:
                updates[name] = update
        if not updates:
            return None, drops
        samples = [submissions[name].upload.samples for name in updates]
        return PlainCohort(list(updates), samples, np.array(list(updates.values())), context), drops


class PlainCohort(OpenableCohort):
    """`updates` has shape (clients, parameters), and `samples` has each client's number of rows."""

    def __init__(
        self,
        names: Sequence[str],
        samples: Sequence[int],
        updates: Floats,
        context: RoundContext | None = None,
    ) -> None:
        norms = np.sqrt(np.einsum("ij,ij->i", updates, updates))
        super().__init__(names, samples, norms, updates.shape[1], context)
        self._updates = updates

    def open_sum(self, predictor: Floats, generator: Floats) -> Floats:
        split = self._predictor_size
        return np.concatenate([predictor @ self._updates[:, :split], generator @ self._updates[:, split:]])

    def open_statistic(self, members: Ints, statistic: Statistic) -> Floats:
        return statistic(self._updates[members])

    def _inner_products(self, vectors: Floats) -> Floats:
        return self._updates @ vectors.T

    def _read_forms(self, forms: LinearForms) -> Floats:
        products = np.array([self._updates @ vector for vector in forms.vectors]).T
        return reduce_sketches(products + forms.offsets, forms.sums)

    def _squared_distances(self) -> Floats:
        return squared_distances(self._updates)

    def _read_rows(self, readouts: Sequence[Readout]) -> tuple[Floats, Floats | None]:
        reduction = self.context.validation.axes.reduction
        numbers, embeddings = zip(
            *(reduce_rows(values, reduction) for values in self._values(readouts)), strict=True
        )
        distances = None if reduction.toward is None else sliced_wasserstein(np.array(embeddings))
        return np.array(numbers), distances

    def _read_sums(self, coordinates: Sequence[Readout], scored: Sequence[Readout]) -> Floats:
        return np.array(
            [
                np.concatenate([values.sum(axis=1), (values[len(coordinates) :] ** 2).sum(axis=1)])
                for values in self._values([*coordinates, *scored])
            ]
        )

    def _values(self, readouts: Sequence[Readout]) -> Iterator[Floats]:
        for update in self._updates:
            outputs = self.context.validation.outputs(self.context.model + update)
            # A deep model can overflow on an update of modest norm; that must not spread to the others.
            with np.errstate(invalid="ignore"):
                values = np.array([readout.read(outputs) for readout in readouts])
            yield np.nan_to_num(values, nan=-_LARGEST, posinf=_LARGEST, neginf=-_LARGEST)
