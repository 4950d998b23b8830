"""A text classifier on token ids, with DP-SGD at each of three named clients. The sentences are made up."""

import torch
from torch import nn

import fedveil

WORDS, LENGTH, PADDING = 40, 12, 0


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 16, padding_idx=PADDING)
        self.head = nn.Linear(16, 2)

    def forward(self, ids):
        words = (ids != PADDING).sum(dim=1, keepdim=True)
        return self.head(self.embedding(ids).sum(dim=1) / words)


def sentences(count):
    """Sentences of class 1 favour the later words. Each is padded to one length."""
    labels = torch.randint(2, (count,))
    ids = torch.randint(1, WORDS - 12, (count, LENGTH)) + 12 * labels[:, None]
    ids[torch.arange(LENGTH) >= torch.randint(6, LENGTH + 1, (count, 1))] = PADDING
    return ids, labels


torch.manual_seed(0)
clients = {name: sentences(1000) for name in ("north", "south", "east")}
config = {
    "rounds": 4,
    "training": {"optimizer": "adam", "learning_rate": 0.05, "steps": 5},
    "dp": {"mechanism": "dp-sgd", "epsilon": 3},
}
result = fedveil.simulate(Classifier(), clients, sentences(200), sentences(500), config=config)
print(f"test accuracy {result.summary['test_accuracy']:.1%} at ε = {result.summary['epsilon']:.2f}")
