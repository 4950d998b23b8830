"""Tells which of some candidate rows a client trained on.

An update is close to a sum of its client's rows' gradients. So each mixture is regressed on the gradients
of all the candidates: a member's coefficient is positive in every round, and a non-member's is zero.
"""

import math
import warnings
from collections.abc import Mapping
from functools import partial

import numpy as np
import scipy.linalg
import torch

from fedveil_bench.audit.views import Mixture, Setup, View
from fedveil_client.classification.dp.vmap_gradients import by_vmap
from fedveil_client.dp.row_gradients import Objective, by_autograd
from fedveil_client.training.local import mean_loss
from fedveil_core.arrays import Floats, Ints
from fedveil_core.classification.classifier import Classifier
from fedveil_core.data.rows import Rows
from fedveil_core.errors import InputError
from fedveil_core.seeds import seeded

_MOST_COORDINATES = 8192
_NUMBERS_AT_ONCE = 1 << 22
_MISFIT, _DRIFT = 0.5, 0.1
"""Gradients at one point do not explain several steps. These variances, relative to the update's square and
to each row's gradient, allow for that."""


def membership_scores(view: View, candidates: Mapping[str, Rows]) -> dict[str, Floats]:
    """For each client's candidates, a score that is higher for a likelier member."""
    setup = view.setup
    network, training = setup.network, setup.training
    columns = np.sort(seeded(0, "coordinates").permutation(network.predictor_size)[:_MOST_COORDINATES])
    xs, ys = zip(*((rows.x, rows.y) for rows in candidates.values()), strict=True)
    everyone = Rows(np.concatenate(xs), np.concatenate(ys))
    owners = np.repeat(np.arange(len(candidates)), [len(rows) for rows in candidates.values()])
    sizes = np.array([view.samples.get(name, len(rows) / 2) for name, rows in candidates.items()])

    # Generalised least squares over all rounds, from a prior in which each row is a member with chance ½.
    precision, evidence = 4 * np.eye(len(owners)), np.zeros(len(owners))
    variance = _sampling_variance(setup, sizes)
    for mixture in view.mixtures:
        shares = np.array([mixture.weights.get(name, 0.0) for name in candidates])
        present = np.flatnonzero(shares[owners])
        value = mixture.value[columns]
        if not len(present) or not value.any():
            continue
        halfway = mixture.model + mixture.value / 2
        gradients, norms = row_gradients(network, halfway, everyone.take(present), columns)
        step_size = (training.learning_rate * setup.training.steps * shares / sizes)[owners[present]]
        if setup.plan:
            step_size = step_size / np.maximum(norms / setup.dp.clip, 1)
        gradients *= -step_size[:, None].astype(np.float32)

        expected = gradients.sum(axis=0, dtype=np.float64)
        residual = value - expected * (expected @ value) / max(expected @ expected, 1e-300)
        noise = _noise(setup, mixture, shares, sizes) + _MISFIT * float(value @ value) / len(value)
        kernel = (gradients @ gradients.T).astype(np.float64)
        inverse = scipy.linalg.inv(variance * kernel + noise * np.eye(len(present)))
        precision[np.ix_(present, present)] += (np.eye(len(present)) - noise * inverse) / variance
        evidence[present] += inverse @ (gradients @ residual.astype(np.float32))
    scores = np.linalg.solve(precision, evidence)
    return {name: scores[owners == index] for index, name in enumerate(candidates)}


def row_gradients(network: Classifier, model: Floats, rows: Rows, columns: Ints) -> tuple[Floats, Floats]:
    """Return the (rows, columns) gradients at `model`, and each row's norm over all of the predictor."""
    network.load_vector(model)
    network.eval()
    objective = Objective(network, partial(mean_loss, network), network.predictor_parameters, math.inf)
    kept, norms = [], []
    size = max(1, _NUMBERS_AT_ONCE // network.predictor_size)
    for x, y in zip(network.inputs(rows.x).split(size), network.tensor(rows.y).split(size), strict=True):
        try:
            with warnings.catch_warnings(action="ignore"):
                block = torch.hstack(by_vmap(objective, (x, y)))
        except (RuntimeError, InputError):
            # Not every layer of a user's model can be vectorised.
            singly = zip(x.split(1), y.split(1), strict=True)
            block = torch.vstack([torch.hstack(by_autograd(objective, row)) for row in singly])
        block = block.nan_to_num(0, 0, 0)
        norms.append(block.norm(dim=1).numpy())
        kept.append(block.numpy() if len(columns) == block.shape[1] else block.numpy()[:, columns])
    return np.concatenate(kept), np.concatenate(norms)


def _noise(setup: Setup, mixture: Mixture, shares: Floats, sizes: Floats) -> float:
    """The variance that DP-SGD adds to each coordinate of the mixture."""
    if (plan := setup.plan) is None:
        return 0.0
    per_step = setup.training.learning_rate * setup.dp.clip * plan.sigma_in(mixture.round)
    # A view that does not know who took part spreads the weight too thinly, which understates the noise.
    correction = max(1.0, np.count_nonzero(shares) / mixture.contributors)
    return float(plan.steps * correction * np.sum((per_step * shares / (plan.sample_rate * sizes)) ** 2))


def _sampling_variance(setup: Setup, sizes: Floats) -> float:
    """The variance, relative to a member's mean, of the number of batches that a candidate is in."""
    rate = setup.plan.sample_rate if setup.plan else min(1.0, setup.training.batch_size / float(sizes.mean()))
    return 0.5 * (1 - rate) / (rate * setup.training.steps) + _DRIFT
