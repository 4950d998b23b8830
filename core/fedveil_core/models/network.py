"""A model with its task, exchanged as one flat vector."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fedveil_core.arrays import Floats, Ints
from fedveil_core.data.lazy import Inputs
from fedveil_core.data.rows import Rows, Task
from fedveil_core.errors import users_code
from fedveil_core.models.backward import gradients_of
from fedveil_core.models.batches import Batcher, losses_of, stretches
from fedveil_core.models.buffers import RunningBuffers
from fedveil_core.models.devices import seeded_torch
from fedveil_core.models.hooks import without_backward_hooks
from fedveil_core.models.traits import ModelTraits
from fedveil_core.planes.first_order import Term

_GROUPS, _GROUP_ROWS = 16, 8
"""Under a loss that couples rows, scores aim at so many groups, of at least so many rows."""


class Network(nn.Module):
    """The vector holds the predictor's trainable parameters, its `running` buffers, then any generator.

    Add an update to a vector with `moved`, and find one with `update`: buffers have units of their own.
    """

    def __init__(
        self, task: Task, predictor: nn.Module, generator: nn.Module | None, traits: ModelTraits | None = None
    ) -> None:
        super().__init__()
        self.task, self.traits = task, traits or ModelTraits()
        self.predictor = predictor
        self.generator = generator
        self.predictor_parameters = _trainable(predictor)
        self.generator_parameters = _trainable(generator) if generator is not None else []
        self.running = RunningBuffers(predictor, self.traits.running_buffers)
        trained = sum(parameter.numel() for parameter in self.predictor_parameters)
        self.predictor_size = trained + self.running.size
        self.buffer_place = slice(trained, self.predictor_size)
        self.tensor_sizes = [tensor.numel() for tensor in self._exchanged()]
        self.size = sum(self.tensor_sizes)
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.predictor_parameters[0].device

    def train(self, mode: bool = True, *, one_row: bool = False) -> Self:
        self.training = mode
        if mode:
            self.traits.train(self.predictor, one_row=one_row)
        else:
            self.traits.eval(self.predictor)
        return self

    def for_user(self) -> nn.Module:
        """The predictor as its own `eval()` leaves it, which may be with merged adapters."""
        self.train().predictor.eval()
        return self.predictor

    def tensor(self, array: Floats | Ints) -> Tensor:
        """Copy an array to the model's device, as float32 or int64."""
        dtype = torch.float32 if array.dtype.kind == "f" else torch.int64
        return torch.tensor(array, dtype=dtype, device=self.device)

    def inputs(self, x: Inputs) -> Tensor:
        """Copy rows to the model's device, in the type that the predictor takes."""
        return self.traits.inputs(x, self.device)

    def vector(self) -> Floats:
        vector = torch.empty(self.size, dtype=torch.float64, device="cpu")
        for part, tensor in zip(vector.split(self.tensor_sizes), self._exchanged(), strict=True):
            part.view(tensor.shape).copy_(tensor.detach())
        return vector.numpy()

    @torch.no_grad()
    def load_vector(self, vector: Floats) -> None:
        values, place, evaluating = self.tensor(vector), self.buffer_place, not self.training
        if evaluating:
            # Layers drop what they computed from the old weights when they return to training mode.
            self.train()
        self.running.load(values[place])
        for parameters, part in (
            (self.predictor_parameters, values[: place.start]),
            (self.generator_parameters, values[place.stop :]),
        ):
            for parameter, new in zip(parameters, part.split([p.numel() for p in parameters]), strict=True):
                parameter.copy_(new.view_as(parameter))
        if evaluating:
            self.eval()

    def moved(self, model: Floats, update: Floats) -> Floats:
        """The vector that `update` turns `model` into."""
        moved, place = model + update, self.buffer_place
        moved[place] = model[place] + update[place] * self.running.units(model[place])
        return moved

    def update(self, model: Floats, moved: Floats | None = None) -> Floats:
        """The update that turns the vector `model` into `moved`, or else into this network's own."""
        update, place = self.vector() if moved is None else moved.astype(float), self.buffer_place
        update -= model
        update[place] /= self.running.units(model[place])
        return update

    @property
    def batcher(self) -> Batcher:
        return Batcher(self.task.functions.collate, self.traits.dtype, self.device)

    @property
    def couples_rows(self) -> bool:
        """Whether only a whole batch has a loss, as in a Cox model."""
        return not (self.traits.per_row or self.task.functions.separable)

    def trial_rows(self, count: int) -> Rows:
        """A few rows to try the model on."""
        assert self.task.trial is not None
        return self.task.trial.take(slice(count))

    def batch(self, rows: Rows) -> Any:
        return self.batcher.batch(rows)

    def passes(self, rows: Rows) -> Iterator[slice]:
        """Stretches of the rows that are small enough for one pass."""
        return stretches(len(rows), max(self.task.batch_size, 2))

    def mean_loss(self, batch: Any, model: nn.Module | None = None) -> Tensor:
        """What local training descends. `model` stands in for the predictor."""
        return self.batch_outputs(batch, model).mean()

    def batch_outputs(self, batch: Any, model: nn.Module | None = None) -> Tensor:
        """All that fedveil reads of a model: a column with each row's loss, or with the batch's alone."""
        predictor = self.predictor if model is None else model
        return losses_of(self.task.functions, predictor, batch).reshape(-1, 1)

    def group_size(self, rows: int) -> int:
        """How many of so many `rows` share one output. Scores need many outputs, and a coupled loss rows."""
        if not self.couples_rows:
            return 1
        return max(2, min(self.task.batch_size, max(rows // _GROUPS, min(_GROUP_ROWS, rows // 4))))

    @torch.no_grad()
    def outputs(self, rows: Rows, group: int | None = None) -> Floats:
        """`batch_outputs` in evaluation mode, for each `group` of rows in turn."""
        self.eval()
        # A collator or a loss may draw masks or noise, and models are compared on the same.
        with seeded_torch(self.device, 0):
            parts = [self.batch_outputs(self.batch(rows.take(at))) for at in self._scored(rows, group)]
        return torch.cat(parts).cpu().double().numpy()

    def error_direction(self, outputs: Floats, rows: Rows) -> Floats:
        """The change of the `outputs` that lowers the loss fastest."""
        return -np.ones_like(outputs)

    def output_gradients(
        self, rows: Rows, weights: Sequence[Floats], group: int | None = None
    ) -> Iterator[Term]:
        """Terms that add up to the gradient of Σₖ ⟨w[k], outputs[k]⟩, for each w of `weights`."""
        self.train().eval()
        done = 0
        for at in self._scored(rows, group) if len(rows) else ():
            with self._differentiating(), seeded_torch(self.device, at.start):
                outputs = self.batch_outputs(self.batch(rows.take(at)))
            yield from self._terms(outputs, [each[done : done + len(outputs)] for each in weights])
            done += len(outputs)

    def loss(self, rows: Rows) -> float:
        """The mean over the `rows`, without any whose loss is undefined."""
        group = max(self.task.batch_size, 2) if self.couples_rows else 1
        losses = self.outputs(rows, group)[:, 0]
        sizes = np.array([at.stop - at.start for at in stretches(len(rows), group)])
        defined = ~np.isnan(losses)
        return float(np.average(losses[defined], weights=sizes[defined])) if defined.any() else math.nan

    def badness(self, rows: Rows) -> tuple[float, float]:
        """The mean loss, and the scale on which a change in it counts as large."""
        loss = self.loss(rows)
        return (loss, 2 * abs(loss)) if math.isfinite(loss) else (math.inf, 0)

    def _scored(self, rows: Rows, group: int | None) -> Iterator[slice]:
        if self.traits.per_row:
            return self.passes(rows)
        return stretches(len(rows), group or self.group_size(len(rows)))

    @contextmanager
    def _differentiating(self) -> Iterator[None]:
        with torch.enable_grad(), _backward_in_eval_mode(self), without_backward_hooks(self.modules()):
            yield

    def _terms(
        self, outputs: Tensor, weights: Sequence[Floats], *, of_generator: bool = False
    ) -> Iterator[Term]:
        parameters = self.generator_parameters if of_generator else self.predictor_parameters
        first = self.predictor_size if of_generator else 0
        ends = list(itertools.accumulate((each.numel() for each in parameters), initial=first))
        for place, each in enumerate(weights):
            # A readout may ignore these rows, and a model may use none of its trainable parameters.
            if not (outputs.requires_grad and each.any()):
                continue
            factors = self.tensor(each).view(outputs.shape).to(outputs.dtype)
            with users_code("the model's backward pass"):
                terms = gradients_of(outputs, parameters, factors, retain_graph=place < len(weights) - 1)
            for term, (start, stop) in zip(terms, itertools.pairwise(ends), strict=True):
                if term is not None:
                    yield place, slice(start, stop), term.to_dense().float().cpu().numpy().ravel()

    def _exchanged(self) -> list[Tensor]:
        return [*self.predictor_parameters, *self.running.tensors(), *self.generator_parameters]


def _backward_in_eval_mode(network: Network) -> AbstractContextManager[object]:
    """cuDNN's recurrent layers keep what a backward pass needs only in training mode."""
    recurrent = network.device.type == "cuda" and any(
        isinstance(each, nn.RNNBase) for each in network.modules()
    )
    return torch.backends.cudnn.flags(enabled=False) if recurrent else nullcontext()


def _trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]
