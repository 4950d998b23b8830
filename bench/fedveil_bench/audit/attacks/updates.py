"""Estimates each client's mean update from sums whose weights vary from round to round.

An update, divided by its norm, is modelled as a part that all clients share plus a part of the client's
own, both drifting over the rounds, plus noise. That is a Gaussian process, the same for every coordinate.
Pairwise distances tell how alike the clients' own parts are. Each estimate is then corrected by what the
server knows of that one update: its exact plane numbers, its product with the aggregate, and its products
with the rule's vectors, which are linear equations. Where the rule also got distances, as `fbs` does, the
rest of the estimates is given the true lengths and angles.
"""

import itertools
from dataclasses import replace

import numpy as np
import scipy.linalg

from fedveil_bench.audit.attacks.shadows import ShadowClients, regress, replay_planes
from fedveil_bench.audit.views import Mixture, View
from fedveil_core.arrays import Floats

_DRIFT_ROUNDS = (1.0, 4.0, 16.0, 64.0)
_VARIANCES = (0.03, 0.3, 3.0, 30.0)
SHADOWS = 64
_TINY = 1e-30
_DEPENDENT = 1e-3
"""Between unit directions that differ by less, the difference of the products is mostly encryption noise."""


def mean_updates(view: View) -> dict[str, Floats]:
    """For each client that the party saw take part, the mean of its updates."""
    pairs = [(row, name) for row, mixture in enumerate(view.mixtures) for name in mixture.weights]
    values = np.array([mixture.value for mixture in view.mixtures])
    estimates = values if len(pairs) == len(values) else _separate(view, values, pairs)
    owners = np.array([name for _, name in pairs])
    return {name: estimates[owners == name].mean(axis=0) for name in dict.fromkeys(owners.tolist())}


def denoised(view: View, estimates: dict[str, Floats]) -> dict[str, Floats]:
    """A Wiener filter: DP noise has every direction, but clients differ in few, and shadows show which."""
    if view.setup.plan is None or not view.mixtures or view.setup.network.size <= SHADOWS:
        return estimates
    shadows = ShadowClients(replace(view, setup=replace(view.setup, plan=None)), SHADOWS)
    updates = np.nan_to_num(shadows.updates(view.mixtures[len(view.mixtures) // 2]), posinf=0, neginf=0)
    _, spreads, axes = np.linalg.svd(updates - updates.mean(axis=0), full_matrices=False)
    rows = np.array(list(estimates.values()))
    deviations = rows - (mean := rows.mean(axis=0))
    along = deviations @ axes.T
    # What lies off those axes is taken for noise, and the rest of what lies along them for the signal.
    noise = ((deviations**2).sum() - (along**2).sum()) / (len(mean) - SHADOWS)
    signal = max((along**2).sum() - noise * SHADOWS, noise) * spreads**2 / max(spreads @ spreads, _TINY)
    return dict(zip(estimates, mean + along * signal / (signal + noise + _TINY) @ axes, strict=True))


def _separate(view: View, values: Floats, pairs: list[tuple[int, str]]) -> Floats:
    """Estimate one update for each pair of a mixture's index and one of its clients."""
    mixtures = view.mixtures
    norms = np.array([mixtures[row].norms.get(name, 1.0) for row, name in pairs])
    rounds = np.array([mixture.round for mixture in mixtures])
    rows, names = np.array([row for row, _ in pairs]), list(dict.fromkeys(name for _, name in pairs))
    owners = np.array([names.index(name) for _, name in pairs])

    split, likeness = view.setup.network.predictor_size, _client_covariance(view, names)

    def separated(sums: Floats, shares: list[float]) -> Floats:
        weights = np.zeros((len(mixtures), len(names)))
        weights[rows, owners] = shares * norms
        return _posterior(sums, weights, rounds, likeness)[rows, owners] @ sums if sums.any() else sums[rows]

    predictor = separated(values[:, :split], [mixtures[row].weights[name] for row, name in pairs])
    generator = separated(values[:, split:], [mixtures[row].generator_weights[name] for row, name in pairs])
    estimates = norms[:, None] * np.hstack([predictor, generator])

    for row, mixture in enumerate(mixtures):
        if mixture.round in view.rule_inputs:
            estimates[rows == row] = _fit_rule_inputs(view, mixture, estimates[rows == row])
    return estimates


def _fit_rule_inputs(view: View, mixture: Mixture, estimates: Floats) -> Floats:
    """Move one round's estimates toward updates that would have given the numbers that the rule got."""
    inputs, aggregate = view.rule_inputs[mixture.round], mixture.value
    if (planes := inputs.planes) is not None:
        updates = ShadowClients(view, SHADOWS).updates(mixture)
        numbers = replay_planes(view.setup, mixture, np.vstack([updates, estimates]))
        # A user's rule may ask other things about the shadows than it did about the real cohort.
        if numbers.shape[1] == planes.shape[1]:
            estimates = estimates + _explained(numbers[:SHADOWS], updates, planes - numbers[SHADOWS:])
    if (products := inputs.products_with(mixture)) is not None:
        misses = products - estimates @ aggregate
        estimates = estimates + np.outer(misses, aggregate / (aggregate @ aggregate))
    if (vectors := inputs.vectors) is not None and (products := inputs.products) is not None:
        updates = ShadowClients(view, SHADOWS).updates(mixture)
        estimates = estimates + _explained(updates @ vectors.T, updates, products - estimates @ vectors.T)
        # Then the shortest change after which each estimate has the very products.
        misses = products - estimates @ vectors.T
        estimates = estimates + np.linalg.lstsq(vectors, misses.T, rcond=_DEPENDENT)[0].T
        # Under DP-SGD the angles are mostly those of the noise.
        if (gram := inputs.inner_products()) is not None and view.setup.plan is None:
            estimates = with_inner_products(estimates, gram, vectors)
    return estimates


def with_inner_products(estimates: Floats, gram: Floats, vectors: Floats) -> Floats:
    """The nearest rows that have the products `gram` with each other, and the same ones with the `vectors`.

    At right angles to the vectors, this is the orthogonal Procrustes problem.
    """
    basis = scipy.linalg.orth(vectors.T, _DEPENDENT)
    known = estimates @ basis @ basis.T
    variances, axes = np.linalg.eigh(gram - known @ known.T)
    root = axes * np.sqrt(np.maximum(variances, 0)) @ axes.T
    left, _, right = np.linalg.svd(root @ (estimates - known), full_matrices=False)
    return known + root @ left @ right


def _explained(numbers: Floats, updates: Floats, misses: Floats) -> Floats:
    """How the shadows' `updates` move when their `numbers` do so by the `misses`."""
    # What all clients miss alike is in the aggregate, and so in the estimates already.
    return regress(numbers, updates, misses - misses.mean(axis=0))


def _client_covariance(view: View, names: list[str]) -> Floats:
    """The covariance of the clients' own parts, of mean variance 1. Without distances they are unrelated."""
    total, counts = np.zeros((2, len(names), len(names)))
    for mixture in view.mixtures:
        inputs = view.rule_inputs.get(mixture.round)
        if inputs is None or (products := inputs.inner_products()) is None:
            continue
        cosines = products / np.maximum(np.outer(inputs.norms, inputs.norms), 1e-12)
        places = [names.index(name) for name in inputs.clients]
        total[np.ix_(places, places)] += cosines - cosines[np.triu_indices(len(places), 1)].mean()
        counts[np.ix_(places, places)] += 1
    variances, axes = np.linalg.eigh(total / np.maximum(counts, 1))
    variances = np.maximum(variances, 0)
    return axes * (variances / variances.mean()) @ axes.T if variances.any() else np.eye(len(names))


def _posterior(sums: Floats, weights: Floats, rounds: Floats, similarity: Floats) -> Floats:
    """The (round, client, round) coefficients that turn the sums into each update's posterior mean."""
    gram, gaps, totals = sums @ sums.T, np.abs(rounds[:, None] - rounds), weights.sum(axis=1)
    overlap, identity = weights @ similarity @ weights.T, np.eye(len(rounds))

    def kernels(shared_drift: float, own_drift: float, own: float, noise: float) -> tuple[Floats, ...]:
        shared, personal = np.exp(-gaps / shared_drift), own * np.exp(-gaps / own_drift) + noise * identity
        covariance = np.outer(totals, totals) * shared + overlap * personal
        return shared, personal, covariance + 1e-9 * covariance.max() * identity

    def deviance(parameters: tuple[float, ...]) -> float:
        """Minus the log-likelihood of the sums, with their overall scale fitted."""
        covariance = kernels(*parameters)[2]
        scale = np.trace(np.linalg.solve(covariance, gram))
        return float(np.linalg.slogdet(covariance)[1] + len(rounds) * np.log(scale))

    grid = itertools.product(_DRIFT_ROUNDS, _DRIFT_ROUNDS, _VARIANCES, _VARIANCES)
    shared, personal, covariance = kernels(*min(grid, key=deviance))
    with_sums = (shared * totals)[:, None, :] + personal[:, None, :] * (similarity @ weights.T)[None]
    return with_sums @ np.linalg.inv(covariance)
