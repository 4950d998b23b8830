"""A predictor and its optional counterfactual generator, exchanged as one flat vector."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedveil_core.arrays import Floats, Ints
from fedveil_core.data.rows import Rows, Task

_BATCH, _WIDE_BATCH, _WIDE_ROW = 1024, 256, 256
"""Rows in one pass: fewer if a row has over `_WIDE_ROW` values, as an image's activations are large."""


class Network(nn.Module):
    """The vector holds the trainable parameters, the predictor's first. Buffers are not exchanged."""

    def __init__(self, task: Task, predictor: nn.Module, generator: nn.Module | None) -> None:
        super().__init__()
        self.task = task
        self.predictor = predictor
        self.generator = generator
        self.predictor_parameters = _trainable(predictor)
        self.generator_parameters = _trainable(generator) if generator is not None else []
        self._exchanged = self.predictor_parameters + self.generator_parameters
        self.predictor_size = sum(parameter.numel() for parameter in self.predictor_parameters)
        self.tensor_sizes = [parameter.numel() for parameter in self._exchanged]
        self.size = sum(self.tensor_sizes)

    @property
    def device(self) -> torch.device:
        return self._exchanged[0].device

    def tensor(self, array: Floats | Ints) -> Tensor:
        """Copy an array to the model's device, as float32 or int64."""
        dtype = torch.float32 if array.dtype.kind == "f" else torch.int64
        return torch.tensor(array, dtype=dtype, device=self.device)

    def vector(self) -> Floats:
        flat = torch.cat([parameter.detach().flatten() for parameter in self._exchanged])
        return flat.cpu().numpy().astype(np.float64)

    @torch.no_grad()
    def load_vector(self, vector: Floats) -> None:
        parts = self.tensor(vector).split(self.tensor_sizes)
        for parameter, part in zip(self._exchanged, parts, strict=True):
            parameter.copy_(part.view_as(parameter))

    def shift(self, x: Tensor, targets: Tensor) -> Tensor:
        """The generator's change to each row, meant to move it into its target class."""
        assert self.generator is not None
        wanted = nn.functional.one_hot(targets, self.task.classes).to(x.dtype)
        return self.generator(torch.cat([x.flatten(1), wanted], dim=1)).view_as(x)

    @torch.no_grad()
    def logits(self, x: Floats) -> Floats:
        self.eval()
        return self._in_batches(self.predictor, x)

    @torch.no_grad()
    def shifts(self, x: Floats, targets: Ints) -> Floats:
        """Counterfactual minus row, for each row, in the shape of `x`."""
        self.eval()
        return self._in_batches(self.shift, x, targets)

    def gradients(
        self, x: Floats, targets: Ints | None, weights: Sequence[Floats]
    ) -> Iterator[tuple[int, slice, NDArray[np.float32]]]:
        """Terms that add up to the gradient of Σₖ ⟨w[k], output of row k⟩, for each w of `weights`.

        The outputs are the logits, or with `targets` the generator's shifts. Dropout is off, as in `logits`.

        Yields:
            The position of w, the part of the model's vector that the term is for, and the term.
        """
        self.eval()
        if len(x) == 1:
            # Many models squeeze away a batch axis of length 1, so the row gets a copy that has no weight.
            x, targets = x.repeat(2, axis=0), None if targets is None else targets.repeat(2)
            weights = [np.concatenate([each, np.zeros_like(each)]) for each in weights]
        parameters = self.predictor_parameters if targets is None else self.generator_parameters
        first = 0 if targets is None else self.predictor_size
        ends = list(itertools.accumulate((each.numel() for each in parameters), initial=first))
        for batch in _batches(x) if len(x) else ():
            rows = self.tensor(x[batch])
            with torch.enable_grad(), _backward_in_eval_mode(self):
                outputs = (
                    self.predictor(rows) if targets is None else self.shift(rows, self.tensor(targets[batch]))
                )
            for place, each in enumerate(weights):
                # A readout may ignore these rows, and a model may use none of its trainable parameters.
                if not (outputs.requires_grad and each[batch].any()):
                    continue
                factors = self.tensor(each[batch]).view(outputs.shape)
                terms = torch.autograd.grad(
                    outputs, parameters, factors, retain_graph=True, allow_unused=True
                )
                for term, (start, stop) in zip(terms, itertools.pairwise(ends), strict=True):
                    if term is not None:
                        yield place, slice(start, stop), term.to_dense().cpu().numpy().ravel()

    def accuracy(self, rows: Rows) -> float:
        return float(np.mean(self.logits(rows.x).argmax(axis=1) == rows.y))

    def _in_batches(self, function: Callable[..., Tensor], x: Floats, *others: Ints) -> Floats:
        parts = [
            function(self.tensor(x[at]), *(self.tensor(each[at]) for each in others)) for at in _batches(x)
        ]
        return torch.cat(parts).cpu().numpy().astype(np.float64)


def _batches(x: Floats) -> Iterator[slice]:
    size = _BATCH if math.prod(x.shape[1:]) <= _WIDE_ROW else _WIDE_BATCH
    # A last row alone joins the batch before it.
    return itertools.starmap(slice, itertools.pairwise([0, *range(size, len(x) - 1, size), len(x)]))


def _backward_in_eval_mode(network: Network) -> AbstractContextManager[object]:
    """cuDNN's recurrent layers keep what a backward pass needs only in training mode."""
    recurrent = network.device.type == "cuda" and any(
        isinstance(each, nn.RNNBase) for each in network.modules()
    )
    return torch.backends.cudnn.flags(enabled=False) if recurrent else nullcontext()


def _trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]
