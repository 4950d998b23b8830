"""The problems. Each takes a seed, and gives the arguments of `simulate` for 7 clients."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn import datasets
from torch import Tensor, nn
from torch.utils.data import TensorDataset

CLIENTS = 7
Problem = dict[str, Any]


def regression(seed: int) -> Problem:
    """Friedman's first problem."""
    x, y = (_standardised(each) for each in datasets.make_friedman1(3000, noise=1, random_state=seed))
    config = {"task": "regression", "rounds": 25, "training.learning_rate": 0.1}
    return _shared(TensorDataset(x, y), 200, 1000) | {"model": _mlp(10, 1), "config": config}


def multi_label(seed: int) -> Problem:
    """Word counts of documents with up to 6 topics."""
    x, y = datasets.make_multilabel_classification(3000, 30, n_classes=6, length=100, random_state=seed)
    rows = TensorDataset(_standardised(x), torch.tensor(y).float())
    return _shared(rows, 200, 1000) | {
        "model": _mlp(30, 6),
        "config": {"task": "multi-label", "rounds": 50, "training.learning_rate": 0.5},
    }


def segmentation(seed: int) -> Problem:
    """The strokes of handwritten digits, under noise."""
    images = torch.tensor(datasets.load_digits().images).float()[torch.randperm(1797)[:1100], None] / 16
    images = nn.functional.interpolate(images, scale_factor=2, mode="bilinear")
    rows = TensorDataset(images + 0.3 * torch.randn_like(images), (images > 0.5).float())
    config = {"rounds": 12, "training.batch_size": 8, "training.steps": 5, "training.learning_rate": 0.5}
    return _shared(rows, 64, 300) | {"model": UNet(), "loss": _pixel_loss, "metrics": _dice, "config": config}


def cox(seed: int) -> Problem:
    """Exponential survival times with a risk that is not linear, and independent censoring."""
    x = torch.randn(3000, 10)
    death, censoring = torch.empty(2, 3000).exponential_()
    death = death / (x[:, 0] + x[:, 1].abs() - 0.5 * x[:, 2] * x[:, 3]).exp()
    rows = TensorDataset(x, death.minimum(censoring), (death < censoring).float())
    functions = {"loss": _partial_likelihood, "metrics": _concordance}
    config = {"rounds": 20, "training.learning_rate": 0.1}
    return _shared(rows, 256, 1000) | functions | {"model": _mlp(10, 1), "config": config}


def lora(seed: int) -> Problem:
    """distilgpt2 with adapters of rank 4, on the language reference that comes with Python."""
    from pydoc_data.topics import topics

    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

    tokenizer = AutoTokenizer.from_pretrained(name := "distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    lines = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
    texts = np.random.default_rng(seed).permutation(sorted(line for line in lines if len(line) > 100))
    rows = [dict(tokenizer(str(text), truncation=True, max_length=16)) for text in texts[:700]]
    adapters = LoraConfig(r=4, lora_alpha=32, task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), adapters)
    # Shuffled targets still teach which words are common, so their harm shows only from the third round.
    config = {"rounds": 8, "training.steps": 2, "training.batch_size": 2, "training.learning_rate": 0.3}
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return _shared(rows, 12, 24) | {
        "model": model,
        "collate": collate,
        "config": config | {"evaluation.every": 8},
    }


PROBLEMS: dict[str, tuple[Callable[[int], Problem], str]] = {
    "regression": (regression, "r2"),
    "multi-label": (multi_label, "auc"),
    "segmentation": (segmentation, "dice"),
    "cox": (cox, "concordance"),
    "lora": (lora, "loss"),
}
"""Each with its main metric."""


class UNet(nn.Module):
    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.top, self.bottom, self.up = _block(1, width), _block(width, 2 * width), _block(3 * width, width)
        self.out = nn.Conv2d(width, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        top = self.top(x)
        bottom = nn.functional.interpolate(self.bottom(nn.functional.max_pool2d(top, 2)), scale_factor=2)
        return self.out(self.up(torch.cat([top, bottom], dim=1)))


def _block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU())


def _mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, outputs)
    )


def _standardised(values: Any) -> Tensor:
    return torch.tensor((values - values.mean(axis=0)) / values.std(axis=0)).float()


def _shared(rows: Any, validation: int, test: int) -> Problem:
    """The rows come in random order."""
    items, start = [rows[at] for at in range(len(rows))], validation + test
    clients = [items[start + at :: CLIENTS] for at in range(CLIENTS)]
    return {"clients": clients, "validation": items[:validation], "test": items[validation:start]}


def _pixel_loss(model: nn.Module, batch: Any) -> Tensor:
    return nn.functional.binary_cross_entropy_with_logits(model(batch[0]), batch[1], reduction="none")


def _dice(model: nn.Module, batches: Any) -> dict[str, float]:
    found, true = map(torch.cat, zip(*((model(x) > 0, y > 0) for x, y in batches), strict=True))
    return {"dice": float(2 * (found & true).sum() / (found.sum() + true.sum()))}


def _partial_likelihood(model: nn.Module, batch: Any) -> Tensor:
    x, time, event = batch
    order = time.argsort(descending=True)
    risk, event = model(x)[order, 0], event[order]
    return -((risk - risk.logcumsumexp(0)) * event).sum() / event.sum().clamp(min=1)


def _concordance(model: nn.Module, batches: Any) -> dict[str, float]:
    """Harrell's C."""
    risk, time, event = map(torch.cat, zip(*((model(x)[:, 0], *rest) for x, *rest in batches), strict=True))
    comparable = (time[:, None] < time) & (event[:, None] > 0)
    return {"concordance": float(((risk[:, None] - risk).sign()[comparable].mean() + 1) / 2)}
