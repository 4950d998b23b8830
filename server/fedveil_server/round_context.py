"""What the server knows of a round before any update arrives."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_core.config.needs import Needs
from fedveil_core.planes.readouts import Outputs
from fedveil_core.seeds import seeded

if TYPE_CHECKING:
    from fedveil_server.validation import Validation


@dataclass(frozen=True)
class RoundContext:
    """The plaintext side of a round: the global model and the rows on which models are judged."""

    model: Floats
    validation: "Validation"
    disclosure: str = "rows"
    sketch_seed: int | None = None
    """Draws the sketches of first-order evaluation. With None, models are evaluated exactly."""
    round: int = 1
    secret: int = 0
    """Draws what no client may foresee. A deployed server takes it from the operating system."""
    velocity: Floats | None = None
    """The decaying sum of the rule's steps. It is in the updates' units, whatever the server's optimiser."""
    course: Floats | None = None
    """What the rule's `course_after` gave for the latest step."""
    preview: Callable[[Floats], Floats] = np.asarray
    """Turns a step of the rule into the change that the server's optimiser would make of it."""
    signed: bytes | None = None
    """Inside Flower, the hash of all that the clients were sent, which they sign in place of the model's."""

    @classmethod
    def of_round(
        cls,
        model: Floats,
        round_number: int,
        *,
        validation: "Validation",
        needs: Needs,
        seed: int,
        secret: int | None = None,
    ) -> "RoundContext":
        """The sketches follow from the run's `seed`, so an encrypted run and its twin draw the same.

        For the same reason, a simulation gives no `secret`, and the seed stands in for it.
        """
        sketch_seed = (
            int(seeded(seed, "sketches", round_number).integers(2**63)) if needs.first_order else None
        )
        secret = seed if secret is None else secret
        return cls(model, validation, needs.disclosure, sketch_seed, round_number, secret)

    @property
    def first_order(self) -> bool:
        return self.sketch_seed is not None

    @cached_property
    def outputs(self) -> Outputs:
        """The global model on the validation rows."""
        return self.validation.outputs(self.model)
