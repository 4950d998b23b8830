"""Estimates each client's mean update from sums whose weights vary from round to round.

An update, divided by its norm, is modelled as a part that all clients share plus a part of the client's
own, both drifting over the rounds, plus noise. That is a Gaussian process, the same for every coordinate.
Pairwise distances tell how alike the clients' own parts are. Each estimate is then corrected by what the
server knows of that one update: its plane numbers, its product with the aggregate, and its projections.
The sums of first-order planes are linear equations like the projections, and are solved together with them.
"""

import itertools

import numpy as np

from fedveil_bench.audit.attacks.planes import PlaneReplay, replay_planes
from fedveil_bench.audit.attacks.shadows import ShadowClients, regress
from fedveil_bench.audit.views import Mixture, View
from fedveil_core.arrays import Floats

_DRIFT_ROUNDS = (1.0, 4.0, 16.0, 64.0)
_VARIANCES = (0.03, 0.3, 3.0, 30.0)
_SHADOWS = 64
_DEPENDENT = 1e-3
"""Between unit directions that differ by less, the difference of the products is mostly encryption noise."""

Equations = tuple[Floats, Floats]
"""Some (count, parameters) directions, and one update's products with them."""


def mean_updates(view: View) -> dict[str, Floats]:
    """For each client that the party saw take part, the mean of its updates."""
    pairs = [(row, name) for row, mixture in enumerate(view.mixtures) for name in mixture.weights]
    values = np.array([mixture.value for mixture in view.mixtures])
    estimates = values if len(pairs) == len(values) else _separate(view, values, pairs)
    owners = np.array([name for _, name in pairs])
    return {name: estimates[owners == name].mean(axis=0) for name in dict.fromkeys(owners.tolist())}


def _separate(view: View, values: Floats, pairs: list[tuple[int, str]]) -> Floats:
    """Estimate one update for each pair of a mixture's index and one of its clients."""
    mixtures = view.mixtures
    admissions = [view.admissions.get((mixtures[row].round, name)) for row, name in pairs]
    norms = np.array([admission.norm if admission else 1.0 for admission in admissions])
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

    equations: dict[int, Equations] = {}
    for row, mixture in enumerate(mixtures):
        if inputs := view.rule_inputs.get(mixture.round):
            order = [list(mixture.weights).index(name) for name in inputs.clients]
            places = np.flatnonzero(rows == row)[order]
            estimates[places], directions, products = _fit_rule_inputs(view, mixture, estimates[places])
            equations |= {place: (directions, own) for place, own in zip(places, products, strict=True)}

    for place, (estimate, admission) in enumerate(zip(estimates, admissions, strict=True)):
        if admission:
            challenge = admission.directions(len(estimate)), admission.projections
            estimate += _correction(
                estimate, [challenge, *([equations[place]] if place in equations else [])]
            )
    return estimates


def _fit_rule_inputs(view: View, mixture: Mixture, estimates: Floats) -> tuple[Floats, Floats, Floats]:
    """Move one round's estimates toward updates that would have given the numbers that the rule got.

    Returns:
        The new estimates, the directions of first-order planes, and each client's products with those.
    """
    inputs, aggregate = view.rule_inputs[mixture.round], mixture.value
    directions: Floats = np.zeros((0, len(aggregate)))
    known: Floats = np.zeros((len(estimates), 0))
    if (planes := inputs.planes) is not None:
        updates = ShadowClients(view, _SHADOWS).updates(mixture)
        tried, vectors = np.vstack([updates, estimates]), inputs.plane_vectors
        replay = (
            replay_planes(view.setup, mixture, tried)
            if vectors is None
            else PlaneReplay(tried @ vectors.T, vectors)
        )
        # A user's rule may ask other things about the shadows than it did about the real cohort.
        if replay.numbers.shape[1] == planes.shape[1]:
            misses = planes - replay.numbers[_SHADOWS:]
            # What all clients miss alike is in the aggregate, and so in the estimates already.
            estimates = estimates + regress(replay.numbers[:_SHADOWS], updates, misses - misses.mean(axis=0))
            directions, known = replay.directions, planes[:, : len(replay.directions)]
    if (products := inputs.products_with(mixture)) is not None:
        misses = products - estimates @ aggregate
        estimates = estimates + np.outer(misses, aggregate / (aggregate @ aggregate))
    return estimates, directions, known


def _correction(estimate: Floats, equations: list[Equations]) -> Floats:
    """The shortest change after which `estimate` satisfies all the `equations`."""
    directions, products = map(np.concatenate, zip(*equations, strict=True))
    lengths = np.linalg.norm(directions, axis=1)
    lengths[lengths == 0] = 1
    misses = (products - directions @ estimate) / lengths
    return np.linalg.lstsq(directions / lengths[:, None], misses, rcond=_DEPENDENT)[0]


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
