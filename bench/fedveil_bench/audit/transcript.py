"""Writes down what a curious server and a curious key holder see, while both follow the protocol."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedveil_bench.audit.views import HolderView, Mixture, RuleInputs, View
from fedveil_bench.experiment import Observer
from fedveil_core.arrays import Floats, Ints
from fedveil_core.planes.readouts import Readout
from fedveil_core.statistics import Statistic
from fedveil_crypto.circuits.masking import unpair
from fedveil_crypto.ckks.parameters import KeyPlan
from fedveil_crypto.ckks.scheme import Values
from fedveil_crypto.keyholder.service import KeyHolder
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.service import Peer
from fedveil_proto.transport.uploads import read_envelope
from fedveil_server.backends.encrypted.cohort import EncryptedCohort


@dataclass
class Transcript(Observer):
    """Fills the `server`'s view, and the `holder`'s of each round. `plan` is that of any SEAL circuits.

    The true `updates`, by client and round, are in no party's view.
    """

    server: View
    encrypted: bool
    plan: KeyPlan | None
    holder: dict[int, HolderView] = field(default_factory=dict)
    models: dict[int, Floats] = field(default_factory=dict)
    updates: dict[str, dict[int, Floats]] = field(default_factory=dict)
    _holders: list[KeyHolder] = field(default_factory=list)
    _round: int = 0

    def keyholder(self, keyholder: KeyHolder) -> None:
        self._holders.append(keyholder)

    def update(self, client: str, round_number: int, model: Floats, update: Floats) -> None:
        self.updates.setdefault(client, {})[round_number] = update

    def message(self, caller: Peer, method: str, request: bytes, reply: bytes) -> None:
        if method == "NextTask" and (task := pb.Task.FromString(reply)).kind == pb.Task.TRAIN:
            self._round = task.round
            self.models[task.round] = np.frombuffer(task.model, "<f4").astype(float)
        elif method == "Submit":
            envelope, start = read_envelope(request)
            self.server.samples[caller.name] = envelope.samples
            if not self.encrypted and not envelope.declined:
                model, update = self.models[self._round], np.frombuffer(request[start:], "<f4").astype(float)
                self.server.mixtures.append(Mixture.single(self._round, model, update, caller.name))
        elif method == "Freeze":
            headers = pb.Uploads.FromString(request).headers
            self.holder[self._round] = HolderView({name: each.norm for name, each in headers.items()})
        elif self._round in self.holder:
            self._read_as_holder(self.holder[self._round], method, request)

    def _read_as_holder(self, view: HolderView, method: str, request: bytes) -> None:
        if method == "ShareSum" and not (total := pb.Sum.FromString(request)).generator:
            view.weights = dict(zip(total.names, total.weights, strict=True))
        elif method == "Reencrypt":
            view.members = list(pb.Masked.FromString(request).names)
        elif method == "ReadRows":
            rows = pb.RowValues.FromString(request)
            pairs = self._decrypt(rows.ciphertexts).sum(axis=2).reshape(math.ceil(rows.readouts / 2), -1)
            view.planes[rows.client] = unpair(pairs[:, : len(rows.labels)], rows.readouts)
            view.labels, view.classes = np.array(rows.labels), rows.classes
        elif method == "ReadSums":
            sums = pb.Sums.FromString(request)
            totals = unpair(self._decrypt(sums.totals).sum(axis=(1, 2)), sums.readouts)
            squares = [self._decrypt([each])[0, :, 0].real.sum() for each in sums.block_totals]
            view.planes[sums.client] = np.append(totals, squares)
        elif method == "OpenStatistic":
            slots = self._decrypt(pb.Blinded.FromString(request).ciphertexts)
            view.blinded.append(slots.reshape(len(slots), -1).view(float))

    def _decrypt(self, ciphertexts: Sequence[bytes]) -> Values:
        """With the key in the first holder's own memory. Shape (ciphertexts, blocks, slots of a block)."""
        attempt = self._holders[0].attempt
        assert attempt is not None and self.plan is not None
        slots = np.array(list(map(attempt.circuits.decryptor.decrypt, ciphertexts)))
        return slots.reshape(len(slots), -1, self.plan.width)


class CuriousCohort(EncryptedCohort):
    """The server's own cohort, which enters everything that it opens in the server's `view`."""

    def __init__(self, view: View, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._mixtures, self._inputs = view.mixtures, RuleInputs(self.names, self.norms)
        view.rule_inputs[self.context.round] = self._inputs

    def _inner_products(self, vectors: Floats, lengths: Floats, *, planes: bool) -> Floats:
        products = super()._inner_products(vectors, lengths, planes=planes)
        self._inputs.add_products(vectors / lengths[:, None], products / lengths)
        return products

    def _squared_distances(self) -> Floats:
        self._inputs.squared_distances = super()._squared_distances()
        return self._inputs.squared_distances

    def _read_rows(self, readouts: Sequence[Readout]) -> tuple[Floats, Floats | None]:
        self._inputs.planes, self._inputs.counterfactual_distances = both = super()._read_rows(readouts)
        return both

    def _read_sums(self, coordinates: Sequence[Readout], scored: Sequence[Readout]) -> Floats:
        self._inputs.planes = super()._read_sums(coordinates, scored)
        return self._inputs.planes

    def open_sum(self, predictor: Floats, generator: Floats) -> Floats:
        return self._enter(super().open_sum(predictor, generator), predictor, generator)

    def open_statistic(self, members: Ints, statistic: Statistic) -> Floats:
        shares = np.bincount(members, minlength=len(self)) / len(members)
        return self._enter(super().open_statistic(members, statistic), shares, shares)

    def _enter(self, aggregate: Floats, predictor: Floats, generator: Floats) -> Floats:
        def named(values: Floats) -> dict[str, float]:
            return dict(zip(self.names, values.tolist(), strict=True))

        opened = self.context.round, self.context.model.copy(), aggregate.copy()
        self._mixtures.append(
            Mixture(*opened, named(predictor), named(generator), len(self), named(self.norms))
        )
        return aggregate
