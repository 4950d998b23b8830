"""Where each parameter lies in the slots of an upload. Each has one place, so there is one encoding."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fedveil_core.arrays import Floats, Ints
from fedveil_core.data.rows import Task
from fedveil_core.planes.readouts import Part
from fedveil_crypto.ckks.parameters import KeyPlan
from fedveil_crypto.ckks.scheme import Values


@dataclass(frozen=True)
class Blocks:
    """Where one quadratic network lies, in blocks of one slot for each hidden unit.

    Hidden units come in slabs as wide as a block. A slab has a block for each input and one for the first
    bias, then a block for each output. The second bias follows the last slab.
    """

    start: int
    inputs: int
    hidden: int
    outputs: int
    width: int

    @property
    def slabs(self) -> int:
        return math.ceil(self.hidden / self.width)

    def first(self, slab: int) -> range:
        start = self.start + slab * (self.inputs + 1 + self.outputs)
        return range(start, start + self.inputs + 1)

    def second(self, slab: int) -> range:
        return range(self.first(slab).stop, self.first(slab).stop + self.outputs)

    @property
    def bias(self) -> range:
        start = self.first(self.slabs).start
        return range(start, start + math.ceil(self.outputs / self.width))

    def positions(self) -> Ints:
        """The slot of each parameter, in torch's order: each layer's weight, then its bias."""
        slab, lane = np.divmod(np.arange(self.hidden), self.width)
        unit = (self.start + slab * (self.inputs + 1 + self.outputs)) * self.width + lane
        blocks = np.arange(self.inputs + 1 + self.outputs)[:, None] * self.width + unit
        bias = self.bias.start * self.width + np.arange(self.outputs)
        return np.concatenate([blocks[: self.inputs].T.ravel(), blocks[self.inputs :].ravel(), bias])


@dataclass(frozen=True)
class Layout:
    """`positions` count the real and the imaginary part of each slot in turn.

    A model that is evaluated has real slots. Any other that needs more than one ciphertext is `paired`:
    it has parameters in the imaginary parts too, which halves its upload.
    """

    slots: int
    positions: Ints
    paired: bool = False
    networks: dict[Part, Blocks] = field(default_factory=dict)

    @classmethod
    def flat(cls, slots: int, size: int) -> "Layout":
        return cls(slots, np.arange(size), paired=True) if size > slots else cls(slots, 2 * np.arange(size))

    @classmethod
    def quadratic(
        cls, plan: KeyPlan, features: int, hidden: int, classes: int, *, generator: bool
    ) -> "Layout":
        networks: dict[Part, Blocks] = {"predictor": Blocks(0, features, hidden, classes, plan.width)}
        if generator:
            start = networks["predictor"].bias.stop
            networks["generator"] = Blocks(start, features + classes, hidden, features, plan.width)
        positions = np.concatenate([network.positions() for network in networks.values()])
        return cls(plan.parameters.slots, 2 * positions, networks=networks)

    @cached_property
    def chunks(self) -> int:
        """Ciphertexts in one upload."""
        return int(self.positions.max()) // (2 * self.slots) + 1

    @property
    def per_chunk(self) -> int:
        """Numbers that one ciphertext holds."""
        return self.slots * (1 + self.paired)

    def pack(self, vector: Floats) -> Values:
        """Return complex (chunks, slots), with zeros as padding."""
        packed = np.zeros(2 * self.chunks * self.slots)
        packed[self.positions] = vector
        return packed.view(complex).reshape(-1, self.slots)

    def unpack(self, opened: Floats) -> Floats:
        """Take the parameters from (chunks, per_chunk) numbers, in the order of the slots and their parts."""
        return opened.ravel()[self.positions if self.paired else self.positions // 2]


def plan_layout(plan: KeyPlan, task: Task, size: int, *, hidden: int, generator: bool) -> Layout:
    """The layout for `size` parameters. `hidden` and `generator` matter only if the model is evaluated."""
    if plan.disclosure is None:
        return Layout.flat(plan.parameters.slots, size)
    return Layout.quadratic(plan, math.prod(task.input_shape), hidden, task.classes, generator=generator)
