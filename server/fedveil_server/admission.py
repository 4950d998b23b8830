"""What a client handed in, why it may be dropped, and the checks that need no cryptography."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fedveil_core.config import Config
from fedveil_core.costs import Costs
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.arrays import unpack_floats
from fedveil_proto.transport.errors import Code, Refused
from fedveil_server.backends.plain import PlainCohort
from fedveil_server.cohort import OpenableCohort, RoundContext

ENVELOPE_BYTES = 4096
STRIKES = 3
"""A client is evicted once it has left this many challenges unanswered, in the whole run.

It sees a challenge before it answers, so a forger could otherwise keep silent until one suits it."""


@dataclass(frozen=True)
class Submission:
    """An upload as received, not yet admitted, with the challenge and the client's answer."""

    upload: pb.Upload
    seed: bytes = b""
    projections: Sequence[float] = ()
    unusable: str = ""

    @property
    def has_update(self) -> bool:
        return not (self.unusable or self.upload.declined)


@dataclass(frozen=True)
class Drop:
    """A bad update is left out whole, never given a small weight."""

    check: str
    reason: str
    evicts: bool = False


OUT_OF_RANGE = Drop("norm", "the update is NaN, infinite or far over the limit")
STRUCK_OUT = Drop("challenge", f"it left {STRIKES} challenges unanswered", evicts=True)


@dataclass(frozen=True)
class BackendCosts:
    """One round's costs outside the server's own process."""

    keyholder: Costs | None = None
    bytes: dict[str, int] = field(default_factory=dict)
    key_bytes: int = 0
    worker_memory: int = 0


class Backend(ABC):
    """Turns submissions into a cohort, in the clear or under encryption."""

    upload_limit: int

    def begin(self, round_number: int) -> pb.SignedKey | None:
        """Return the key under which this round's updates must be encrypted."""
        return None

    def check_model(self, context: RoundContext) -> None:  # noqa: B027 - in the clear any model can be evaluated
        """Raise if no update of this model could be admitted, before any client pays for one."""

    @abstractmethod
    def admit(
        self, submissions: Mapping[str, Submission], context: RoundContext | None
    ) -> tuple[OpenableCohort | None, dict[str, Drop]]: ...

    def end(self) -> BackendCosts:
        return BackendCosts()

    def finish(self) -> None:  # noqa: B027 - in the clear there is nobody to tell
        """The last round is over."""

    def close(self) -> None:  # noqa: B027 - nor anything to free
        """Free processes and memory."""


class PlainBackend(Backend):
    def __init__(self, config: Config, size: int) -> None:
        self._size, self._max_norm = size, config.aggregation.max_norm
        self.upload_limit = 4 * size + ENVELOPE_BYTES

    def admit(
        self, submissions: Mapping[str, Submission], context: RoundContext | None
    ) -> tuple[OpenableCohort | None, dict[str, Drop]]:
        updates, drops = {}, {}
        for name, submission in submissions.items():
            try:
                update = unpack_floats(submission.upload.plaintext, self._size, "<f4")
            except Refused as refusal:
                drops[name] = (
                    OUT_OF_RANGE if refusal.code == Code.OUT_OF_RANGE else Drop("form", refusal.text)
                )
                continue
            if drop := check_norm(float(np.linalg.norm(update)), self._max_norm):
                drops[name] = drop
            else:
                updates[name] = update
        if not updates:
            return None, drops
        samples = [submissions[name].upload.samples for name in updates]
        return PlainCohort(list(updates), samples, np.array(list(updates.values())), context), drops


def check_norm(norm: float, cap: float) -> Drop | None:
    return None if 0 <= norm <= cap else Drop("norm", f"the norm {norm:.4g} is over the limit of {cap:.4g}")


def check_samples(claimed: int, earlier: int | None, cap: int) -> Drop | None:
    """Nobody can verify a count, but an impossible one or a changed one is false."""
    if not 1 <= claimed <= cap:
        return Drop("samples", f"it claims {claimed} rows, outside 1 to {cap}")
    if earlier not in (None, claimed):
        return Drop("samples", f"it claims {claimed} rows, and claimed {earlier} before")
    return None
