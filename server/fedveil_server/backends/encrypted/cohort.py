"""A cohort of ciphertexts. Steps 5 to 7 of the protocol: products, pairs and the sum, all modulo q."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from fedveil_core.arrays import Floats, Ints
from fedveil_core.cover import NORM_FLOOR, levelled, reaches
from fedveil_core.errors import FedveilError
from fedveil_core.planes.readouts import Readout
from fedveil_core.statistics import Statistic
from fedveil_crypto import ring
from fedveil_crypto.protocol import ciphertexts, common
from fedveil_crypto.protocol.chunks import ZEROS, as_slice, overlap, unpack_first
from fedveil_crypto.protocol.noise import PRODUCT_BITS, SUM_BITS, TAIL, TOTAL_WEIGHT, VECTOR_NORM, lengthened
from fedveil_crypto.ring import N, Residues
from fedveil_proto import fedveil_pb2 as pb
from fedveil_server.backends.encrypted.nonlinear import Circuits, shuffled_statistic
from fedveil_server.backends.encrypted.uploads import Attempt, EncryptedUpload, in_groups
from fedveil_server.cohort import UNDECLARED, OpenableCohort
from fedveil_server.guards.bounds import ImpossibleResult
from fedveil_server.round_context import RoundContext

_TOO_SMALL = (
    "the rule asks for the distances between {} updates. Either its class sets uses_distances = False, or "
    "the model is too small, or the round too large, to release so many numbers about each."
)


class EncryptedCohort(OpenableCohort):
    """The ciphertexts hold updates divided by their `norms`, so each result is scaled back here."""

    _resolution = 2.0**-21
    _norm_floor = NORM_FLOOR

    def __init__(
        self,
        attempt: Attempt,
        uploads: Sequence[EncryptedUpload],
        circuits: Circuits | None,
        context: RoundContext | None,
    ) -> None:
        terms, norms = attempt.terms, np.array([each.header.norm for each in uploads])
        self._attempt, self._uploads, self._circuits = attempt, uploads, circuits
        self._terms, self._holders, self._scales = terms, attempt.holders, terms.scales
        self._claimed = [each.header.samples for each in uploads]
        super().__init__([each.name for each in uploads], self._claimed, norms, terms.size, context)
        self.min_cohort, self.noisy = terms.min_cohort, terms.noise is not None
        self.most_plane_products, self.most_inner_products = terms.plane_products, terms.inner_products
        self.most_peers = terms.peers

    def _inner_products(self, vectors: Floats, lengths: Floats, *, planes: bool) -> Floats:
        attempt, terms, count = self._attempt, self._terms, len(vectors)
        noise: Floats = np.zeros(len(self))
        if self.noisy:
            units = np.einsum("ik,jk->ij", vectors, vectors, dtype=float) / np.outer(lengths, lengths)
            stretch = math.sqrt(np.linalg.eigvalsh(units)[-1])
            noise = terms.product_noise(attempt.number, self._claimed) * stretch
        norm = VECTOR_NORM / self._room_for(noise.max())
        factors = norm / lengths

        def arguments(group: Sequence[EncryptedUpload], span: range) -> tuple[object, ...]:
            own = vectors[:, as_slice(terms.chunks.coordinates(span))]
            return attempt.identity, terms.chunks, span, attempt.first_residues(group, span), own, factors

        groups = in_groups(self._uploads)
        parts = list(attempt.sum_over_spans("planes", ciphertexts.products, arguments, groups, ring.add))
        known = np.concatenate([part[:, N:] for part in parts], axis=1).T
        request = pb.Questions(names=self.names, planes=planes)
        if terms.verify:
            self._show_vectors(vectors, factors)
        else:
            blinding, covers = common.blinding(attempt.identity, count)
            request.questions = ring.add(parts[0][:, :N], covers).tobytes()
            known = ring.add(known, ring.inner_products(blinding, self._zeros()).T)
        opened = self._open("ShareProducts", request, known, PRODUCT_BITS)
        error = self._scales.product_error / norm + self._widest(noise)
        self.product_noise_bound = (error + self._scales.excess) / self._scales.gain * self.norms
        return opened.astype(float) * np.outer(self.norms / self._scales.gain, 1 / factors)

    def _show_vectors(self, vectors: Floats, factors: Floats) -> None:
        for at, span in enumerate(self._terms.chunks.spans):
            part = vectors[:, as_slice(self._terms.chunks.coordinates(span))]
            values = b"".join(row.astype("<i4").tobytes() for row in map(ciphertexts.rounded, part, factors))
            self._holders.ask("TakeVectors", pb.Vectors(span=at, count=len(part), values=values), pb.Nothing)

    def _squared_distances(self) -> Floats:
        if len(self) - 1 > self.most_peers:
            raise FedveilError(_TOO_SMALL.format(len(self)))
        scales, upper, cosines = self._scales, np.triu_indices(len(self), 1), np.eye(len(self)) / 2
        if len(self) > 1:
            # Every message has about the same in its spare coefficient, which is no part of the update.
            found = (self._pair_products() / 2 - scales.norm**2) / scales.gain**2 + 1
            # A client may use all the slack in its norm, and must not make the result look impossible.
            allowed = 1 + (scales.product_error + 5 * scales.excess * scales.norm) / scales.gain**2
            cosines[upper] = np.where(np.abs(found) <= allowed, np.clip(found, -1, 1), found)
        squares = self.norms**2
        return np.add.outer(squares, squares) - 2 * np.outer(self.norms, self.norms) * (cosines + cosines.T)

    def _pair_products(self) -> Ints:
        """2⟨zᵢ, zₗ⟩ for each i < l."""
        attempt, size, zeros = self._attempt, len(self), self._zeros()
        places = list(itertools.combinations_with_replacement(map(as_slice, in_groups(range(size))), 2))  # type: ignore[arg-type]

        def arguments(pair: tuple[slice, slice], span: range) -> tuple[object, ...]:
            return tuple(attempt.first_residues(self._uploads[side], span) for side in pair)

        known = np.zeros((size, size), np.uint64)
        blocks = attempt.sum_over_spans("distances", ciphertexts.pair_products, arguments, places, ring.add)
        for place, block in zip(places, blocks, strict=True):
            known[place] = ring.add(block, block)
        blinding, covers = common.blinding(attempt.identity, size)
        corrections = ring.inner_products(blinding, zeros)
        known = ring.add(known, ring.add(corrections, corrections.T))

        digests = np.array([each.digest for each in self._uploads])
        blinded = self._holders.shares("BlindKeys", pb.Clients(names=self.names), "<u8", size, N)
        questions = reduce(ring.add, [digests, digests, covers, *(each % ring.PRIME for each in blinded)])
        request = pb.Questions(names=self.names, questions=questions.tobytes(), zeros=zeros.tobytes())
        return self._open("SharePairs", request, known[np.triu_indices(size, 1)], PRODUCT_BITS)

    def open_sum(self, predictor: Floats, generator: Floats) -> Floats:
        aggregate = np.zeros(self.parameters)
        for is_generator, weights in enumerate((predictor, generator)):
            part, contributions = self._terms.part(generator=bool(is_generator)), weights * self.norms
            if part and contributions.any():
                self._open_part(aggregate, contributions, generator=bool(is_generator))
        return aggregate

    def _open_part(self, aggregate: Floats, contributions: Floats, *, generator: bool) -> None:
        attempt, chunks, total = self._attempt, self._terms.chunks, contributions.sum()
        noise = self._terms.sum_noise(attempt.number, self._claimed, contributions / total)
        scale = (TOTAL_WEIGHT - len(self)) / total / self._room_for(noise)
        # Rounding must not cost the weights their cover.
        weights = np.floor(levelled(np.rint(contributions * scale), self.min_cohort)).astype(np.int64)
        if not reaches(weights.astype(float), self.min_cohort):
            raise ImpossibleResult(
                "the weights are too coarse for encryption.min_cohort beside so much noise"
            )
        groups, part = in_groups(np.flatnonzero(weights).tolist()), self._terms.part(generator=generator)
        pieces = {
            at: piece
            for at, span in enumerate(chunks.spans)
            if (piece := overlap(chunks.coordinates(span), part))
        }
        members = [([self._uploads[i] for i in group], weights[group].tolist()) for group in groups]
        jobs = (
            (attempt.first_residues(uploads, chunks.holding(piece)), factors)
            for piece in pieces.values()
            for uploads, factors in members
        )
        sums = attempt.workers.map("aggregation", ciphertexts.weighted_sum, jobs, len(pieces) * len(groups))
        for span, piece in pieces.items():
            known = chunks.take(reduce(ring.add, itertools.islice(sums, len(groups))), piece)
            request = pb.Sum(names=self.names, weights=weights.tolist(), generator=generator, span=span)
            opened = self._open("ShareSum", request, known, SUM_BITS)
            aggregate[as_slice(piece)] = opened / (scale * self._scales.gain)
        spread = noise * math.sqrt(len(self._terms.holders)) * (math.sqrt(len(part)) + TAIL)
        self.noise_bound += total * (spread + self._scales.excess) / self._scales.gain + len(self) / scale

    def open_statistic(self, members: Ints, statistic: Statistic) -> Floats:
        if statistic.kind not in self._terms.statistics:
            raise FedveilError(UNDECLARED.format("names a coordinate-wise statistic", "uses_statistic"))
        uploads, scales = [self._uploads[at] for at in members], self._scales
        self.noise_bound = scales.excess / scales.gain * float(np.linalg.norm(self.norms[members]))
        if self._circuits is None:
            return shuffled_statistic(self._attempt, uploads, statistic)
        return self._circuits.statistic(uploads, statistic, self.median_norm(), votes=1)

    def open_votes(self, statistic: Statistic) -> Floats:
        assert self._circuits is not None
        return self._circuits.statistic(self._uploads, statistic, self.median_norm(), votes=2)

    def _read_rows(self, scored: Sequence[Readout]) -> tuple[Floats, Floats | None]:
        assert self._circuits is not None
        readouts = [*self.context.validation.row_axes.row_readouts(), *scored]
        return self._circuits.read_rows(self._uploads, self.context, readouts)

    def _read_sums(self, coordinates: Sequence[Readout], scored: Sequence[Readout]) -> Floats:
        assert self._circuits is not None
        return self._circuits.read_sums(self._uploads, self.context, coordinates, scored)

    def _open(self, method: str, request: pb.Questions | pb.Sum, known: Residues, bits: int) -> Ints:
        """Add the holders' shortened shares to the part that the server has `known`."""
        shares = self._holders.shares(method, request, "<u4", *known.shape)
        return ring.signed(reduce(ring.add, (lengthened(share, bits) for share in shares), known))

    def _zeros(self) -> Residues:
        """Each upload's encrypted chunks of zeros."""
        return np.array(list(map(unpack_first, self._attempt.first_residues(self._uploads, range(ZEROS)))))

    def _widest(self, noise: Floats) -> Floats:
        """The most that all holders add, if each has this much `noise` for differential privacy."""
        return TAIL * math.sqrt(len(self._terms.holders)) * noise

    def _room_for(self, noise: float) -> float:
        """By what factor vectors or weights must shrink, so that an answer with this noise cannot wrap."""
        return 1 + float(self._widest(np.array(noise))) / self._scales.norm
