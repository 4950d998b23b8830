"""Shadow clients: the server trains clients of its own on the validation rows, to learn what numbers mean."""

import tempfile
from pathlib import Path

import numpy as np

from fedveil_bench.audit.views import Mixture, Setup, View
from fedveil_client.classification.dp.trainer import PrivateClassTrainer
from fedveil_core.arrays import Floats
from fedveil_core.seeds import seeded
from fedveil_server.backends.plain import PlainCohort

_CONCENTRATION = 0.5
"""The parameter of the Dirichlet distribution from which a shadow's class shares are drawn."""
_MOST_ROWS = 256
_RIDGE = 0.3
"""Relative to a feature's variance. It allows for real clients being unlike the shadows."""


class ShadowClients:
    """`count` clients with known `class_shares`, who hold the same rows in every round."""

    def __init__(self, view: View, count: int) -> None:
        self._setup, validation = view.setup, view.setup.validation
        random, labels, classes = seeded(0, "shadows"), validation.y, view.setup.network.task.classes
        size = min(int(np.median(list(view.samples.values()))), _MOST_ROWS)
        chances = (random.dirichlet(np.full(classes, _CONCENTRATION), count) + 1e-9)[:, labels]
        chances /= np.bincount(labels)[labels]
        drawn = [validation.take(random.choice(len(labels), size, p=p / p.sum())) for p in chances]
        self.class_shares = np.array([np.bincount(rows.y, minlength=classes) / size for rows in drawn])
        self._rows = {f"shadow-{number}": rows for number, rows in enumerate(drawn)}
        self._sent: dict[int, Floats] = {}

    def updates(self, mixture: Mixture) -> Floats:
        """(shadows, parameters): what each would have sent in that round, with the run's DP noise."""
        if mixture.round not in self._sent:
            self._sent[mixture.round] = np.array([self._train(name, mixture) for name in self._rows])
        return self._sent[mixture.round]

    def _train(self, name: str, mixture: Mixture) -> Floats:
        setup, rows = self._setup, self._rows[name]
        local = setup.trainer(rows, name)
        if setup.plan is None:
            return local.update(mixture.model, mixture.round)
        with tempfile.TemporaryDirectory(prefix="fedveil-audit-") as folder:
            common, ledger = (setup.network, rows, setup.training, setup.dp), Path(folder, "ledger")
            private = PrivateClassTrainer(
                *common, plan=setup.plan, seed=0, name=name, ledger=ledger, local=local
            )
            return private.update(mixture.model, mixture.round)


def replay_planes(setup: Setup, mixture: Mixture, updates: Floats) -> Floats:
    """The (updates, numbers) of exact planes, had these been the updates of the mixture's round."""
    context, count = setup.context_for(mixture.model, mixture.round), len(updates)
    cohort = PlainCohort([str(row) for row in range(count)], [1] * count, updates, context)
    setup.make_rule().decide(cohort)
    # Under a rule that needs no planes, the server reads them for its report.
    return np.asarray((cohort.observed or cohort.behaviour()).released)


def regress(features: Floats, targets: Floats, deviations: Floats) -> Floats:
    """Ridge regression: how far the targets lie from their mean, where the features do by `deviations`."""
    scale = np.maximum(features.std(axis=0), 1e-4)
    standard = (features - features.mean(axis=0)) / scale
    # The dual form, since whole updates have far more features than there are shadows.
    kernel = standard @ standard.T + _RIDGE * len(standard) * np.eye(len(standard))
    return (deviations / scale) @ standard.T @ np.linalg.solve(kernel, targets)
