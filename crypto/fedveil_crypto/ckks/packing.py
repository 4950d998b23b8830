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
    """Of a vector of `size` parameters.

    A model that is evaluated exactly has real slots, in the blocks of its `networks`. Any other lies in
    order, and if it needs more than one ciphertext it is `paired`: it has parameters in the imaginary parts
    too, which halves its upload.
    """

    slots: int
    size: int
    paired: bool = False
    networks: dict[Part, Blocks] = field(default_factory=dict)

    @classmethod
    def flat(cls, slots: int, size: int) -> "Layout":
        return cls(slots, size, paired=size > slots)

    @classmethod
    def quadratic(
        cls, plan: KeyPlan, features: int, hidden: int, classes: int, *, generator: bool
    ) -> "Layout":
        networks: dict[Part, Blocks] = {"predictor": Blocks(0, features, hidden, classes, plan.width)}
        if generator:
            start = networks["predictor"].bias.stop
            networks["generator"] = Blocks(start, features + classes, hidden, features, plan.width)
        size = sum(len(network.positions()) for network in networks.values())
        return cls(plan.parameters.slots, size, networks=networks)

    @cached_property
    def positions(self) -> Ints | slice:
        """Where the parameters lie among the `per_chunk` numbers of each ciphertext in turn."""
        if not self.networks:
            return slice(self.size)
        return np.concatenate([network.positions() for network in self.networks.values()])

    @cached_property
    def chunks(self) -> int:
        """Ciphertexts in one upload."""
        numbers = self.size if isinstance(self.positions, slice) else int(self.positions.max()) + 1
        return math.ceil(numbers / self.per_chunk)

    @property
    def per_chunk(self) -> int:
        """Numbers that one ciphertext holds."""
        return self.slots * (1 + self.paired)

    def pack(self, vector: Floats) -> Values:
        """Return complex (chunks, slots), with zeros as padding."""
        numbers = np.zeros((self.chunks, self.per_chunk))
        numbers.ravel()[self.positions] = vector
        return numbers.view(complex) if self.paired else numbers.astype(complex)

    def unpack(self, opened: Floats) -> Floats:
        """Take the parameters from (chunks, per_chunk) numbers, in the order of the slots and their parts."""
        return opened.ravel()[self.positions]

    def spans(self, most_chunks: int) -> list["Span"]:
        """Cut the upload into stretches of about equal length. Only a paired one is ever cut."""
        if not self.paired:
            return [Span(slice(0, self.chunks), slice(0, self.size), self.size, self)]
        length = math.ceil(self.chunks / math.ceil(self.chunks / most_chunks))
        spans = []
        for first in range(0, self.chunks, length):
            start, stop = first * self.per_chunk, min((first + length) * self.per_chunk, self.size)
            layout = Layout(self.slots, stop - start, paired=True)
            spans.append(Span(slice(first, first + layout.chunks), slice(start, stop), self.size, layout))
        return spans


@dataclass(frozen=True)
class Span:
    """Consecutive `chunks` of an upload. They hold these `parameters` out of `total`, in this `layout`."""

    chunks: slice
    parameters: slice
    total: int
    layout: Layout

    @property
    def is_first(self) -> bool:
        return bool(self.chunks.start == 0)


def plan_layout(plan: KeyPlan, task: Task, size: int, *, hidden: int, generator: bool) -> Layout:
    """The layout for `size` parameters. `hidden` and `generator` matter only if the model is evaluated."""
    if plan.disclosure is None:
        return Layout.flat(plan.parameters.slots, size)
    return Layout.quadratic(plan, math.prod(task.input_shape), hidden, task.classes, generator=generator)
