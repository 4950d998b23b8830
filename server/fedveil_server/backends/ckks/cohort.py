"""A cohort of ciphertexts: workers compute and mask, and the key holder opens the results."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from fedveil_core.arrays import Floats, Ints
from fedveil_core.errors import FedveilError
from fedveil_core.planes.readouts import Readout
from fedveil_core.statistics import Statistic
from fedveil_crypto.circuits.aggregates import Blinding, Weight
from fedveil_crypto.circuits.evaluator import Evaluator
from fedveil_crypto.ckks.scheme import Context
from fedveil_crypto.protocol.admission import Ciphertexts
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.arrays import pack_floats
from fedveil_server.backends.ckks.keyholder_client import KeyHolderClient
from fedveil_server.backends.ckks.pool import EvaluatorPool
from fedveil_server.cohort import OpenableCohort, RoundContext
from fedveil_server.guards.min_cohort import NORM_FLOOR

DISTANCE_GROUP = 16
_PRODUCT_GROUP = 4
"""Clients in one job. They share the encoded vectors; the job holds a ciphertext per client and vector."""
_NORM_NOISE = 1e-3


class EncryptedCohort(OpenableCohort):
    """Each operation is a job for the `pool`, whose masked result then goes to the `keyholder`."""

    _resolution = 2.0**-28
    _norm_floor = NORM_FLOOR

    def __init__(
        self,
        pool: EvaluatorPool,
        keyholder: KeyHolderClient,
        uploads: Mapping[str, Ciphertexts],
        samples: Sequence[int],
        norms: Floats,
        context: RoundContext | None,
    ) -> None:
        self._pool, self._keyholder, self._layout = pool, keyholder, pool.setup.layout
        self._uploads = list(uploads.values())
        super().__init__(list(uploads), samples, norms, self._layout.size, context)

    def open_sum(self, predictor: Floats, generator: Floats) -> Floats:
        packed = self._layout.pack((np.arange(self.parameters) >= self._predictor_size).astype(float))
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
        if not self._keyholder.revision:
            blinded = self._pool.map("aggregation", Evaluator.blinded_sum, jobs)
            return self._open("OpenSum", blinded, Statistic(""))
        chunks, ckks = [], Context(self._pool.setup.plan.parameters)
        for masked, mask in self._pool.map("aggregation", Evaluator.masked_sum, jobs):
            request = pb.Blinded(ciphertexts=[masked], paired=self._layout.paired)
            slots = mask.remove(ckks, self._keyholder.ask("OpenMaskedSum", request, pb.Residues).values)
            chunks.append(slots.view(float) if self._layout.paired else slots.real)
        return self._layout.unpack(np.array(chunks))

    def open_statistic(self, members: Ints, statistic: Statistic) -> Floats:
        # From all of the norms, which the key holder knows, so that it does not show who was chosen.
        typical = max(float(np.median(self.norms)), _NORM_NOISE) / np.sqrt(self.parameters)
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
            request = pb.Blinded(statistic=statistic.kind, count=statistic.count, paired=self._layout.paired)
            request.ciphertexts.extend(masked)
            chunks.append(blinding.undo(self._keyholder.numbers(method, request, self._layout.per_chunk)))
        return self._layout.unpack(np.array(chunks))

    def _inner_products(self, vectors: Floats) -> Floats:
        starts = range(0, len(self), _PRODUCT_GROUP)
        jobs = ((self._uploads[start : start + _PRODUCT_GROUP], vectors) for start in starts)
        masked = itertools.chain.from_iterable(self._pool.map("planes", Evaluator.inner_products, jobs))
        requests = (
            pb.Sums(client=name, totals=totals, readouts=len(vectors))
            for name, totals in zip(self.names, masked, strict=True)
        )
        return np.array([self._keyholder.numbers("ReadProducts", each, len(vectors)) for each in requests])

    def _read_forms(self, forms):
        raise NotImplementedError

    def _squared_distances(self) -> Floats:
        batches = list(self._pair_batches())
        jobs = (
            ({i: self._uploads[i] for i in set(itertools.chain(*pairs))}, pairs, self.norms)
            for pairs in batches
        )
        results = self._pool.map("distances", Evaluator.distances, jobs)
        distances = np.zeros((len(self), len(self)))
        for pairs, masked in zip(batches, results, strict=True):
            for start in range(0, len(pairs), len(self)):
                part = slice(start, start + len(self))
                request = pb.Distances(totals=masked[part])
                first, second = np.array(pairs[part]).T
                distances[first, second] = self._keyholder.numbers("ReadDistances", request, len(first))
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
        reduction = self.context.validation.axes.reduction
        count = len(self.context.validation.axes.origin()) + 2 * (len(readouts) - reduction.plane_readouts)
        toward = b"" if reduction.toward is None else pack_floats(reduction.toward)
        labels = pb.RowValues(labels=reduction.labels.tolist(), classes=reduction.classes, toward=toward)
        numbers, results = [], self._pool.map("planes", Evaluator.plane_rows, self._jobs(readouts))
        for name, masked in zip(self.names, results, strict=True):
            request = pb.RowValues(client=name, ciphertexts=masked, readouts=len(readouts))
            request.MergeFrom(labels)
            numbers.append(self._keyholder.numbers("ReadRows", request, count))
        if reduction.toward is None:
            return np.array(numbers), None
        distances, upper = np.zeros((len(self), len(self))), np.triu_indices(len(self), 1)
        clients = pb.Clients(names=self.names)
        distances[upper] = np.maximum(self._keyholder.numbers("CompareRows", clients, len(upper[0])), 0)
        return np.array(numbers), distances + distances.T

    def _read_sums(self, coordinates: Sequence[Readout], scored: Sequence[Readout]) -> Floats:
        count = len(coordinates) + len(scored)
        jobs = ((*job, len(scored)) for job in self._jobs([*coordinates, *scored]))
        numbers, results = [], self._pool.map("planes", Evaluator.plane_sums, jobs)
        for name, (sums, squares) in zip(self.names, results, strict=True):
            request = pb.Sums(client=name, totals=sums, block_totals=squares, readouts=count)
            numbers.append(self._keyholder.numbers("ReadSums", request, count + len(squares)))
        return np.array(numbers)

    def _jobs(self, readouts: Sequence[Readout]) -> Iterator[tuple[Ciphertexts, Floats, Sequence[Readout]]]:
        if not self._layout.networks:
            raise FedveilError(
                "under encryption, a rule that calls cohort.behaviour() must set uses_planes = True on its "
                'class, and needs model.name = "quadratic". A deployment then needs new kits.'
            )
        return ((upload, self.context.model, readouts) for upload in self._uploads)
