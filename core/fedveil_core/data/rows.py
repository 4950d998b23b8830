"""Labelled rows, as models see them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedveil_core.arrays import Ints
from fedveil_core.data.lazy import Inputs

INPUT_LIMIT = 3.0
"""Standardised features are clipped to ± this, which bounds what a polynomial model computes."""


@dataclass(frozen=True)
class Rows:
    """Inputs `x` of shape (n, *input_shape), and int64 class indices `y`. `np.asarray(x)` is an array."""

    x: Inputs
    y: Ints

    def __len__(self) -> int:
        return len(self.y)

    @classmethod
    def none(cls, task: "Task") -> "Rows":
        return cls(np.zeros((0, *task.input_shape), np.float32), np.zeros(0, np.int64))

    def take(self, indices: Ints) -> "Rows":
        return Rows(self.x[indices], self.y[indices])


@dataclass(frozen=True)
class Task:
    """The public shape of a learning problem.

    Attributes:
        dtype: torch's name for the type of inputs that reach the model as given, such as "int64". It is None
            for features that fedveil encoded. Arrays hold bfloat16, which NumPy lacks, as float32.
        examples: A few validation rows, which only a simulation may show to every party.
    """

    input_shape: tuple[int, ...]
    classes: int
    dtype: str | None = None
    examples: NDArray[Any] | None = field(default=None, compare=False, repr=False)

    @property
    def is_continuous(self) -> bool:
        """Whether a row can be moved by a little, as token ids cannot."""
        return self.dtype is None or "float" in self.dtype

    @property
    def channel_axis(self) -> int | None:
        """The axis of `input_shape` that holds an image's colours; None unless rows have three axes."""
        shape = self.input_shape
        if len(shape) != 3:
            return None
        return 2 if shape[2] in (1, 3, 4) and shape[0] not in (1, 3, 4) else 0

    def trial_rows(self, count: int) -> NDArray[Any]:
        """Rows that are nobody's secret, to try a model on."""
        if self.examples is not None:
            return self.examples[np.arange(count) % len(self.examples)]
        # Zeros and ones are valid as features, pixels, token ids and masks alike.
        rows = np.random.default_rng(0).integers(2, size=(count, *self.input_shape))
        rows.reshape(count, -1)[:, 0] = 1
        return rows.astype(np.float32) if self.is_continuous else rows
