"""A random quadratic predictor and its rows: what both sides of `encrypted-eval` evaluate."""

from dataclasses import dataclass

import numpy as np

from fedveil_core.arrays import Floats


@dataclass(frozen=True)
class Problem:
    x: Floats
    w1: Floats
    b1: Floats
    w2: Floats
    b2: Floats

    @classmethod
    def random(cls, rows: int, inputs: int, hidden: int, classes: int) -> "Problem":
        random = np.random.default_rng(0)
        shapes = (hidden, inputs), (hidden,), (classes, hidden), (classes,)
        return cls(
            random.normal(size=(rows, inputs)).clip(-3, 3), *(random.normal(0, 0.15, s) for s in shapes)
        )

    def logits(self) -> Floats:
        z = self.x @ self.w1.T + self.b1
        return (z + z * z / 4) @ self.w2.T + self.b2
