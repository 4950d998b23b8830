"""Shadow clients: the server trains clients of its own on the validation rows, to learn what numbers mean."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedveil_bench.audit.views import Mixture, View
from fedveil_bench.networks import initial_network
from fedveil_client.dp import PrivateTrainer
from fedveil_client.training.local import LocalTrainer, Trainer
from fedveil_core.arrays import Floats
from fedveil_core.planes.axes import Readout
from fedveil_core.privacy import plan_privacy
from fedveil_core.seeds import seeded
from fedveil_server.backends.plain import PlainCohort
from fedveil_server.cohort import RoundContext
from fedveil_server.rules import make_rule, needs_of
from fedveil_server.validation import Validation

_CONCENTRATION = 0.5
"""Of the Dirichlet distribution from which a shadow's class shares are drawn."""
_MOST_ROWS = 256
_RIDGE = 0.3
"""Relative to a feature's variance. It allows for real clients being unlike the shadows."""


class Shadows:
    """`count` clients with known `class_shares`, who hold the same rows in every round."""

    def __init__(self, view: View, count: int) -> None:
        self._view, self._network = view, initial_network(view.config, view.task)
        random, labels, classes = seeded(0, "shadows"), view.reference.y, view.task.classes
        size = min(int(np.median(list(view.samples.values()))), _MOST_ROWS)
        chances = (random.dirichlet(np.full(classes, _CONCENTRATION), count) + 1e-9)[:, labels]
        chances /= np.bincount(labels)[labels]
        self._rows = [view.reference.take(random.choice(len(labels), size, p=p / p.sum())) for p in chances]
        self.class_shares = np.array([np.bincount(rows.y, minlength=classes) / size for rows in self._rows])
        self._sent: dict[int, Floats] = {}

    def updates(self, mixture: Mixture) -> Floats:
        """(shadows, parameters): what each would have sent in that round, with the run's DP noise."""
        if mixture.round not in self._sent:
            self._sent[mixture.round] = self._train(mixture)
        return self._sent[mixture.round]

    def _train(self, mixture: Mixture) -> Floats:
        config, network, updates = self._view.config, self._network, []
        plan = plan_privacy(config)
        with tempfile.TemporaryDirectory(prefix="fedveil-audit-") as ledgers:
            for number, rows in enumerate(self._rows):
                name = f"shadow-{number}"
                trainer: Trainer = (
                    LocalTrainer(network, rows, config.training, seed=0, name=name)
                    if plan is None
                    else PrivateTrainer(
                        network,
                        rows,
                        config.training,
                        config.dp,
                        plan=plan,
                        seed=config.seed,
                        name=name,
                        ledger=Path(ledgers, name),
                    )
                )
                updates.append(trainer.update(mixture.model, mixture.round))
        return np.array(updates)

    def plane_numbers(self, mixture: Mixture, updates: Floats) -> Floats:
        """What the key holder would have released about each of `updates` in that round."""
        config = self._view.config
        context = RoundContext(
            mixture.model, Validation(self._network, self._view.reference), needs_of(config).disclosure
        )
        cohort = _Overheard([str(row) for row in range(len(updates))], [1] * len(updates), updates, context)
        make_rule(config).decide(cohort)
        if cohort.observed is None:
            # The rule needs no planes, and the server reads them for its report.
            cohort.behaviour()
        return cohort.released


def regress(features: Floats, targets: Floats, deviations: Floats) -> Floats:
    """Ridge regression: how far the targets lie from their mean, where the features do by `deviations`."""
    scale = np.maximum(features.std(axis=0), 1e-4)
    standard = (features - features.mean(axis=0)) / scale
    # The dual form, since whole updates have far more features than there are shadows.
    kernel = standard @ standard.T + _RIDGE * len(standard) * np.eye(len(standard))
    return (deviations / scale) @ standard.T @ np.linalg.solve(kernel, targets)


class _Overheard(PlainCohort):
    """Keeps the plane numbers in the form in which a key holder releases them."""

    released: Floats

    def _read_rows(self, readouts: Sequence[Readout]) -> tuple[Floats, Floats | None]:
        self.released, distances = super()._read_rows(readouts)
        return self.released, distances

    def _read_sums(self, sketches: Sequence[Readout], scored: Sequence[Readout]) -> Floats:
        self.released = super()._read_sums(sketches, scored)
        return self.released
