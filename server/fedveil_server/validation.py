"""The server's validation rows, and plaintext models evaluated on them."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fedveil_core.arrays import Floats, Ints
from fedveil_core.data.rows import Rows
from fedveil_core.errors import InputError
from fedveil_core.models import Network
from fedveil_core.planes.axes import Axes, LossAxes, RowAxes
from fedveil_core.planes.first_order import LinearForms, Term
from fedveil_core.planes.readouts import Outputs, Part, Readout
from fedveil_server.guards.buffers import BufferGuard

Train = Callable[[Floats, int], Floats]
"""Turns a model and a round's number into the update of a client that holds the validation rows."""

_WORST = 1e30


class Validation:
    """Judges models by each row's loss. Under a loss that couples rows, groups of them stand in for rows.

    `network` holds the initial model.
    """

    axes: Axes

    def __init__(self, network: Network, rows: Rows, train: Train | None = None) -> None:
        self._network, self._rows, self._train = network, rows, train
        self.has_generator = network.generator is not None
        self.predictor_size = network.predictor_size
        self.buffer_place, self.moved = network.buffer_place, network.moved
        self.buffer_guard = BufferGuard(network, rows)
        if len(rows):
            self._choose_axes()

    def _choose_axes(self) -> None:
        count = len(self._rows)
        size = self._network.group_size(count)
        # The rows may be sorted, as by survival time, and a group must not be.
        order = np.random.default_rng(0).permutation(count)
        self._groups = order[: count - count % size].reshape(-1, size)
        initial = self._losses()[:, 0]
        # A sequence without a label, or a group without an event, has no loss.
        if not (defined := np.isfinite(initial)).any():
            raise InputError(
                "the initial model's loss is NaN or infinite on every validation row. Check the loss and "
                "the rows."
            )
        self._groups, self.axes = self._groups[defined], LossAxes(initial[defined])

    @property
    def covers_all(self) -> bool:
        """False if the rows lack a class. Its holder then pulls against all others, and cannot help here."""
        return True

    @property
    def has_rare_kind(self) -> bool:
        return False

    @property
    def row_axes(self) -> RowAxes:
        raise InputError('only classification has exact planes. Set planes.evaluation = "first-order".')

    def outputs(self, model: Floats) -> Outputs:
        """Run a plaintext model, given as a vector, on the validation rows."""
        self._network.load_vector(model)
        return Outputs(self._losses())

    def error(self, outputs: Outputs) -> float:
        """How badly a model does on the rows. One that overflows gets the worst score."""
        return float(outputs.values.mean()) if outputs.are_finite() else _WORST

    def correction(self, outputs: Outputs) -> Readout:
        """For each row, how far a model's loss is under that of the one with these `outputs`."""
        # The loss may have any unit, and a rule's floor for noise has none.
        unit = float(outputs.values.std() or np.abs(outputs.values).mean()) or 1.0
        return Readout.change("predictor", np.full(outputs.values.shape, -1 / unit), outputs)

    def generator_progress(self) -> list[Readout]:
        """If there is a generator, a readout of how far its counterfactuals go."""
        return []

    def warnings(self) -> list[str]:
        """Why these rows may be too few to judge a client by."""
        return []

    def own_update(self, model: Floats, round_number: int) -> Floats:
        """Train a plaintext model on the validation rows as a client would, without differential privacy."""
        assert self._train is not None
        return self._train(model, round_number)

    def after(self, model: Floats, step: Floats) -> tuple[Floats, list[str]]:
        """The global model after `step`, with buffers that can be trusted, and any warnings about them."""
        return self.buffer_guard.checked(model, self.moved(model, step))

    def linearise(self, model: Floats, forms: LinearForms) -> Iterator[tuple[int, Floats]]:
        """The position and vector of each of the `forms`, to first order around `model`."""
        self._network.load_vector(model)
        return forms.vectors(self._gradients, self._network.size)

    def _gradients(self, part: Part, rows: Ints, weights: Sequence[Floats]) -> Iterator[Term]:
        groups = self._groups[rows]
        return self._network.output_gradients(self._rows.take(groups.ravel()), weights, groups.shape[1])

    def _losses(self) -> Floats:
        return self._network.outputs(self._rows.take(self._groups.ravel()), self._groups.shape[1])
