"""Reads the calls to and from the server, as the server can: without a secret key."""

import itertools
from collections import defaultdict
from collections.abc import Container, Iterator

import numpy as np

from fedveil_bench.audit.views import Admission, Mixture, RuleInputs
from fedveil_core.arrays import Floats
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.arrays import unpack_floats
from fedveil_proto.transport.service import Peer
from fedveil_server.backends.ckks.cohort import DISTANCE_GROUP


class ServerInbox:
    def __init__(self) -> None:
        self.round = 0
        self.models: dict[int, Floats] = {}
        self.samples: dict[str, int] = {}
        self._plaintexts: dict[tuple[int, str], bytes] = {}
        self._seeds: dict[tuple[int, str], bytes] = {}
        self._projections: dict[tuple[int, str], Floats] = {}
        self._norms: dict[tuple[int, str], float] = {}
        self._planes: dict[tuple[int, str], Floats] = {}
        self._distances: dict[tuple[int, str], list[float]] = defaultdict(list)

    def read(self, caller: Peer, method: str, request: bytes, reply: bytes) -> None:
        if method == "NextTask":
            task = pb.Task.FromString(reply)
            if task.kind == pb.Task.TRAIN:
                self.round, self.models[task.round] = task.round, _singles(task.model)
        elif method == "Submit":
            upload = pb.Upload.FromString(request)
            self.samples[caller.name] = upload.samples
            self._seeds[self.round, caller.name] = pb.Challenge.FromString(reply).seed
            if upload.plaintext:
                self._plaintexts[self.round, caller.name] = upload.plaintext
        elif method == "Respond":
            self._projections[self.round, caller.name] = np.array(pb.Answer.FromString(request).projections)
        elif method == "Admit":
            verdict = pb.Verdict.FromString(reply)
            if not verdict.failed:
                self._norms[self.round, pb.Probes.FromString(request).client] = verdict.norm
        elif method in ("ReadRows", "ReadSums"):
            asked = pb.RowValues if method == "ReadRows" else pb.Sums
            self._planes[self.round, asked.FromString(request).client] = _numbers(reply)
        elif method in ("ReadDistances", "CompareRows"):
            self._distances[self.round, method].extend(_numbers(reply))

    def rule_inputs(self, number: int, admitted: Container[str]) -> RuleInputs:
        """A cohort lists its clients in the order in which they were admitted."""
        clients = [name for at, name in self._norms if at == number and name in admitted]
        planes = [self._planes[number, name] for name in clients if (number, name) in self._planes]
        return RuleInputs(
            clients,
            np.array(planes) if planes else None,
            _matrix(self._distances[number, "ReadDistances"], len(clients), DISTANCE_GROUP),
            _matrix(self._distances[number, "CompareRows"], len(clients), len(clients)),
        )

    def admissions(self) -> dict[tuple[int, str], Admission]:
        return {
            at: Admission(norm, self._seeds[at], self._projections[at]) for at, norm in self._norms.items()
        }

    def plaintext_updates(self) -> Iterator[Mixture]:
        for (number, name), content in self._plaintexts.items():
            yield Mixture(number, self.models[number], _singles(content), {name: 1.0}, {name: 1.0}, 1)


def _singles(content: bytes) -> Floats:
    return unpack_floats(content, len(content) // 4, "<f4")


def _numbers(reply: bytes) -> Floats:
    content = pb.Numbers.FromString(reply).values
    return unpack_floats(content, len(content) // 8)


def _matrix(values: list[float], size: int, group: int) -> Floats | None:
    """Arrange one value for each pair. They come for one pair of groups of `group` clients at a time."""
    if not values:
        return None
    pairs = sorted(itertools.combinations(range(size), 2), key=lambda p: (p[0] // group, p[1] // group))
    matrix = np.zeros((size, size))
    for (first, second), value in zip(pairs, values, strict=True):
        matrix[first, second] = matrix[second, first] = max(value, 0.0)
    return matrix
