"""The server's homomorphic work, as jobs from bytes to bytes that any process with the public keys can do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_core.planes.readouts import Part, Readout
from fedveil_crypto.circuits.aggregates import AggregateCircuit, Blinding, Terms
from fedveil_crypto.circuits.distances import squared_distances
from fedveil_crypto.circuits.inner_products import ProductCircuit
from fedveil_crypto.circuits.quadratic import QuadraticCircuit
from fedveil_crypto.ckks.packing import Layout, Span
from fedveil_crypto.ckks.parameters import KeyPlan
from fedveil_crypto.ckks.scheme import Ciphertext, Ckks, PublicKeys
from fedveil_crypto.ckks.shortened import Shortened
from fedveil_crypto.ckks.wire import Malformed
from fedveil_crypto.protocol.admission import Ciphertexts, Probes, SecretFactors, make_probes
from fedveil_crypto.protocol.masking import UniformMask


@dataclass(frozen=True)
class EvaluatorSetup:
    """All that a worker is given: no secret key. `inputs` are the validation rows, for the planes."""

    plan: KeyPlan
    keys: PublicKeys
    layout: Layout
    inputs: dict[Part, Floats]


class Evaluator:
    """Each job runs one circuit, whose own docstring has the details, and returns ciphertexts.

    A job that takes a `span` is given just those chunks of each upload.
    """

    def __init__(self, setup: EvaluatorSetup) -> None:
        self._layout = setup.layout
        self._ckks = Ckks(setup.plan.parameters, setup.keys)
        self._aggregates = AggregateCircuit(self._ckks, self._layout)
        self._products = ProductCircuit(self._ckks, setup.plan.merged)
        self._model: Floats = np.empty(0)
        if setup.inputs:
            self._quadratic = QuadraticCircuit(self._ckks, setup.plan, self._layout, setup.inputs)

    def ready(self) -> None:
        """A job that makes a worker load its keys now."""

    def probes(
        self, span: Span, uploads: Sequence[Ciphertexts], seeds: Sequence[bytes]
    ) -> list[Probes | Malformed]:
        factors = SecretFactors.draw(self._ckks, span)
        results: list[Probes | Malformed] = []
        for upload, seed in zip(uploads, seeds, strict=True):
            try:
                results.append(make_probes(self._ckks, span, upload, seed, factors))
            except Malformed as error:
                results.append(error)
        return results

    def plane_rows(self, upload: Ciphertexts, model: Floats, readouts: Sequence[Readout]) -> list[bytes]:
        """Run `model` + the update on the validation rows. The key holder can read each row's readouts."""
        return self._quadratic.mask_rows(self._local_model(upload, model), readouts)

    def plane_sums(
        self, upload: Ciphertexts, model: Floats, readouts: Sequence[Readout], squared: int
    ) -> tuple[list[bytes], list[bytes]]:
        """The same, but it can read only each readout's sum, and the last `squared` sums of squares."""
        return self._quadratic.mask_sums(self._local_model(upload, model), readouts, squared)

    def inner_products(
        self, span: Span, uploads: Sequence[Ciphertexts], vectors: Floats
    ) -> list[list[Shortened]]:
        return self._products.products(span.layout, uploads, vectors)

    def distances(
        self, span: Span, uploads: Mapping[int, Ciphertexts], pairs: Sequence[tuple[int, int]], norms: Floats
    ) -> list[bytes]:
        return squared_distances(self._ckks, span, uploads, pairs, norms)

    def masked_sum(self, terms: Terms) -> tuple[bytes, UniformMask]:
        return self._aggregates.masked_sum(terms)

    def blinded_sum(self, terms: Terms) -> tuple[list[bytes], Blinding]:
        return self._aggregates.blinded_sum(terms)

    def shuffled(self, chunks: Ciphertexts, typical: float) -> tuple[list[bytes], Blinding]:
        return self._aggregates.shuffled(chunks, typical)

    def _local_model(self, upload: Ciphertexts, model: Floats) -> list[Ciphertext]:
        if not np.array_equal(model, self._model):
            self._model = model
            self._quadratic.cache.new_round()
        return self._quadratic.with_global(upload, model)
