"""Reconstructs the records behind single-step updates of the quadratic model."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from fedveil_bench.audit.attacks.unmixing import unmix
from fedveil_bench.audit.views import Mixture, View
from fedveil_client.classification.dp.quadratic_gradients import QuadraticGradients
from fedveil_client.classification.quadratic import train_quadratic
from fedveil_core.arrays import Floats, Ints
from fedveil_core.classification.axes import counterfactual_targets
from fedveil_core.planes.reduction import softmax

_RIDGE = 0.1
"""Keeps a regression on a few hundred validation rows from fitting them too closely."""
_SAME_NORM = 1e-5


class Reconstructor:
    """Solves for the records exactly where it can, and otherwise regresses on the validation rows."""

    def __init__(self, view: View) -> None:
        self._view, self._setup, self._network = view, view.setup, view.setup.network
        validation, plan = view.setup.validation, view.setup.plan
        self._x, self._labels = np.asarray(validation.x, float).reshape(len(validation), -1), validation.y
        self._noise = plan.sigma * view.setup.dp.clip * view.setup.training.learning_rate if plan else 0.0
        self._examples: tuple[int, Floats] | None = None

    def guess(self, mixture: Mixture) -> dict[str, Floats]:
        """A flat record for each client in the mixture."""
        solved = unmix(mixture.model, mixture.value, self._network.tensor_sizes, mixture.contributors)
        if solved is None:
            alone = mixture.contributors == 1 and self._noise > 0
            return self._regress_by_class(mixture) if alone else self._regress(mixture)
        records, labels = solved
        if not mixture.norms:
            # Not knowing which record is whose, the best guess for each client is their mean.
            return dict.fromkeys(mixture.weights, records.mean(axis=0))
        norms = np.array(list(mixture.norms.values()))
        ordered = records[self._attribute(mixture.model, records, labels, norms)]
        # Clipping makes norms the same, and those clients cannot be told apart.
        named = [ordered[np.isclose(norms, own, rtol=_SAME_NORM, atol=0)].mean(axis=0) for own in norms]
        return dict(zip(mixture.norms, named, strict=True))

    def _attribute(self, model: Floats, records: Floats, labels: Ints, norms: Floats) -> Ints:
        """Give each client the record whose update has that client's norm."""
        classes, pairs = self._network.task.classes, zip(records, labels, strict=True)
        # The generator's part depends on a target class that the client drew, so each is tried.
        tried = [[self._update(model, x, y, (y + n) % classes) for n in range(1, classes)] for x, y in pairs]
        misses = np.abs(np.linalg.norm(tried, axis=2) - norms[:, None, None]).min(axis=2)
        return linear_sum_assignment(misses)[1]

    def _regress(self, mixture: Mixture) -> dict[str, Floats]:
        """The best linear estimate of each record from the sum."""
        examples = self._validation_updates(mixture)
        mean, centre = examples.mean(axis=0), self._x.mean(axis=0)
        spread, records = examples - mean, self._x - centre
        shares = np.array(list(mixture.weights.values()))
        rows = np.array([self._view.samples.get(name, 1) for name in mixture.weights])
        power = max(float(shares @ shares), 1 / mixture.contributors)
        variety = power * float(np.average(1 / rows, weights=shares**2))

        # A batch is clipped as a whole, so how much of the mean update the sum holds is not known.
        residual = mixture.value - mean * (mean @ mixture.value) / (mean @ mean)
        kernel = variety * spread @ spread.T
        ridge = len(spread) * power * self._noise**2 + _RIDGE * kernel.diagonal().mean()
        from_sum = records.T @ np.linalg.solve(kernel + ridge * np.eye(len(kernel)), spread @ residual)
        return {name: centre + share * from_sum for name, share in mixture.weights.items()}

    def _regress_by_class(self, mixture: Mixture) -> dict[str, Floats]:
        """The posterior mean of the record behind a noisy update, if a class's updates are Gaussian."""
        examples, labels = self._validation_updates(mixture), self._labels
        means, likelihoods = [], []
        for label in np.unique(labels):
            updates, records = examples[labels == label], self._x[labels == label]
            spread, residual = updates - updates.mean(axis=0), mixture.value - updates.mean(axis=0)
            ridge = len(spread) * self._noise**2
            kernel = spread @ spread.T / ridge + np.eye(len(spread))
            along = spread @ residual
            coefficients = np.linalg.solve(kernel, along) / ridge
            means.append(records.mean(axis=0) + coefficients @ (records - records.mean(axis=0)))
            unexplained = (residual @ residual - along @ coefficients) / self._noise**2
            likelihoods.append(-(unexplained + np.linalg.slogdet(kernel)[1]) / 2)
        return dict.fromkeys(mixture.weights, softmax(np.array(likelihoods)) @ np.array(means))

    def _validation_updates(self, mixture: Mixture) -> Floats:
        if self._examples is None or self._examples[0] != mixture.round:
            targets = counterfactual_targets(self._labels, self._network.task.classes)
            rows = zip(self._x, self._labels, targets, strict=True)
            self._examples = mixture.round, np.array([self._update(mixture.model, *row) for row in rows])
        return self._examples[1]

    def _update(self, model: Floats, x: Floats, label: int, target: int) -> Floats:
        """What a client with this one record would send, before any noise."""
        network, training = self._network, self._setup.training
        batch = x[None], np.array([label]), np.array([target])
        if self._noise:
            clipped = QuadraticGradients(network, clip=self._setup.dp.clip, closeness=training.closeness)
            return -training.learning_rate * clipped(model, *batch)
        return train_quadratic(network, model, [batch], training, slopes=(None, None))
