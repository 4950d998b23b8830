"""The device that a model runs on, and the random numbers that it draws there."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fedveil_core.errors import InputError

CPU = torch.device("cpu")


def training_device(name: str) -> torch.device:
    """Resolve the `device` key."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    # `device_count` also counts GPUs that this build of torch, or this driver, cannot use.
    gpus = torch.cuda.device_count() if device.type == "cuda" and torch.cuda.is_available() else 0
    no_cuda = device.type == "cuda" and (device.index or 0) >= gpus
    if no_cuda or (device.type == "mps" and not torch.backends.mps.is_available()):
        raise InputError(f'device = "{name}": torch finds no such device here. Use "auto" or "cpu".')
    return device


@contextmanager
def seeded_torch(device: torch.device, seed: int) -> Iterator[None]:
    """Seed dropout and the like, on the CPU and on `device`, and afterwards put both generators back."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        yield
