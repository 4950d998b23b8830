"""What products and sums cannot give: coordinate-wise statistics, and exact planes."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import Message

from fedveil_core.arrays import Floats
from fedveil_core.errors import FedveilError
from fedveil_core.planes.readouts import Part, Readout
from fedveil_core.statistics import Statistic
from fedveil_crypto import ring
from fedveil_crypto.circuits.evaluator import Evaluator, EvaluatorSetup, evaluate, forget_evaluator
from fedveil_crypto.circuits.quadratic import largest_safe_norm
from fedveil_crypto.circuits.reencryption import Positions, Reencrypted, wide_mask
from fedveil_crypto.ckks.packing import Layout
from fedveil_crypto.ckks.parameters import KeyPlan
from fedveil_crypto.ckks.scheme import PublicKeys
from fedveil_crypto.protocol.chunks import as_slice, unpack_first
from fedveil_crypto.protocol.noise import TOTAL_WEIGHT
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.arrays import pack_floats, unpack_floats
from fedveil_proto.transport.chunks import TRANSFER_BYTES
from fedveil_proto.transport.errors import Refused
from fedveil_server.backends.encrypted.uploads import Attempt, EncryptedUpload, in_groups
from fedveil_server.guards.bounds import ImpossibleResult
from fedveil_server.round_context import RoundContext
from fedveil_server.upload_store import UploadStore

T = TypeVar("T")

_LEAST_ROOM = 10
_SHORTEST_TYPICAL_NORM = 1e-3


def shuffled_statistic(attempt: Attempt, members: Sequence[EncryptedUpload], statistic: Statistic) -> Floats:
    """With several holders, from the values that they shuffle."""
    terms, result = attempt.terms, np.empty(attempt.terms.size)
    asked = partial(
        pb.Shuffle, names=[each.name for each in members], statistic=statistic.kind, count=statistic.count
    )
    for chunk in terms.chunks.holding(range(terms.size)):
        coordinates = terms.chunks.coordinates(alone := range(chunk, chunk + 1))
        first = asked(chunk=chunk, ciphertexts=map(bytes, attempt.first_residues(members, alone)))
        shape = len(members), len(coordinates)
        shares = attempt.holders.shares("ShareShuffled", asked(chunk=chunk), "<u8", *shape, first=first)
        values = ring.signed(reduce(ring.add, (share % np.uint64(ring.PRIME) for share in shares)))
        result[as_slice(coordinates)] = statistic(values.astype(float), terms.shuffled_tolerance)
    return result * (max(each.header.norm for each in members) / TOTAL_WEIGHT / terms.scales.gain)


class Circuits:
    """Runs SEAL circuits on uploads that the only holder has encrypted again.

    For exact planes, `layout` has the model's slots and `inputs` the validation rows. Each round's keys wait
    on the disk of `folder`, where `local_workers` can read them.
    """

    def __init__(
        self,
        plan: KeyPlan,
        layout: Layout | None = None,
        inputs: dict[Part, Floats] | None = None,
        folder: Path | None = None,
        *,
        local_workers: bool = True,
    ) -> None:
        self._setup = EvaluatorSetup(os.urandom(16), plan, layout, inputs or {})
        self._store = UploadStore(folder, TRANSFER_BYTES, local_workers=local_workers)
        self._key_bytes = 0

    def fetch_keys(self, attempt: Attempt) -> None:
        [keys] = attempt.holders.ask("FetchKeys", pb.Clients(), pb.Keys)
        self._attempt, parts = attempt, (keys.public, keys.relinearisation, keys.galois)
        self._store.clear()
        first, second = len(parts[0]), len(parts[0]) + len(parts[1])
        with self._store.keeping(parts) as stored:
            self._keys = PublicKeys(stored[:first], stored[first:second], stored[second:])
            self._key_bytes += stored.length

    def take_key_bytes(self) -> int:
        fetched, self._key_bytes = self._key_bytes, 0
        return fetched

    def close(self) -> None:
        self._store.close()
        forget_evaluator()

    def largest_norm(self, model: Floats) -> float:
        """Of an update that can be evaluated on `model` without an overflow."""
        if self._setup.layout is None:
            return math.inf
        if (safe := largest_safe_norm(self._setup.plan, self._setup.inputs, model)) < _LEAST_ROOM:
            raise FedveilError(
                f"the global model's norm has grown to {np.linalg.norm(model):.4g}, and evaluating it under "
                "encryption could overflow.\nStart a new run with a lower training.learning_rate, less "
                "noise, or a robust aggregation.rule."
            )
        return safe

    def statistic(
        self, uploads: Sequence[EncryptedUpload], statistic: Statistic, norm: float, votes: int
    ) -> Floats:
        """Each upload is cut into so many `votes`, which count as members. `norm` is a typical update's."""
        size, width = self._attempt.terms.size // votes, self._setup.plan.parameters.degree
        typical = max(norm, _SHORTEST_TYPICAL_NORM) / math.sqrt(votes * size)
        starts, pieces = range(0, size, width), []

        def members(start: int) -> list[Reencrypted]:
            places = (
                range(size * vote + start, size * vote + min(start + width, size)) for vote in range(votes)
            )
            return [each for coordinates in places for each in self._reencrypt(uploads, coordinates)]

        jobs = ((members(start), typical) for start in starts)
        for blinded, blinding in self._map("aggregation", Evaluator.shuffled, jobs, len(starts)):
            request = pb.Blinded(ciphertexts=blinded, statistic=statistic.kind, count=statistic.count)
            pieces.append(blinding.undo(self._numbers("OpenStatistic", request, width)))
        return np.concatenate(pieces)[:size]

    def read_rows(
        self, uploads: Sequence[EncryptedUpload], context: RoundContext, readouts: Sequence[Readout]
    ) -> tuple[Floats, Floats | None]:
        axes, numbers = context.validation.row_axes, []
        reduction, names = axes.reduction, [each.name for each in uploads]
        count = len(axes.origin()) + 2 * (len(readouts) - reduction.plane_readouts)
        toward = b"" if reduction.toward is None else pack_floats(reduction.toward)
        labels = pb.RowValues(labels=reduction.labels.tolist(), classes=reduction.classes, toward=toward)
        results = self._evaluate(Evaluator.plane_rows, uploads, context.model, readouts)
        for name, masked in zip(names, results, strict=True):
            request = pb.RowValues(client=name, ciphertexts=masked, readouts=len(readouts))
            request.MergeFrom(labels)
            numbers.append(self._numbers("ReadRows", request, count))
        if reduction.toward is None:
            return np.array(numbers), None
        distances, upper = np.zeros((len(names), len(names))), np.triu_indices(len(names), 1)
        distances[upper] = np.maximum(self._numbers("CompareRows", pb.Clients(names=names), len(upper[0])), 0)
        return np.array(numbers), distances + distances.T

    def read_sums(
        self,
        uploads: Sequence[EncryptedUpload],
        context: RoundContext,
        coordinates: Sequence[Readout],
        scored: Sequence[Readout],
    ) -> Floats:
        readouts, numbers = [*coordinates, *scored], []
        results = self._evaluate(Evaluator.plane_sums, uploads, context.model, readouts, len(scored))
        for upload, (sums, squares) in zip(uploads, results, strict=True):
            request = pb.Sums(client=upload.name, totals=sums, block_totals=squares, readouts=len(readouts))
            numbers.append(self._numbers("ReadSums", request, len(readouts) + len(squares)))
        return np.array(numbers)

    def _evaluate(self, job: Callable[..., T], uploads: Sequence[EncryptedUpload], *rest: Any) -> Iterator[T]:
        assert self._setup.layout is not None
        whole, positions = range(self._attempt.terms.size), self._setup.layout.positions
        jobs = ((*self._reencrypt([upload], whole, positions), *rest) for upload in uploads)
        return self._map("planes", job, jobs, len(uploads))

    def _map(
        self, phase: str, job: Callable[..., T], jobs: Iterable[tuple[Any, ...]], total: int
    ) -> Iterator[T]:
        common = self._setup, self._attempt.identity, self._keys, job
        arguments = ((*common, *each) for each in jobs)
        return self._attempt.workers.map(phase, evaluate, arguments, total, holds_lock=True)

    def _reencrypt(
        self, uploads: Sequence[EncryptedUpload], coordinates: range, positions: Positions = None
    ) -> list[Reencrypted]:
        attempt, chunks, count = self._attempt, self._attempt.terms.chunks, len(coordinates)
        seeds, masked = [os.urandom(32) for _ in uploads], []
        # One by one, as the chunks may lie in several spans.
        singles = [range(at, at + 1) for at in chunks.holding(coordinates)]
        for upload, seed in zip(uploads, seeds, strict=True):
            stored = [unpack_first(attempt.first_residues([upload], chunk)[0]) for chunk in singles]
            values = chunks.take(ring.coefficients(np.concatenate(stored)), coordinates)
            masked.append(ring.add(values, ring.residues(wide_mask(seed, count))).tobytes())
        names = [each.name for each in uploads]
        request = pb.Masked(names=names, start=coordinates.start, values=b"".join(masked))
        request.positions = b"" if positions is None else positions.astype("<u4").tobytes()
        [reply] = attempt.holders.ask("Reencrypt", request, pb.Ciphertexts)
        own = in_groups(list(reply.ciphertexts), len(reply.ciphertexts) // len(uploads))
        return [
            Reencrypted(list(ciphertexts), seed, count, upload.header.norm / attempt.terms.scales.gain)
            for upload, seed, ciphertexts in zip(uploads, seeds, own, strict=True)
        ]

    def _numbers(self, method: str, request: Message, count: int) -> Floats:
        [reply] = self._attempt.holders.ask(method, request, pb.Numbers)
        try:
            return unpack_floats(reply.values, count)
        except Refused as refusal:
            raise ImpossibleResult(f"the key holder's answer cannot be used, as {refusal}") from None
