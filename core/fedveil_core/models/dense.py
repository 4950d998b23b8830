"""The quadratic model, which is also every model's counterfactual generator."""

from torch import Tensor, nn


class Quadratic(nn.Module):
    """Linear, then z + z²/4, then linear: a polynomial that CKKS evaluates without approximation."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, hidden)
        self.second = nn.Linear(hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        z = self.first(x.flatten(1))
        return self.second(z.addcmul(z, z, value=0.25))
