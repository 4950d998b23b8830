"""Small data in each form that a user may bring, and the factories and models that go with it."""

import numpy as np
import torch
from PIL import Image
from torch import nn

from fedveil_core.config import build_config
from fedveil_core.data.scenario import load_scenario

QUICK = {
    "rounds": 3,
    "transport": "inprocess",
    "encryption.scheme": "none",
    "aggregation.rule": "fedavg",
    "evaluation.baselines": False,
}
TOKEN_MODEL = "support.own_data:token_model"
FACTORY = "support.own_data:from_file"


def scenario_of(model="mlp", keys=None, **data):
    clients = {} if "sites" in data else {"clients": 2}
    return load_scenario(build_config(clients, {"model.name": model, "data": data}, keys or {}))


def save(path, **arrays):
    with open(path, "wb") as file:
        np.savez(file, **arrays)
    return path


def points(count, seed=0):
    """Far from standardised. The first column tells the class, and the last is each row's own."""
    random = np.random.default_rng(seed)
    y = np.arange(count) % 2
    x = np.column_stack([1000 + 100 * y + random.normal(0, 5, count), random.normal(size=count)])
    return {"x": x, "y": np.array(["low", "high"])[y]}


def tokens(count, seed=0):
    """Class 0 has the ids 0 to 9, and class 1 the ids 10 to 19."""
    y = np.arange(count) % 2
    return {"x": np.random.default_rng(seed).integers(10, size=(count, 6)) + 10 * y[:, None], "y": y}


def picture(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def pictures(folder, count, classes=("blue", "red"), seed=0):
    """Noise in which the channel that the class is named after is the brightest."""
    random = np.random.default_rng(seed)
    for name in classes:
        for number in range(count):
            pixels = random.integers(100, size=(8, 8, 3), dtype=np.uint8)
            pixels[..., 0 if name == "red" else 2] += 150
            picture(folder / name / f"{number:02}.png", pixels)
    return folder


def token_model(input_shape, classes):
    return nn.Sequential(nn.EmbeddingBag(20, 16), nn.Linear(16, classes))


class Lazy(torch.utils.data.Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, at):
        return torch.tensor(self.x[at]), int(self.y[at])


def from_file(path):
    with np.load(path) as arrays:
        return Lazy(arrays["x"], arrays["y"])


def from_nothing():
    return tuple(map(torch.tensor, tokens(120).values()))
