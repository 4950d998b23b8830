"""A predictor and its optional counterfactual generator, exchanged as one flat vector."""

import numpy as np
import torch
from torch import Tensor, nn

from fedveil_core.arrays import Floats, Ints
from fedveil_core.data.rows import Rows, Task

_BATCH = 1024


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
        parts = [self.predictor(self.tensor(x[at : at + _BATCH])) for at in range(0, len(x), _BATCH)]
        return torch.cat(parts).cpu().numpy().astype(np.float64)

    @torch.no_grad()
    def shifts(self, x: Floats, targets: Ints) -> Floats:
        """Counterfactual minus row, for each row, in the shape of `x`."""
        self.eval()
        return self.shift(self.tensor(x), self.tensor(targets)).cpu().numpy().astype(np.float64)

    def accuracy(self, rows: Rows) -> float:
        return float(np.mean(self.logits(rows.x).argmax(axis=1) == rows.y))


def _trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]
