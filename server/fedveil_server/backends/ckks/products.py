"""Inner products of the uploads with plaintext vectors: a rule's own, or those of first-order planes."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_core.planes.first_order import BUCKETS, LinearForms
from fedveil_crypto.circuits.evaluator import Evaluator
from fedveil_crypto.ckks.packing import Span
from fedveil_crypto.ckks.shortened import Shortened
from fedveil_crypto.protocol.admission import Ciphertexts
from fedveil_crypto.randomness import SecureRandom
from fedveil_proto import fedveil_pb2 as pb
from fedveil_server.backends.ckks.batches import client_groups, sum_over_spans
from fedveil_server.backends.ckks.keyholder_client import KeyHolderClient
from fedveil_server.backends.ckks.pool import EvaluatorPool
from fedveil_server.guards.bounds import check_products

_ENCODED_CHUNKS = 384
"""The most chunks of vectors that a job holds encoded, at 128 KiB each."""
_MOST_CLIENTS = 64
_LARGEST_OFFSET = 2.0**10
"""Beside the product of a unit vector with the longest update, this still fits a shortened ciphertext."""


def read_products(
    pool: EvaluatorPool, keyholder: KeyHolderClient, uploads: Mapping[str, Ciphertexts], vectors: Floats
) -> Floats:
    """The products with unit `vectors`, of shape (clients, vectors)."""
    count = len(vectors)
    requests = _requests(pool, uploads, lambda part: vectors[:, part], np.zeros(count))
    return np.array([keyholder.numbers("ReadProducts", request, count) for request in requests])


def read_forms(
    pool: EvaluatorPool,
    keyholder: KeyHolderClient,
    uploads: Mapping[str, Ciphertexts],
    forms: LinearForms,
    norms: Floats,
) -> Floats:
    """For each upload, the value of each sum and the norm of each sketch. `norms` are the updates'."""
    sums, count = forms.sums, len(forms.vectors)
    gains = form_gains(forms)

    # A secret rotation keeps a sketch's norm, and leaves the key holder no bucket to tie to a few rows.
    mixing = np.zeros((count, count))
    mixing[:sums, :sums] = np.diag(1 / gains[:sums])
    for start, gain in zip(range(sums, count, BUCKETS), gains[sums:], strict=True):
        mixing[start : start + BUCKETS, start : start + BUCKETS] = SecureRandom().rotation(BUCKETS) / gain
    offsets = mixing[:, sums:] @ forms.offsets[sums:]

    def vectors(part: slice) -> Floats:
        return (mixing @ forms.vectors[:, part]).astype(forms.vectors.dtype)

    numbers = []
    for request in _requests(pool, uploads, vectors, offsets):
        request.sketches = forms.sketches
        numbers.append(keyholder.numbers("ReadFirstOrder", request, len(gains)))
    slack = np.concatenate([np.zeros(sums), _sketch_offsets(forms) / gains[sums:]])
    check_products(np.maximum(np.abs(numbers) - slack, 0), norms, list(uploads))
    return numbers * gains + np.concatenate([forms.offsets[:sums], np.zeros(forms.sketches)])


def form_gains(forms: LinearForms) -> Floats:
    """What each sum and each sketch is divided by before the key holder sees it."""
    sums, squares = forms.sums, np.einsum("ij,ij->i", forms.vectors, forms.vectors, dtype=float)
    lengths = np.sqrt(squares[sums:].reshape(-1, BUCKETS).sum(axis=1))
    lengths = np.maximum(lengths, _sketch_offsets(forms) / _LARGEST_OFFSET)
    return np.maximum(np.concatenate([np.sqrt(squares[:sums]), lengths]), 1e-30)


def _sketch_offsets(forms: LinearForms) -> Floats:
    """Their norms. They must go in before the key holder takes a sketch's norm; a sum's offset can wait."""
    return np.linalg.norm(forms.offsets[forms.sums :].reshape(-1, BUCKETS), axis=1)


def _requests(
    pool: EvaluatorPool,
    uploads: Mapping[str, Ciphertexts],
    vectors: Callable[[slice], Floats],
    offsets: Floats,
) -> Iterator[pb.Products]:
    """For each client, its products plus `offsets`. `vectors` gives their entries for a span."""
    ciphertexts, merged = list(uploads.values()), pool.setup.plan.merged

    def arguments(group: range, span: Span) -> tuple[Any, ...]:
        return span, [ciphertexts[at][span.chunks] for at in group], vectors(span.parameters)

    def add(a: list[Shortened], b: list[Shortened]) -> list[Shortened]:
        return list(map(operator.add, a, b))

    spans = pool.setup.layout.spans(max(1, _ENCODED_CHUNKS // len(offsets)))
    groups = client_groups(pool, len(uploads), spans, _MOST_CLIENTS)
    results = sum_over_spans(pool, "planes", Evaluator.inner_products, arguments, groups, spans, add)
    for name, parts in zip(uploads, results, strict=True):
        shifted = (part.plus(offsets[at * merged :][:merged]) for at, part in enumerate(parts))
        yield pb.Products(client=name, ciphertexts=map(bytes, shifted), count=len(offsets))
