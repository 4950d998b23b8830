"""A holder's part in the SEAL circuits: it encrypts masked uploads again, and opens the masked results.

It cannot tell what the server has computed in between, so these calls are safe only with an honest server.
"""

import math
from functools import cached_property

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_core.planes.reduction import RowReduction, reduce_rows, sliced_wasserstein
from fedveil_core.statistics import Statistic
from fedveil_crypto import ring
from fedveil_crypto.circuits.masking import unpair
from fedveil_crypto.circuits.reencryption import starting_depth, to_slots
from fedveil_crypto.ckks.parameters import KeyPlan
from fedveil_crypto.keyholder.decryptor import Decryptor
from fedveil_crypto.keyholder.disclosure_log import DisclosureLog
from fedveil_crypto.keyholder.key_shares import KeyShares
from fedveil_crypto.keyholder.policy import Policy, require
from fedveil_crypto.randomness import SecureRandom
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.arrays import pack_floats, unpack_array, unpack_floats

_GRID = 2.0**-19


class CircuitOpener:
    """Serves one attempt at a round."""

    def __init__(self, policy: Policy, log: DisclosureLog) -> None:
        self._policy, self._log = policy, log
        self._embeddings: dict[str, Floats] = {}

    @property
    def _plan(self) -> KeyPlan:
        return self._policy.allow_circuits()

    @cached_property
    def decryptor(self) -> Decryptor:
        return Decryptor(self._plan)

    def fetch_keys(self, _: pb.Clients) -> pb.Keys:
        return pb.Keys(**vars(self.decryptor.public_keys()))

    def reencrypt(self, request: pb.Masked, shares: KeyShares) -> pb.Ciphertexts:
        names, terms, parameters = list(request.names), self._policy.terms, self._plan.parameters
        self._policy.allow_reencryption(names)
        masked = ring.received(request.values, len(names), -1)
        coordinates = range(request.start, request.start + masked.shape[1])
        require(len(coordinates) > 0 and coordinates.stop <= terms.size, "no such coordinates")
        positions = unpack_array(request.positions, "<u4", len(coordinates)) if request.positions else None
        if positions is None:
            require(len(coordinates) <= parameters.degree, "the coordinates do not fit their slots")
        else:
            require(positions.max() < 64 * terms.size, "the coordinates do not fit their slots")
        depth, reply = starting_depth(parameters, positions), pb.Ciphertexts()
        decrypted = ring.signed(ring.add(masked, shares.masks(names, coordinates)))
        for name, values in zip(names, decrypted, strict=True):
            scaled = values * (self._policy.headers[name].norm / terms.scales.gain)
            slots = to_slots(scaled, parameters, positions)
            reply.ciphertexts.extend(self.decryptor.encrypt(each, depth) for each in slots)
        return reply

    def read_rows(self, request: pb.RowValues) -> pb.Numbers:
        rows, labels = len(request.labels), np.array(request.labels, dtype=np.int64)
        require(rows > 0 and request.classes > max(1, labels.max()), "bad labels")
        toward = unpack_floats(request.toward, 2 * rows).reshape(rows, 2) if request.toward else None
        reduction = RowReduction(labels, request.classes, toward)
        scored = request.readouts - reduction.plane_readouts
        require(scored >= 0, "bad number of readouts")
        self._policy.allow_planes("rows", request.client, 2 * (1 + (toward is not None) + scored))
        pairs, tiles = math.ceil(request.readouts / 2), math.ceil(rows / self._plan.blocks)
        require(len(request.ciphertexts) == pairs * tiles, "bad number of ciphertexts")
        slots = np.array([self.decryptor.decrypt(content) for content in request.ciphertexts])
        values = unpair(slots.reshape(pairs, -1, self._plan.width).sum(axis=2)[:, :rows], request.readouts)
        numbers, embedding = reduce_rows(values, reduction)
        if embedding is not None:
            self._embeddings[request.client] = embedding
        self._log.record("plane-rows", released=numbers.size, seen=values.size, clients=[request.client])
        return _blurred(numbers)

    def compare_rows(self, request: pb.Clients) -> pb.Numbers:
        names, known = list(request.names), self._embeddings
        require(0 < len(names) == len(known.keys() & names), "no counterfactuals of these clients")
        embeddings = [known[name] for name in names]
        require(len(set(map(len, embeddings))) == 1, "the clients were read on different rows")
        self._policy.allow_plane_distances()
        distances = sliced_wasserstein(np.array(embeddings))[np.triu_indices(len(names), 1)]
        self._log.record("plane-distances", released=distances.size, seen=distances.size)
        return _blurred(distances)

    def read_sums(self, request: pb.Sums) -> pb.Numbers:
        count = request.readouts + len(request.block_totals)
        self._policy.allow_planes("sums", request.client, count)
        require(len(request.totals) == math.ceil(request.readouts / 2) > 0, "bad number of ciphertexts")
        totals = np.array([self.decryptor.decrypt(content).sum() for content in request.totals])
        width = self._plan.width
        squares = [self.decryptor.decrypt(each).real[::width].sum() for each in request.block_totals]
        self._log.record("plane-sums", released=count, seen=count, clients=[request.client])
        return _blurred(np.array([*unpair(totals, request.readouts), *squares]))

    def open_statistic(self, request: pb.Blinded) -> pb.Numbers:
        statistic, members = Statistic(request.statistic, request.count), len(request.ciphertexts)
        self._policy.allow_blinded(members, statistic)
        terms = self._policy.terms
        size, kind = (terms.size // 2, "class-statistics") if terms.votes else (terms.size, "statistic")
        self._log.record_once(kind, released=size, seen=members * size)
        slots = np.array([self.decryptor.decrypt(content) for content in request.ciphertexts]).view(float)
        return _blurred(statistic(slots, terms.blinded_tolerance * np.ptp(slots, axis=0)))


def _blurred(values: Floats) -> pb.Numbers:
    """With Gaussian noise of one grid step, and rounded to the grid.

    An exact decryption shows the encryption error, from which the key follows (Li and Micciancio, 2021).
    This mitigates that, and proves nothing.
    """
    steps = np.round(values / _GRID + SecureRandom().normal(values.size))
    return pb.Numbers(values=pack_floats(steps * _GRID))
