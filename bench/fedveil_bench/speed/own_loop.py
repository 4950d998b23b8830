"""Plaintext `fedavg` through `fedveil.simulate`, beside the FedAvg loop that one would write by hand."""

import copy
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fedveil_bench.speed.measuring import checked_error, fastest_of_each, timed
from fedveil_core.models.devices import CPU, seeded_torch
from fedveil_core.seeds import seeded

Pair = tuple[Tensor, Tensor]

_BATCH = 32
_TRAINING = {"learning_rate": 0.02, "momentum": 0.9, "epochs": 1, "batch_size": _BATCH, "clip": 1e9}


def measure(
    simulate: Callable[..., Any], *, clients: int = 8, rows: int = 640, rounds: int = 8, turns: int = 3
) -> dict[str, Any]:
    """A CNN with BatchNorm on made-up 28×28 images. fedveil's time includes its run folder and report."""
    with seeded_torch(CPU, 0):
        model, patterns = _cnn(), torch.randn(10, 1, 28, 28)
        labels = torch.randint(10, (clients + 2, rows))
        validation, test, *own = ((patterns[y] + 2 * torch.randn(rows, 1, 28, 28), y) for y in labels)
    named = {str(number): pair for number, pair in enumerate(own)}

    def ours(rounds: int) -> nn.Module:
        config = {"rounds": rounds, "training": _TRAINING}
        config |= {"aggregation.rule": "fedavg", "encryption.scheme": "none"}
        with tempfile.TemporaryDirectory(prefix="fedveil-") as folder:
            return simulate(model, named, validation, test, config=config, out=folder).model

    def by_hand(rounds: int) -> nn.Module:
        return _fedavg(model, named, test, rounds)

    def side(train: Callable[[int], nn.Module]) -> Callable[[], dict[str, Any]]:
        def run() -> dict[str, Any]:
            trained, seconds = timed(train, rounds)
            return {"seconds": seconds, "accuracy": _accuracy(trained, test)}

        return run

    # After one round, since training amplifies rounding from each round to the next.
    states = (torch.cat([*map(torch.flatten, side(1).state_dict().values())]) for side in (ours, by_hand))
    error = checked_error("fedveil's model", *(state.numpy() for state in states), tolerance=1e-4)
    fedveil, peer = fastest_of_each(side(ours), side(by_hand), turns=turns)
    return {
        "fedveil": fedveil | {"error": error},
        "by_hand": peer,
        "ratio": peer["seconds"] / fedveil["seconds"],
    }


def _cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, 10)),
    )


def _fedavg(initial: nn.Module, clients: dict[str, Pair], test: Pair, rounds: int) -> nn.Module:
    """It indexes tensors, which is faster than a DataLoader, and takes fedveil's order of the rows."""
    model, local = copy.deepcopy(initial), copy.deepcopy(initial)
    total = sum(len(y) for _, y in clients.values())
    for round_number in range(1, rounds + 1):
        mean: dict[str, Any] = dict.fromkeys(model.state_dict(), 0)
        for name, (x, y) in clients.items():
            local.load_state_dict(model.state_dict())
            optimizer = torch.optim.SGD(local.parameters(), _TRAINING["learning_rate"], _TRAINING["momentum"])
            order = seeded(0, "batches", name, round_number).permutation(len(y))
            for batch in torch.from_numpy(order).split(_BATCH):
                optimizer.zero_grad()
                nn.functional.cross_entropy(local(x[batch]), y[batch]).backward()
                optimizer.step()
            for key, value in local.state_dict().items():
                mean[key] += value * (len(y) / total)
        model.load_state_dict(mean)
        _accuracy(model, test)
    return model


@torch.no_grad()
def _accuracy(model: nn.Module, test: Pair) -> float:
    predicted = torch.cat([model.eval()(x).argmax(dim=1) for x in test[0].split(256)])
    return float((predicted == test[1]).float().mean())
