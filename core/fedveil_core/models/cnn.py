"""The convolutional model for images."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, conv2d, group_norm, pad

_GRID, _WIDTH, _KERNEL = 4, 32, 5
_FINE, _COARSE = 8, 4
"""Orientations: many for the edges of brightness, and fewer for colour and for edges of edges."""


def groupnorm_cnn(channels: int, classes: int) -> nn.Module:
    """Fixed edge filters, then a small tanh network trained from scratch, for images of any size.

    DP noise lands on every trained parameter, so the early layers, which would only learn edges, are
    given by formula. GroupNorm mixes no rows, so DP-SGD can bound each row's influence.
    """
    edges = EdgeFilters(channels)
    return nn.Sequential(
        edges,
        nn.Conv2d(edges.outputs, _WIDTH, 1),
        nn.GroupNorm(1, _WIDTH),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(_WIDTH * _GRID * _GRID, classes),
    )


class EdgeFilters(nn.Module):
    """A small scattering transform on a 4×4 grid: Morlet energies at three scales, and energies of those.

    It has no parameters, and no data went into it.
    """

    fine: Tensor
    coarse: Tensor
    colours: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("fine", _morlet_bank(_FINE), persistent=False)
        self.register_buffer("coarse", _morlet_bank(_COARSE), persistent=False)
        self.register_buffer("colours", _cosine_basis(channels)[..., None, None], persistent=False)
        self.outputs = channels + 3 * _FINE + 2 * (channels - 1) * _COARSE + 3 * _COARSE**2

    def forward(self, x: Tensor) -> Tensor:
        # On a CPU, a large batch spends as long on fresh memory pages as on arithmetic.
        return torch.cat([self._transform(part) for part in x.split(64)]) if x.is_cpu else self._transform(x)

    def _transform(self, x: Tensor) -> Tensor:
        full = conv2d(x, self.colours)
        half = _halve(full)
        quarter = _halve(half)
        small, medium = (_halve(_energy(level[:, :1], self.fine)) for level in (full, half))
        maps = [small, medium, _energy(quarter[:, :1], self.fine)]
        if x.shape[1] > 1:
            maps += [_energy(half[:, 1:], self.coarse, stride=2), _energy(quarter[:, 1:], self.coarse)]
        every = _FINE // _COARSE
        maps += [
            _energy(small[:, ::every], self.coarse, stride=2),
            _energy(_halve(small[:, ::every]), self.coarse),
            _energy(medium[:, ::every], self.coarse),
        ]
        textures = torch.cat([_to_grid(energies) for energies in maps], dim=1).sqrt()
        textures = group_norm(textures, textures.shape[1] // _FINE)
        return torch.cat([_to_grid(full), textures], dim=1)


def _to_grid(x: Tensor) -> Tensor:
    # MPS has adaptive pooling only for sizes that the grid divides.
    return pool_by_matrices(x) if x.is_mps else adaptive_avg_pool2d(x, _GRID)


def pool_by_matrices(x: Tensor) -> Tensor:
    """`adaptive_avg_pool2d` onto the grid, as a matrix product on either side."""

    def windows(size: int) -> Tensor:
        cells, places = torch.arange(_GRID)[:, None], torch.arange(size)
        inside = (places >= cells * size // _GRID) & (places * _GRID < (cells + 1) * size)
        return (inside / inside.sum(dim=1, keepdim=True)).to(x)

    return windows(x.shape[-2]) @ x @ windows(x.shape[-1]).T


def _halve(x: Tensor) -> Tensor:
    return avg_pool2d(x, 2, ceil_mode=True)


def _energy(x: Tensor, bank: Tensor, *, stride: int = 1) -> Tensor:
    """The modulus of each channel's response to each complex filter."""
    padded = pad(x, [_KERNEL // 2] * 4, mode="replicate")
    real, imaginary = conv2d(padded.flatten(0, 1)[:, None], bank, stride=stride).chunk(2, dim=1)
    # The root has no derivative at zero, and counterfactuals are trained through these filters.
    energy = (real * real).addcmul_(imaginary, imaginary).add_(1e-8).sqrt_()
    return energy.unflatten(0, x.shape[:2]).flatten(1, 2)


def _morlet_bank(orientations: int) -> Tensor:
    """Convolution weights for oriented waves of zero mean: all the real parts, then the imaginary ones."""
    offsets = torch.arange(_KERNEL) - _KERNEL // 2
    rows, columns = offsets[:, None], offsets[None, :]
    angles = (torch.arange(orientations) * math.pi / orientations)[:, None, None]
    along = rows * angles.cos() + columns * angles.sin()
    across = columns * angles.cos() - rows * angles.sin()
    window = torch.exp(-(along**2 + across**2 / 2) / (2 * 0.9**2))
    window /= window.sum(dim=(1, 2), keepdim=True)
    wave = torch.exp(2j * along)
    filters = window * (wave - (window * wave).sum(dim=(1, 2), keepdim=True))
    return torch.cat([filters.real, filters.imag])[:, None]


def _cosine_basis(channels: int) -> Tensor:
    """Orthonormal mixes of the channels: brightness first, then the colour differences."""
    index = torch.arange(channels)
    basis = torch.cos(math.pi * index[:, None] * (index + 0.5) / channels)
    return basis / basis.norm(dim=1, keepdim=True)
