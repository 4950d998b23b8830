"""The server's homomorphic work, as jobs from bytes to bytes that any process with the public keys can do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedveil_core.arrays import Floats
from fedveil_core.planes.axes import Part, Readout
from fedveil_crypto.circuits.combining import Blinding, Combiner, Weight
from fedveil_crypto.circuits.quadratic import QuadraticCircuit
from fedveil_crypto.ckks.packing import Layout
from fedveil_crypto.ckks.parameters import KeyPlan
from fedveil_crypto.ckks.scheme import Ciphertext, Ckks, PublicKeys
from fedveil_crypto.ckks.wire import Malformed
from fedveil_crypto.protocol.admission import Probes, make_probes
from fedveil_crypto.protocol.masking import UniformMask

Upload = Sequence[bytes]


@dataclass(frozen=True)
class EvaluatorSetup:
    """All that a worker is given: no secret key. `inputs` are the validation rows, for the planes."""

    plan: KeyPlan
    keys: PublicKeys
    layout: Layout
    inputs: dict[Part, Floats]


class Evaluator:
    def __init__(self, setup: EvaluatorSetup) -> None:
        self._layout = setup.layout
        self._ckks = Ckks(setup.plan.parameters, setup.keys)
        self._combiner = Combiner(self._ckks, self._layout)
        self._round = 0
        if setup.inputs:
            self._quadratic = QuadraticCircuit(self._ckks, setup.plan, self._layout, setup.inputs)

    def ready(self) -> None:
        """A job that makes a worker load its keys now."""

    def probes(self, upload: Upload, seed: bytes) -> Probes | Malformed:
        try:
            return make_probes(self._ckks, self._layout, upload, seed)
        except Malformed as error:
            return error

    def rows(
        self, upload: Upload, round_number: int, model: Floats, readouts: Sequence[Readout]
    ) -> list[bytes]:
        return self._quadratic.mask_rows(self._local_model(upload, round_number, model), readouts)

    def sums(
        self, upload: Upload, round_number: int, model: Floats, readouts: Sequence[Readout], squared: int
    ) -> tuple[list[bytes], list[bytes]]:
        return self._quadratic.mask_sums(self._local_model(upload, round_number, model), readouts, squared)

    def distances(
        self, uploads: Mapping[int, Upload], pairs: Sequence[tuple[int, int]], norms: Floats
    ) -> list[bytes]:
        return self._combiner.distances(uploads, pairs, norms)

    def masked_sum(self, terms: Sequence[tuple[bytes, Weight]]) -> tuple[bytes, UniformMask]:
        return self._combiner.masked_sum(terms)

    def weighted_sum(self, terms: Sequence[tuple[bytes, Weight]]) -> tuple[list[bytes], Blinding]:
        return self._combiner.weighted_sum(terms)

    def shuffled(self, chunks: Sequence[bytes], typical: float) -> tuple[list[bytes], Blinding]:
        return self._combiner.shuffled(chunks, typical)

    def _local_model(self, upload: Upload, round_number: int, model: Floats) -> list[Ciphertext]:
        if round_number != self._round:
            self._round = round_number
            self._quadratic.cache.new_round()
        return self._quadratic.with_global(upload, model)
