"""The server's work in SEAL, as jobs from bytes to bytes that any process with the public keys can do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from fedveil_core.arrays import Floats
from fedveil_core.planes.readouts import Part, Readout
from fedveil_crypto.circuits.quadratic import QuadraticCircuit
from fedveil_crypto.circuits.reencryption import Reencrypted
from fedveil_crypto.circuits.shuffling import Blinding, shuffled
from fedveil_crypto.ckks.packing import Layout
from fedveil_crypto.ckks.parameters import KeyPlan
from fedveil_crypto.ckks.scheme import Ckks, PublicKeys

T = TypeVar("T")


@dataclass(frozen=True)
class EvaluatorSetup:
    """What stays the same over a run, which has a random `name`.

    For exact planes, `layout` has the model's slots, and `inputs` the validation rows.
    """

    name: bytes
    plan: KeyPlan
    layout: Layout | None
    inputs: dict[Part, Floats]


class Evaluator:
    """Each job runs one circuit, whose own docstring has the details, and returns ciphertexts."""

    def __init__(self, setup: EvaluatorSetup) -> None:
        self.setup, self.round = setup, b""
        self.ckks = Ckks(setup.plan)
        if setup.layout is not None:
            self._quadratic = QuadraticCircuit(self.ckks, setup.plan, setup.layout, setup.inputs)

    def begin(self, identity: bytes, keys: PublicKeys) -> None:
        self.ckks.adopt(keys)
        self.round = identity
        if self.setup.layout is not None:
            self._quadratic.cache.new_round()

    def plane_rows(self, upload: Reencrypted, model: Floats, readouts: Sequence[Readout]) -> list[bytes]:
        """Run `model` + the update on the validation rows. The key holder can read each row's readouts."""
        return self._quadratic.mask_rows(self._quadratic.with_global(upload, model), readouts)

    def plane_sums(
        self, upload: Reencrypted, model: Floats, readouts: Sequence[Readout], squared: int
    ) -> tuple[list[bytes], list[bytes]]:
        """The same, but it can read only each readout's sum, and the last `squared` sums of squares."""
        return self._quadratic.mask_sums(self._quadratic.with_global(upload, model), readouts, squared)

    def shuffled(self, members: Sequence[Reencrypted], typical: float) -> tuple[list[bytes], Blinding]:
        return shuffled(self.ckks, members, typical)


_evaluator: Evaluator | None = None


def evaluate(
    setup: EvaluatorSetup, identity: bytes, keys: PublicKeys, job: Callable[..., T], *rest: Any
) -> T:
    """Run a method of `Evaluator` under the `keys` of the round with this `identity`.

    The process keeps its evaluator, and with it the validation rows that it has encoded.
    """
    global _evaluator
    if _evaluator is None or _evaluator.setup.name != setup.name:
        _evaluator = Evaluator(setup)
    if _evaluator.round != identity:
        _evaluator.begin(identity, keys)
    return job(_evaluator, *rest)


def forget_evaluator() -> None:
    global _evaluator
    _evaluator = None
