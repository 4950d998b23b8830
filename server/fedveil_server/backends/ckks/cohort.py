"""A cohort of ciphertexts: workers compute and mask, and the key holder opens the results."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from fedveil_core.arrays import Floats, Ints
from fedveil_core.errors import FedveilError
from fedveil_core.min_cohort import NORM_FLOOR
from fedveil_core.planes.first_order import LinearForms
from fedveil_core.planes.readouts import Readout
from fedveil_core.statistics import Statistic
from fedveil_crypto.circuits.aggregates import Blinding, Weight
from fedveil_crypto.circuits.evaluator import Evaluator
from fedveil_crypto.ckks.packing import Span
from fedveil_crypto.protocol.admission import Ciphertexts
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.arrays import pack_floats
from fedveil_server.backends.ckks import products
from fedveil_server.backends.ckks.batches import SENT_CIPHERTEXTS, sum_over_spans
from fedveil_server.backends.ckks.keyholder_client import KeyHolderClient
from fedveil_server.backends.ckks.pool import EvaluatorPool
from fedveil_server.cohort import OpenableCohort, RoundContext

T = TypeVar("T")

DISTANCE_GROUP = 16
_DISTANCE_CHUNKS = 128
_NORM_NOISE = 1e-3
_UNDECLARED = (
    "under encryption, a rule that calls cohort.behaviour() must set uses_planes = True on its class. "
    "A deployment then needs new kits."
)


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
        self._named_uploads, self._uploads = uploads, list(uploads.values())
        super().__init__(list(uploads), samples, norms, self._layout.size, context)

    def open_sum(self, predictor: Floats, generator: Floats) -> Floats:
        layout = self._layout
        in_generator = np.zeros((layout.chunks, layout.per_chunk), bool)
        in_generator.ravel()[layout.positions] = np.arange(self.parameters) >= self._predictor_size

        def weight(client: int, chunk: int) -> Weight:
            if predictor[client] == generator[client] or not in_generator[chunk].any():
                return float(predictor[client])
            if in_generator[chunk].all():
                return float(generator[client])
            return np.where(in_generator[chunk], generator[client], predictor[client])

        members = np.flatnonzero(predictor + generator).tolist()
        jobs = (
            ([(self._uploads[client][chunk], weight(client, chunk)) for client in members],)
            for chunk in range(self._layout.chunks)
        )
        if not self._keyholder.revision:
            return self._open("OpenSum", self._aggregate(Evaluator.blinded_sum, jobs), Statistic(""))
        opened, ckks = np.empty((layout.chunks, layout.per_chunk)), self._pool.ckks
        for chunk, (masked, mask) in enumerate(self._aggregate(Evaluator.masked_sum, jobs)):
            request = pb.Blinded(ciphertexts=[masked], paired=self._layout.paired)
            slots = mask.remove(ckks, self._keyholder.ask("OpenMaskedSum", request, pb.Residues).values)
            opened[chunk] = slots.view(float) if layout.paired else slots.real
        return layout.unpack(opened)

    def open_statistic(self, members: Ints, statistic: Statistic) -> Floats:
        # From all of the norms, which the key holder knows, so that it does not show who was chosen.
        typical = max(float(np.median(self.norms)), _NORM_NOISE) / np.sqrt(self.parameters)
        jobs = (
            ([self._uploads[client][chunk] for client in members], typical)
            for chunk in range(self._layout.chunks)
        )
        return self._open("OpenStatistic", self._aggregate(Evaluator.shuffled, jobs), statistic)

    def open_votes(self, statistic: Statistic) -> Floats:
        half, typical = self._layout.chunks // 2, max(self.median_norm(), 1) / np.sqrt(self.parameters)
        jobs = (
            ([upload[at] for upload in self._uploads for at in (chunk, half + chunk)], typical)
            for chunk in range(half)
        )
        blinded = self._pool.map("aggregation", Evaluator.shuffled, jobs, total=half)
        return self._open("OpenStatistic", blinded, statistic)[: self.parameters // 2]

    def _aggregate(self, job: Callable[..., T], chunks: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        return self._pool.map("aggregation", job, chunks, total=self._layout.chunks)

    def _open(
        self, method: str, blinded: Iterable[tuple[list[bytes], Blinding]], statistic: Statistic
    ) -> Floats:
        opened = np.empty((self._layout.chunks, self._layout.per_chunk))
        for chunk, (masked, blinding) in enumerate(blinded):
            request = pb.Blinded(statistic=statistic.kind, count=statistic.count, paired=self._layout.paired)
            request.ciphertexts.extend(masked)
            opened[chunk] = blinding.undo(self._keyholder.numbers(method, request, self._layout.per_chunk))
        return self._layout.unpack(opened)

    def _inner_products(self, vectors: Floats) -> Floats:
        return products.read_products(self._pool, self._keyholder, self._named_uploads, vectors)

    def _read_forms(self, forms: LinearForms) -> Floats:
        if self._pool.setup.plan.merged == 1:
            raise FedveilError(_UNDECLARED)
        return products.read_forms(self._pool, self._keyholder, self._named_uploads, forms, self.norms)

    def _squared_distances(self) -> Floats:
        def arguments(pairs: list[tuple[int, int]], span: Span) -> tuple[Any, ...]:
            uploads = {i: self._uploads[i][span.chunks] for i in set(itertools.chain(*pairs))}
            return span, uploads, pairs, self.norms

        def add(a: bytes, b: bytes) -> bytes:
            return pool.ckks.add_serialised(a, b, pool.ckks.opening_depth)

        pool, batches, loaded = self._pool, list(self._pair_batches()), min(len(self), 2 * DISTANCE_GROUP)
        spans = self._layout.spans(SENT_CIPHERTEXTS // loaded if pool.sends_bytes else _DISTANCE_CHUNKS)
        masked = sum_over_spans(pool, "distances", Evaluator.distances, arguments, batches, spans, add)
        pairs, distances = list(itertools.chain(*batches)), np.zeros((len(self), len(self)))
        for start in range(0, len(pairs), len(self)):
            first, second = np.array(pairs[start : start + len(self)]).T
            request = pb.Distances(totals=itertools.islice(masked, len(first)))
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
        numbers, results = (
            [],
            self._pool.map("planes", Evaluator.plane_rows, self._jobs(readouts), total=len(self)),
        )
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
        numbers, results = [], self._pool.map("planes", Evaluator.plane_sums, jobs, total=len(self))
        for name, (sums, squares) in zip(self.names, results, strict=True):
            request = pb.Sums(client=name, totals=sums, block_totals=squares, readouts=count)
            numbers.append(self._keyholder.numbers("ReadSums", request, count + len(squares)))
        return np.array(numbers)

    def _jobs(self, readouts: Sequence[Readout]) -> Iterator[tuple[Ciphertexts, Floats, Sequence[Readout]]]:
        if not self._layout.networks:
            raise FedveilError(_UNDECLARED)
        return ((upload, self.context.model, readouts) for upload in self._uploads)
