"""The encrypted uploads of one attempt at a round, and how work on them is cut into jobs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from typing import Any, TypeVar

from fedveil_core.parallel.jobs import Workers
from fedveil_crypto.protocol.terms import Terms
from fedveil_crypto.ring import Residues
from fedveil_proto import fedveil_pb2 as pb
from fedveil_server.backends.encrypted.holders import Holders
from fedveil_server.upload_store import StoredBytes

T = TypeVar("T")

GROUP = 16
"""The most uploads in one job, which holds a span of each."""


@dataclass(frozen=True)
class EncryptedUpload:
    name: str
    header: pb.Header
    ciphertext: StoredBytes | bytes
    digest: Residues | None = None
    """The conjugate of Σ āⱼcⱼ, which admission leaves here if distances need it."""


@dataclass(frozen=True)
class Attempt:
    """What each step of the round with this `number` and `identity` works with."""

    terms: Terms
    number: int
    identity: bytes
    holders: Holders
    workers: Workers

    def first_residues(self, uploads: Sequence[EncryptedUpload], chunks: range) -> list[StoredBytes | bytes]:
        """Those modulo the first prime, for chunks of one span."""
        return [each.ciphertext[self.terms.chunks.first_bytes(chunks)] for each in uploads]

    def sum_over_spans(
        self,
        phase: str,
        job: Callable[..., T],
        arguments: Callable[[Any, range], tuple[Any, ...]],
        groups: Sequence[Any],
        add: Callable[[T, T], T],
    ) -> Iterator[T]:
        """Run `job` on each of the `groups` and each span, and yield each group's results added up."""
        spans = self.terms.chunks.spans
        jobs = (arguments(group, span) for group in groups for span in spans)
        results = self.workers.map(phase, job, jobs, len(groups) * len(spans))
        return (reduce(add, islice(results, len(spans))) for _ in groups)


def in_groups(items: Sequence[T], size: int = GROUP) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
