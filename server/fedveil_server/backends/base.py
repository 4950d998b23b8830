"""What the round loop asks of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from fedveil_core.costs import Costs
from fedveil_proto import fedveil_pb2 as pb
from fedveil_server.admission import Drop, Submission
from fedveil_server.cohort import OpenableCohort, RoundContext

ENVELOPE_BYTES = 4096
"""What an upload may take beyond the update itself."""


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
    """In bytes."""

    def begin(self, round_number: int) -> pb.SignedKey | None:
        """Return the key under which this round's updates must be encrypted."""
        return None

    def check_model(self, context: RoundContext) -> None:  # noqa: B027 - in the clear any model will do
        """Raise if no update of this model could be admitted, before any client pays for one."""

    @abstractmethod
    def admit(
        self, submissions: Mapping[str, Submission], context: RoundContext | None
    ) -> tuple[OpenableCohort | None, dict[str, Drop]]:
        """Return the cohort of the sound updates, if there is one, and why each other client is dropped."""

    def end(self) -> BackendCosts:
        """The round is over."""
        return BackendCosts()

    def finish(self) -> None:  # noqa: B027 - in the clear there is nobody to tell
        """The last round is over."""

    def close(self) -> None:  # noqa: B027 - nor anything to free
        """Free processes and memory."""
