"""The one way out of the key holder: with noise and rounding, and entered in the disclosure log."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_core.storage.files import append_record
from fedveil_crypto.ckks.scheme import Values
from fedveil_crypto.randomness import SecureRandom

FORMAT = 1

Grid = Floats | float
VALUE_GRID = 2.0**-19
"""For coordinates of an aggregate and for plane numbers."""
RELATIVE_GRID = 2.0**-24
"""For norms and distances, which span many orders of magnitude."""


def add_noise_and_round(values: Floats, grid: Grid) -> Floats:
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


@dataclass(frozen=True)
class DisclosureLog:
    """The log of one attempt at a round. With no `path`, nothing is written."""

    path: Path | None
    round: int = 0
    attempt: int = 0

    def release(
        self, kind: str, values: Floats, client: str | None, seen: int | None = None, grid: Grid = VALUE_GRID
    ) -> Floats:
        """Log `values`, and return them noised and rounded. By default they are all that was `seen`."""
        self.record(kind, released=values.size, seen=values.size if seen is None else seen, client=client)
        return add_noise_and_round(values, grid)

    def record(self, kind: str, *, released: int, seen: int, client: str | None = None) -> None:
        """The server gets `released` numbers; the key holder has learned `seen`, apart from masked slots."""
        if self.path is not None:
            entry = {"format": FORMAT, "round": self.round, "attempt": self.attempt, "kind": kind}
            numbers = {"keyholder": seen, "server": released}
            append_record(self.path, {**entry, "client": client, "numbers": numbers})
