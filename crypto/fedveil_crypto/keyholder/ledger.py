"""A holder's durable record of what it has released, which outlives its keys and its process."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fedveil_core.errors import InputError
from fedveil_core.privacy import PrivacyPlan
from fedveil_core.storage.ledgers import RESTORE, read_ledger, write_ledger

FORMAT = 1
_TERMS = "mechanism", "sample_rate", "decay", "rounds"


class ReleaseLedger:
    """Rounds only go up, whichever run the server names. With no `path`, nothing is stored.

    So a client's releases are in distinct rounds, and their number alone keeps it within the `plan`, which
    has priced that many of the least noisy rounds.
    """

    def __init__(self, path: Path | None, plan: PrivacyPlan | None) -> None:
        self._path, self._plan = path, plan
        self._terms, self._sigma = plan and {key: getattr(plan, key) for key in _TERMS}, plan and plan.sigma
        self.round = 0
        """The last one in which anything was released."""
        self.releases: Counter[str] = Counter()
        if path is not None and os.path.lexists(path):
            stored = read_ledger(path, FORMAT)
            self.round, self.releases = stored["round"], Counter(stored["releases"])
            # Another version of the accountant may have calibrated a slightly different σ for the same ε.
            if stored["terms"] != self._terms or (
                plan and not plan.holds_at(scale=stored["sigma"] / plan.sigma)
            ):
                raise InputError(
                    f"the privacy ledger {path} was kept with other settings under [dp]. Go on with the "
                    f"settings that it was started with. {RESTORE}"
                )
            self._sigma = plan and min(plan.sigma, stored["sigma"])

    def covers(self, client: str) -> bool:
        return self._plan is None or self.releases[client] < self._plan.releases

    def charge(self, round_number: int, clients: Sequence[str]) -> None:
        """Return once the round is on disk."""
        releases = self.releases + Counter(clients)
        if self._path is not None:
            content = {"format": FORMAT, "terms": self._terms, "sigma": self._sigma}
            write_ledger(self._path, content | {"round": round_number, "releases": releases})
        self.round, self.releases = round_number, releases
