"""cnn_before.py as an encrypted federation of five clients, one of which flips its labels."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

import fedveil

torch.manual_seed(0)
images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16).float().view(-1, 1, 8, 8), torch.tensor(labels))
train, test = random_split(digits, [0.75, 0.25])

model = nn.Sequential(
    *(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
    *(nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Linear(256, 10)),
)

validation, *clients = random_split(train, [0.1, 0.18, 0.18, 0.18, 0.18, 0.18])
training = {"optimizer": "adam", "learning_rate": 0.01, "epochs": 1}
config = {"rounds": 8, "training": training, "attack.kind": "label-flip"}
result = fedveil.simulate(model, clients, validation, test, config=config)
model = result.model
print(f"costs and weights: {result.folder / 'report.html'}")

x, y = test[:]
print(f"test accuracy {(model.eval()(x).argmax(1) == y).float().mean():.1%}")
