"""The one way out of the key holder: within a quota, with noise and rounding, and written to the ledger."""

from collections import Counter
from pathlib import Path

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_core.storage.files import append_record
from fedveil_crypto.ckks.scheme import Values
from fedveil_crypto.randomness import SecureRandom
from fedveil_proto.transport.errors import Code, Refused

LEDGER_FORMAT = 1
ATTEMPTS_PER_ROUND = 5

VALUE_GRID = 2.0**-19
"""For coordinates of an aggregate and for plane numbers."""
RELATIVE_GRID = 2.0**-24
"""For norms and distances, which span many orders of magnitude."""


def coarsen(values: Floats, grid: Floats | float) -> Floats:
    """Add Gaussian noise of one grid step, and round to the grid.

    An exact decryption shows the encryption error, from which the key follows (Li and Micciancio, 2021).
    This mitigates that, and proves nothing.
    """
    return np.round(values / grid + SecureRandom().normal(*values.shape)) * grid


def slot_noise(slots: int) -> Values:
    """The same noise for a sum that stays masked, and so cannot be rounded. It covers both parts of slots."""
    return VALUE_GRID * SecureRandom().normal(2 * slots).view(complex)


def relative_grid(values: Floats) -> Floats:
    return RELATIVE_GRID * 2.0 ** np.ceil(np.log2(np.maximum(np.abs(values), 1e-12)))


class DisclosureLog:
    def __init__(self, ledger: Path | None) -> None:
        self._ledger = ledger
        self.round = 0
        self._attempts = 0
        self._used: Counter[tuple[str, str | None]] = Counter()

    def begin(self, round_number: int) -> None:
        """Start a round with fresh quotas. One that broke off may be repeated, a few times."""
        attempts = self._attempts + 1 if round_number == self.round else 1
        if round_number < max(self.round, 1) or attempts > ATTEMPTS_PER_ROUND:
            raise Refused(Code.FAILED_PRECONDITION, f"round {round_number} is over, or was begun too often")
        self.round, self._attempts = round_number, attempts
        self._used.clear()

    def spend(self, kind: str, amount: int, quota: int, client: str | None = None) -> None:
        """Count before decrypting, so that a request that fails half-way is not free."""
        if self._used[kind, client] + amount > quota:
            raise Refused(Code.PERMISSION_DENIED, f"this round's quota for {kind} is spent")
        self._used[kind, client] += amount

    def release(
        self, kind: str, values: Floats, grid: Floats | float, *, seen: int, client: str | None = None
    ) -> Floats:
        """`seen` is how many numbers the key holder itself learned, apart from masked slots."""
        self.record(kind, released=values.size, seen=seen, client=client)
        return coarsen(values, grid)

    def record(self, kind: str, *, released: int, seen: int, client: str | None = None) -> None:
        if self._ledger is not None:
            entry = {"format": LEDGER_FORMAT, "round": self.round, "attempt": self._attempts, "kind": kind}
            append_record(
                self._ledger, {**entry, "client": client, "numbers": {"keyholder": seen, "server": released}}
            )
