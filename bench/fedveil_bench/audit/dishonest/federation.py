"""Honest clients and real key holders in this process, and a server that asks them what it likes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from fedveil_bench.bare_round import BareRound
from fedveil_core.arrays import Floats
from fedveil_core.config import Config
from fedveil_core.costs import CostMeter
from fedveil_core.errors import FedveilError
from fedveil_crypto.keyholder.attempt import Attempt
from fedveil_server.admission import Submission
from fedveil_server.backends.encrypted.cohort import EncryptedCohort
from fedveil_server.backends.encrypted.holders import Holders

Train = Callable[[str, int], Floats]
"""Gives a client's update in a round. Every round has the same global model."""


class Federation(BareRound):
    """The first `colluders` key holders answer anything, and add no noise.

    Where another holder refuses, the server notes why in `refusals`, and adds up the shares that it has.
    `calls` has the last request and reply of each method of the holders.
    """

    def __init__(self, config: Config, size: int, train: Train, colluders: int = 0) -> None:
        self.calls: dict[str, tuple[bytes, ...]] = {}
        super().__init__(config, size, lambda _, method, *call: self.calls.update({method: call}))
        self.train, self._colluders, self.round = train, colluders, 0
        self.backend.holders = holders = _LenientHolders(self.holders._links, CostMeter())
        self.refusals = holders.refusals = []

    @property
    def colluding(self) -> list[Attempt]:
        """The colluders' secrets in this round."""
        holders = list(self.keyholders.values())[: self._colluders]
        return [each.attempt for each in holders if each.attempt is not None]

    def play(
        self, send: Callable[[str], Submission] | None = None, *, again: bool = False
    ) -> EncryptedCohort:
        """The next round up to admission, or the last one `again`.

        `send` gives what the server passes off as a client's upload, in place of its `honest_upload`.
        """
        self.round += not again
        self.begin(self.round)
        for attempt in self.colluding:
            vars(attempt._policy).update(
                allow_sum=lambda *_, **__: 0.0, allow_products=lambda names, *_, **__: np.zeros(len(names))
            )
        cohort, drops = self.admit({name: (send or self.honest_upload)(name) for name in self.names})
        assert isinstance(cohort, EncryptedCohort)
        self.refusals += [f"an upload is dropped: {drop.reason}" for drop in drops.values()]
        # The server skips its own check of cover.
        cohort.min_cohort = 1
        return cohort

    def honest_upload(self, name: str) -> Submission:
        return self.upload(name, self.train(name, self.round))


class _LenientHolders(Holders):
    """Takes zeros for the share of a holder that refuses."""

    refusals: list[str]

    def shares(
        self, method: str, request: Message, dtype: str, *shape: int, first: Message | None = None
    ) -> list[NDArray[Any]]:
        everyone, shares = self.announcements, []
        for place, name in enumerate(everyone):
            self.announcements = {name: everyone[name]}
            try:
                shares += super().shares(method, request, dtype, *shape, first=None if place else first)
            except FedveilError as refusal:
                self.refusals.append(str(refusal).rstrip("."))
                shares.append(np.zeros(shape, dtype))
        self.announcements = everyone
        return shares
