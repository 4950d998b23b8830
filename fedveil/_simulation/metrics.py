"""Measures a finished model on the simulator's test rows."""

from typing import Any

import numpy as np

from fedveil_client.attacks.kinds import BACKDOOR_CLASS, plant_trigger
from fedveil_client.training.local import LocalTrainer
from fedveil_core.arrays import Floats, Ints
from fedveil_core.config import Config
from fedveil_core.data.rows import Rows
from fedveil_core.data.scenario import Scenario
from fedveil_core.models import Network, build_network
from fedveil_core.models.devices import training_device
from fedveil_core.planes.axes import counterfactual_targets

_COUNTERFACTUAL_ROWS = 1000
_EXAMPLES = 5
_MOST_CHANGES = 6
_CHANGED = 0.1
"""A feature counts as changed if it moves by this much; features are in standard deviations."""


def validity(network: Network, test: Rows) -> float | None:
    """The share of counterfactuals that the predictor puts in their target class."""
    if network.generator is None:
        return None
    rows, targets, shifts = _counterfactuals(network, test)
    return network.accuracy(Rows(rows + shifts, targets))


def counterfactual_quality(network: Network, test: Rows, train: Rows) -> dict[str, float | None] | None:
    """Validity; mean distance to the nearest training row of the target class; mean features changed."""
    if network.generator is None:
        return None
    from sklearn.metrics import pairwise_distances_argmin_min

    rows, targets, shifts = _counterfactuals(network, test)
    moved = (rows + shifts).reshape(len(rows), -1).astype(np.float32)
    known = train.x.reshape(len(train), -1)
    proximity = None
    if np.isfinite(moved).all():
        distances = [
            pairwise_distances_argmin_min(moved[targets == target], known[train.y == target])[1]
            for target in np.intersect1d(targets, train.y)
        ]
        proximity = float(np.concatenate(distances).mean()) if distances else None
    return {
        "validity": validity(network, test),
        "proximity": proximity if proximity is not None and np.isfinite(proximity) else None,
        "sparsity": float((np.abs(shifts) > _CHANGED).sum() / len(rows)),
    }


def counterfactual_examples(
    config: Config, network: Network, scenario: Scenario
) -> list[dict[str, Any]] | None:
    """A few test rows' largest changes, in the original units. None for a user's table: it is private."""
    encoder = scenario.encoder
    if network.generator is None or config.data.name == "table" or encoder.image_shape:
        return None
    test = scenario.test.take(np.arange(min(len(scenario.test), _EXAMPLES)))
    rows, targets, shifts = _counterfactuals(network, test)
    if not np.isfinite(rows + shifts).all():
        return None
    reached = network.logits(rows + shifts).argmax(axis=1) == targets
    before, after = (np.array(encoder.original_units(x), dtype=float) for x in (rows, rows + shifts))
    spread = np.array(encoder.original_units(scenario.validation.x), dtype=float).std(axis=0)
    moved = np.abs(after - before) / np.where(spread > 0, spread, 1)
    return [
        {
            "from": scenario.encoder.class_names[test.y[row]],
            "to": scenario.encoder.class_names[targets[row]],
            "valid": bool(reached[row]),
            "changes": [
                {
                    "column": encoder.columns[at],
                    "before": float(before[row, at]),
                    "after": float(after[row, at]),
                }
                for at in np.argsort(-moved[row])[:_MOST_CHANGES]
                if moved[row, at] > _CHANGED
            ],
        }
        for row in range(len(test))
    ]


def backdoor_success(network: Network, test: Rows) -> float:
    """The share of rows of other classes that the trigger sends to the attacker's class."""
    others = test.x[test.y != BACKDOOR_CLASS]
    return network.accuracy(Rows(plant_trigger(others), np.full(len(others), BACKDOOR_CLASS)))


def baselines(config: Config, scenario: Scenario) -> dict[str, Any]:
    """Test accuracy without federating: the same predictor and number of steps, with no privacy or attack."""
    network = build_network(config.model, scenario.task, seed=config.seed, generator=False)
    network.to(training_device(config.device))
    initial = network.vector()

    def alone(name: str, rows: Rows) -> float:
        trainer, model = LocalTrainer(network, rows, config.training, seed=config.seed, name=name), initial
        for round_number in range(1, config.rounds + 1):
            model = model + trainer.update(model, round_number)
        network.load_vector(model)
        return network.accuracy(scenario.test)

    each = {
        name: alone(name, rows)
        for name, rows in scenario.clients.items()
        if name not in config.attacker_names
    }
    return {
        "centralised": alone("centralised", scenario.train),
        "validation_alone": alone("validation", scenario.validation),
        "client_alone_mean": float(np.mean(list(each.values()))),
        "client_alone": each,
    }


def _counterfactuals(network: Network, test: Rows) -> tuple[Floats, Ints, Floats]:
    rows = test.take(np.linspace(0, len(test) - 1, min(len(test), _COUNTERFACTUAL_ROWS)).astype(int))
    targets = counterfactual_targets(rows.y, network.task.classes)
    return rows.x, targets, network.shifts(rows.x, targets)
