"""An ordinary convolutional network, trained whole."""

import math

import torch
from torch import Tensor, nn

_WIDTHS = (16, 32, 64)
_GROUPS = 4


class ReluCnn(nn.Module):
    """Three blocks of convolution, GroupNorm, max pooling and ReLU, and a linear head."""

    def __init__(self, input_shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        channels, *sides = input_shape
        self.blocks = nn.Sequential()
        for width in _WIDTHS:
            # Pooling before the ReLU gives the same function as after it, with a quarter of the ReLUs.
            self.blocks.append(nn.Conv2d(channels, width, 3, padding=1)).append(nn.GroupNorm(_GROUPS, width))
            self.blocks.append(nn.MaxPool2d(2, ceil_mode=True)).append(nn.ReLU())
            channels, sides = width, [math.ceil(side / 2) for side in sides]
        self.head = nn.Linear(channels * math.prod(sides), classes)

    def forward(self, x: Tensor) -> Tensor:
        # On a CPU, max pooling is several times faster with the channels last.
        return self.head(self.blocks(x.contiguous(memory_format=torch.channels_last)).flatten(1))
