"""A cohort of ciphertexts: workers compute and mask, and the key holder opens the results."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedveil_core.arrays import Floats, Ints
from fedveil_core.errors import FedveilError
from fedveil_core.planes.axes import Readout
from fedveil_core.statistics import Statistic
from fedveil_crypto.circuits.combining import Blinding, Weight
from fedveil_crypto.circuits.evaluator import Evaluator, Upload
from fedveil_crypto.ckks.packing import Layout
from fedveil_crypto.ckks.scheme import Context
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.arrays import pack_floats
from fedveil_server.backends.ckks.keyholder_client import KeyHolderClient
from fedveil_server.backends.ckks.pool import EvaluatorPool
from fedveil_server.cohort import OpenableCohort, RoundContext
from fedveil_server.guards.min_cohort import NORM_FLOOR

DISTANCE_GROUP = 16
_NORM_NOISE = 1e-3


@dataclass(frozen=True)
class Session:
    round: int
    context: Context
    layout: Layout
    pool: EvaluatorPool
    line: KeyHolderClient


class EncryptedCohort(OpenableCohort):
    _resolution = 2.0**-28
    _norm_floor = NORM_FLOOR

    def __init__(
        self,
        session: Session,
        uploads: Mapping[str, Upload],
        samples: Sequence[int],
        norms: Floats,
        context: RoundContext | None,
    ) -> None:
        super().__init__(list(uploads), samples, norms, context)
        self._session, self._uploads = session, list(uploads.values())
        self._pool, self._line, self._layout = session.pool, session.line, session.layout

    def open_sum(self, predictor: Floats, generator: Floats) -> Floats:
        size = len(self._layout.positions)
        split = self._context.validation.predictor_size if self._context else size
        packed = self._layout.pack((np.arange(size) >= split).astype(float))
        in_generator = (packed.view(float) if self._layout.paired else packed.real) > 0

        def weight(client: int, chunk: int) -> Weight:
            if predictor[client] == generator[client] or not in_generator[chunk].any():
                return float(predictor[client])
            return np.where(in_generator[chunk], generator[client], predictor[client])

        members = np.flatnonzero(predictor + generator).tolist()
        jobs = (
            ([(self._uploads[client][chunk], weight(client, chunk)) for client in members],)
            for chunk in range(self._layout.chunks)
        )
        if not self._line.revision:
            blinded = self._pool.map("aggregation", Evaluator.weighted_sum, jobs)
            return self._open("OpenSum", blinded, Statistic(""))
        chunks = []
        for masked, mask in self._pool.map("aggregation", Evaluator.masked_sum, jobs):
            request = pb.Blinded(epoch=self._line.epoch, ciphertexts=[masked], paired=self._layout.paired)
            opened = self._line.call("OpenMaskedSum", request, pb.Residues).values
            slots = mask.remove(self._session.context, opened)
            chunks.append(slots.view(float) if self._layout.paired else slots.real)
        return self._layout.unpack(np.array(chunks))

    def open_statistic(self, members: Ints, statistic: Statistic) -> Floats:
        # From all of the norms, which the key holder knows, so that it does not show who was chosen.
        typical = max(float(np.median(self.norms)), _NORM_NOISE) / np.sqrt(len(self._layout.positions))
        jobs = (
            ([self._uploads[client][chunk] for client in members], typical)
            for chunk in range(self._layout.chunks)
        )
        return self._open("OpenStatistic", self._pool.map("aggregation", Evaluator.shuffled, jobs), statistic)

    def _open(
        self, method: str, blinded: Iterable[tuple[list[bytes], Blinding]], statistic: Statistic
    ) -> Floats:
        chunks = []
        for masked, blinding in blinded:
            request = pb.Blinded(
                epoch=self._line.epoch,
                ciphertexts=masked,
                statistic=statistic.kind,
                count=statistic.count,
                paired=self._layout.paired,
            )
            chunks.append(blinding.undo(self._line.numbers(method, request, self._layout.per_chunk)))
        return self._layout.unpack(np.array(chunks))

    def _squared_distances(self) -> Floats:
        batches = list(self._pair_batches())
        jobs = (
            ({i: list(self._uploads[i]) for i in set(itertools.chain(*pairs))}, pairs, self.norms)
            for pairs in batches
        )
        distances = np.zeros((len(self), len(self)))
        for pairs, masked in zip(
            batches, self._pool.map("distances", Evaluator.distances, jobs), strict=True
        ):
            for start in range(0, len(pairs), len(self)):
                part = slice(start, start + len(self))
                request = pb.Distances(epoch=self._line.epoch, totals=masked[part])
                first, second = np.array(pairs[part]).T
                distances[first, second] = self._line.numbers("ReadDistances", request, len(first))
        return distances + distances.T

    def _pair_batches(self) -> Iterator[list[tuple[int, int]]]:
        """All pairs, in batches that each load only two groups of clients."""
        groups = [
            range(len(self))[start : start + DISTANCE_GROUP] for start in range(0, len(self), DISTANCE_GROUP)
        ]
        for left, right in itertools.combinations_with_replacement(groups, 2):
            if pairs := [(i, j) for i in left for j in right if i < j]:
                yield pairs

    def _read_rows(self, readouts: Sequence[Readout]) -> tuple[Floats, Floats | None]:
        key = self.context.validation.axes.key
        count = len(self.context.validation.axes.origin()) + 2 * (len(readouts) - key.plane_readouts)
        toward = b"" if key.toward is None else pack_floats(key.toward)
        numbers = []
        for name, masked in zip(
            self.names, self._pool.map("planes", Evaluator.rows, self._jobs(readouts)), strict=True
        ):
            request = pb.RowValues(
                epoch=self._line.epoch,
                client=name,
                ciphertexts=masked,
                labels=key.labels.tolist(),
                classes=key.classes,
                toward=toward,
                readouts=len(readouts),
            )
            numbers.append(self._line.numbers("ReadRows", request, count))
        if key.toward is None:
            return np.array(numbers), None
        distances, upper = np.zeros((len(self), len(self))), np.triu_indices(len(self), 1)
        clients = pb.Clients(epoch=self._line.epoch, names=self.names)
        distances[upper] = np.maximum(self._line.numbers("CompareRows", clients, len(upper[0])), 0)
        return np.array(numbers), distances + distances.T

    def _read_sums(self, sketches: Sequence[Readout], scored: Sequence[Readout]) -> Floats:
        count = len(sketches) + len(scored)
        jobs = ((*job, len(scored)) for job in self._jobs([*sketches, *scored]))
        numbers = []
        for name, (sums, squares) in zip(
            self.names, self._pool.map("planes", Evaluator.sums, jobs), strict=True
        ):
            request = pb.Sums(
                epoch=self._line.epoch, client=name, totals=sums, block_totals=squares, readouts=count
            )
            numbers.append(self._line.numbers("ReadSums", request, count + len(squares)))
        return np.array(numbers)

    def _jobs(self, readouts: Sequence[Readout]) -> Iterator[tuple[Upload, int, Floats, Sequence[Readout]]]:
        if not self._layout.networks:
            raise FedveilError(
                "under encryption, a rule that calls cohort.behaviour() needs the quadratic model."
            )
        return ((list(upload), self._session.round, self.context.model, readouts) for upload in self._uploads)
