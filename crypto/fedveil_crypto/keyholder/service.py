"""The key holder's named operations. There is no general decryption."""

import logging
import math
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_core.config.needs import MOST_INNER_PRODUCTS
from fedveil_core.planes.first_order import BUCKETS, reduce_sketches
from fedveil_core.planes.reduction import RowReduction, reduce_rows, sliced_wasserstein
from fedveil_core.statistics import Statistic
from fedveil_core.synthetic.votes import STATISTICS_ROUND
from fedveil_crypto.ckks.parameters import STATISTICS_KEYS, KeyPlan
from fedveil_crypto.ckks.wire import seal_mismatch
from fedveil_crypto.keyholder.base import BaseKeyHolder, Operations
from fedveil_crypto.keyholder.decryptor import Decryptor
from fedveil_crypto.keyholder.disclosure_log import VALUE_GRID, relative_grid, slot_noise
from fedveil_crypto.keyholder.policy import ADMISSION_NUMBERS, NUMBERS_PER_CLIENT, Policy, key_rounds, require
from fedveil_crypto.pki.signed_keys import RUN_NAME_BYTES, sign_public_key
from fedveil_crypto.protocol.admission import RANGE_SCALE, judge
from fedveil_crypto.protocol.masking import random_mask, unpair
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.arrays import pack_floats, unpack_floats
from fedveil_proto.transport.channels import Credentials
from fedveil_proto.transport.chunks import TRANSFER_BYTES
from fedveil_proto.transport.errors import Code, Refused
from fedveil_proto.transport.service import REVISION, SMALL_BYTES, require_protocol

_log = logging.getLogger(__name__)


class KeyHolder(BaseKeyHolder):
    """Serves the server's requests. `make_decryptor` is called for each new key pair."""

    def __init__(
        self,
        policy: Policy,
        make_decryptor: Callable[[KeyPlan], Decryptor],
        credentials: Credentials,
        log: Path | None,
    ) -> None:
        self._policy, self._plan = policy, policy.plan
        self._make_decryptor, self._credentials = make_decryptor, credentials
        self._decryptor: Decryptor | None = None
        self._scope = pb.KeyScope()
        self._unnamed_run = os.urandom(RUN_NAME_BYTES)
        self._warned = False
        self._embeddings: dict[str, Floats] = {}

        ciphertext = 16 * self._plan.parameters.degree * len(self._plan.parameters.prime_bits)
        cohort_bytes = min((1 + policy.class_statistics) * len(policy.clients) * ciphertext, TRANSFER_BYTES)
        operations: Operations = {
            "BeginRound": (pb.Beginning, self._begin_round, "keys", SMALL_BYTES),
            "FetchKeys": (pb.Epoch, self._fetch_keys, "keys", SMALL_BYTES),
            "Admit": (pb.Probes, self._admit, "admission", 4 * ciphertext),
            "ReadRows": (pb.RowValues, self._read_rows, "planes", TRANSFER_BYTES),
            "CompareRows": (pb.Clients, self._compare_rows, "planes", SMALL_BYTES + 80 * len(policy.clients)),
            "ReadSums": (pb.Sums, self._read_sums, "planes", NUMBERS_PER_CLIENT * ciphertext),
            "ReadProducts": (pb.Products, self._read_products, "planes", MOST_INNER_PRODUCTS * ciphertext),
            "ReadFirstOrder": (
                pb.Products,
                self._read_first_order,
                "planes",
                NUMBERS_PER_CLIENT * ciphertext,
            ),
            "ReadDistances": (pb.Distances, self._read_distances, "distances", cohort_bytes),
            "OpenSum": (pb.Blinded, self._open_sum, "aggregation", ciphertext),
            "OpenMaskedSum": (pb.Blinded, self._open_masked_sum, "aggregation", ciphertext),
            "OpenStatistic": (pb.Blinded, self._open_statistic, "aggregation", cohort_bytes),
            "EndRound": (pb.Epoch, self._end_round, "aggregation", SMALL_BYTES),
            "Finish": (pb.Nothing, self._finish, "aggregation", SMALL_BYTES),
        }
        super().__init__("KeyHolder", operations, log)

    def _epoch(self) -> bytes | None:
        return None if self._decryptor is None else self._decryptor.epoch

    @property
    def decryptor(self) -> Decryptor:
        """The current key pair. The audit uses it to play a curious key holder."""
        assert self._decryptor is not None
        return self._decryptor

    def _begin_round(self, request: pb.Beginning) -> pb.Epoch:
        require_protocol(request.protocol)
        if mismatch := seal_mismatch(request.seal):
            raise Refused(Code.FAILED_PRECONDITION, mismatch)
        is_statistics = request.round == STATISTICS_ROUND and self._policy.class_statistics
        plan = STATISTICS_KEYS if is_statistics else self._plan
        if request.parameters != (own := plan.describe_keys()):
            raise Refused(Code.FAILED_PRECONDITION, f"config mismatch: the key holder has {own}")
        require(len(request.run) in (0, RUN_NAME_BYTES), "bad name of the run")
        self._policy.begin_round(request.round, request.chunks)
        self._disclosures = replace(self._disclosures, round=request.round, attempt=self._policy.attempt)
        self._embeddings.clear()
        first, last = key_rounds(request.round, self._policy.rotate_every, self._policy.rounds)
        scope = pb.KeyScope(run=request.run or self._unnamed_run, first_round=first, last_round=last)
        if self._decryptor is None or scope != self._scope:
            # The old keys go first, or memory would have to hold both.
            self._decryptor = None
            self._decryptor, self._scope = self._make_decryptor(plan), scope
        return pb.Epoch(epoch=self.decryptor.epoch, revision=REVISION)

    def _fetch_keys(self, request: pb.Epoch) -> pb.Keys:
        keys = self.decryptor.public_keys
        signed = sign_public_key(request.epoch, keys.public, self._scope, self._credentials)
        return pb.Keys(public_key=signed, relinearisation=keys.relinearisation, galois=keys.galois)

    def _admit(self, request: pb.Probes) -> pb.Verdict:
        client, policy = request.client, self._policy
        require(len(request.claimed) == 2, "expected two claimed projections")
        policy.allow_admission(client)
        if client in policy.failed:
            return pb.Verdict(failed=policy.failed[client])
        if not request.range and not self._warned:
            self._warned = True
            _log.warning("warning: the server sends no range probe, so a forged upload can pass. Upgrade it.")
        in_range = self.decryptor.decrypt(request.range, 1, RANGE_SCALE) if request.range else None
        projections, leftovers, square = (
            self.decryptor.decrypt(probe, 1)
            for probe in (request.projections, request.leftovers, request.square)
        )
        failed, squared_norm = judge(in_range, projections, leftovers, square, request.claimed, policy.chunks)
        policy.note_verdict(client, failed)
        if failed:
            # The norm of a ciphertext that the client does not know could depend on the secret key.
            self._disclosures.record("admission", released=0, seen=ADMISSION_NUMBERS, client=client)
            return pb.Verdict(failed=failed)
        value = np.array([squared_norm])
        grid = np.maximum(relative_grid(value), VALUE_GRID)
        released = self._disclosures.release("admission", value, client, seen=ADMISSION_NUMBERS, grid=grid)
        return pb.Verdict(norm=math.sqrt(max(released[0], 0)))

    def _read_rows(self, request: pb.RowValues) -> pb.Numbers:
        self._policy.allow_planes("rows", request.client)
        rows, labels = len(request.labels), np.array(request.labels, dtype=np.int64)
        require(rows > 0 and request.classes > max(1, labels.max()), "bad labels")
        toward = unpack_floats(request.toward, 2 * rows).reshape(rows, 2) if request.toward else None
        reduction = RowReduction(labels, request.classes, toward)
        scored = request.readouts - reduction.plane_readouts
        pairs, tiles = math.ceil(request.readouts / 2), math.ceil(rows / self._plan.blocks)
        require(0 <= scored <= NUMBERS_PER_CLIENT, "bad number of readouts")
        require(len(request.ciphertexts) == pairs * tiles, "bad number of ciphertexts")
        slots = np.array([self.decryptor.decrypt(content) for content in request.ciphertexts])
        values = unpair(slots.reshape(pairs, -1, self._plan.width).sum(axis=2)[:, :rows], request.readouts)
        numbers, embedding = reduce_rows(values, reduction)
        if embedding is not None:
            self._embeddings[request.client] = embedding
        return self._numbers("plane-rows", numbers, request.client, seen=values.size)

    def _compare_rows(self, request: pb.Clients) -> pb.Numbers:
        names, known = list(request.names), self._embeddings
        require(0 < len(names) == len(known.keys() & names), "no counterfactuals of these clients")
        embeddings = [known[name] for name in names]
        require(len(set(map(len, embeddings))) == 1, "the clients were read on different rows")
        self._policy.allow_plane_distances()
        distances = sliced_wasserstein(np.array(embeddings))[np.triu_indices(len(names), 1)]
        return self._numbers("plane-distances", distances)

    def _read_sums(self, request: pb.Sums) -> pb.Numbers:
        count = request.readouts + len(request.block_totals)
        self._policy.allow_planes("sums", request.client, count)
        require(len(request.totals) == math.ceil(request.readouts / 2) > 0, "bad number of ciphertexts")
        totals = np.array([self.decryptor.decrypt(content).sum() for content in request.totals])
        sums = list(unpair(totals, request.readouts))
        sums += [
            self.decryptor.decrypt(each).real[:: self._plan.width].sum() for each in request.block_totals
        ]
        return self._numbers("plane-sums", np.array(sums), request.client)

    def _read_products(self, request: pb.Products) -> pb.Numbers:
        self._policy.allow_inner_products(request.client, request.count)
        return self._numbers("inner-products", self._products(request), request.client)

    def _read_first_order(self, request: pb.Products) -> pb.Numbers:
        sums = request.count - BUCKETS * request.sketches
        self._policy.allow_first_order(request.client, sums, request.sketches)
        numbers = reduce_sketches(self._products(request), sums)
        return self._numbers("plane-products", numbers, request.client, seen=request.count)

    def _products(self, request: pb.Products) -> Floats:
        counts = [min(self._plan.merged, left) for left in range(request.count, 0, -self._plan.merged)]
        require(len(request.ciphertexts) == len(counts) > 0, "bad number of ciphertexts")
        return np.concatenate(list(map(self.decryptor.decrypt_shortened, request.ciphertexts, counts)))

    def _read_distances(self, request: pb.Distances) -> pb.Numbers:
        self._policy.allow_distances(len(request.totals))
        distances = np.array([self.decryptor.decrypt(content).real.sum() for content in request.totals])
        return self._numbers("distances", distances, grid=relative_grid(distances))

    def _open_sum(self, request: pb.Blinded) -> pb.Numbers:
        require(len(request.ciphertexts) == 1, "expected one ciphertext")
        self._policy.allow_sum()
        return self._numbers("aggregate", self._blinded(request)[0], seen=0)

    def _open_masked_sum(self, request: pb.Blinded) -> pb.Residues:
        require(len(request.ciphertexts) == 1, "expected one ciphertext")
        self._policy.allow_sum()
        slots = self._plan.parameters.slots
        # Unused imaginary parts are masked for good. The noise is encoded apart, to keep its low bits.
        unused = [] if request.paired else [1j * random_mask(slots)]
        residues = self.decryptor.decrypt_residues(request.ciphertexts[0], slot_noise(slots), *unused)
        self._disclosures.record("aggregate", released=slots * (1 + request.paired), seen=0)
        return pb.Residues(values=residues)

    def _open_statistic(self, request: pb.Blinded) -> pb.Numbers:
        statistic, members = Statistic(request.statistic, request.count), len(request.ciphertexts)
        if self._policy.round == STATISTICS_ROUND:
            kind = "class-statistics"
            self._policy.allow_votes(members, statistic)
        else:
            kind = "statistic"
            self._policy.allow_statistic(members)
        require(statistic.fits(members), "the statistic does not fit the cohort")
        values = self._blinded(request)
        return self._numbers(kind, statistic(values), seen=values.size)

    def _blinded(self, request: pb.Blinded) -> Floats:
        slots = np.array([self.decryptor.decrypt(content) for content in request.ciphertexts])
        return slots.view(float) if request.paired else slots.real

    def _end_round(self, _: pb.Epoch) -> pb.Costs:
        self._policy.admitted.clear()
        self._embeddings.clear()
        return self._take_costs()

    def _finish(self, _: pb.Nothing) -> pb.Nothing:
        self._decryptor = None
        self.finished.set()
        return pb.Nothing()

    def _numbers(self, kind: str, values: Floats, client: str | None = None, **details: Any) -> pb.Numbers:
        return pb.Numbers(values=pack_floats(self._disclosures.release(kind, values, client, **details)))
