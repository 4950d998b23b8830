"""Property inference by the server: which classes does each client hold, and which clients are alike?

Shadow clients with known class shares train on the same global models. Their shares are regressed on the
numbers that the server would get about them, and the fit is applied to the real clients' numbers.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
from scipy.spatial.distance import cdist

from fedveil_bench.audit.attacks.shadows import ShadowClients, regress, replay_planes
from fedveil_bench.audit.views import Mixture, View
from fedveil_core.arrays import Floats

Features = Iterator[tuple[str, Floats, Floats]]
"""A client, some (shadows, numbers) features, and how far the client's own lie from the round's mean."""


def class_shares(view: View, shadows: ShadowClients) -> dict[str, Floats]:
    """For each client that took part, the share of its rows in each class."""
    known, real = defaultdict(list), defaultdict(list)
    for _, group in itertools.groupby(view.mixtures, key=lambda mixture: mixture.round):
        mixtures = list(group)
        features = _disclosed(view, mixtures[0], shadows) if mixtures[0].norms else _plain(mixtures, shadows)
        for name, of_shadows, deviation in features:
            known[name].append(of_shadows)
            real[name].append(deviation)
    shares, mean = shadows.class_shares, shadows.class_shares.mean(axis=0)
    return {name: mean + regress(np.hstack(known[name]), shares, np.hstack(real[name])) for name in real}


def dissimilarity(view: View, shares: Mapping[str, Floats]) -> Floats:
    """For each pair of the clients in `shares`, a score that is higher if their rows differ more.

    It adds up the distances between the guessed shares, the updates, the counterfactuals, and the updates'
    products with the rule's vectors.
    """
    names, guessed = list(shares), np.array(list(shares.values()))
    totals, counts = np.zeros((2, 3, len(names), len(names)))
    for inputs in view.rule_inputs.values():
        if not shares.keys() >= set(inputs.clients):
            continue
        places = [names.index(name) for name in inputs.clients]
        apart = None if inputs.products is None else cdist(inputs.products, inputs.products, "sqeuclidean")
        for kind, distances in enumerate((inputs.squared_distances, inputs.counterfactual_distances, apart)):
            if distances is not None:
                totals[kind][np.ix_(places, places)] += _standardised(distances)
                counts[kind][np.ix_(places, places)] += 1
    return _standardised(cdist(guessed, guessed)) + (totals / np.maximum(counts, 1)).sum(axis=0)


def _plain(updates: list[Mixture], shadows: ShadowClients) -> Features:
    """Without encryption, every coordinate of an update is a feature."""
    mean = np.mean([update.value for update in updates], axis=0)
    for update in updates:
        (name,) = update.weights
        yield name, shadows.updates(update), update.value - mean


def _disclosed(view: View, mixture: Mixture, shadows: ShadowClients) -> Features:
    """Under encryption, the features are each client's norm, and what the rule is told of it."""
    updates, inputs = shadows.updates(mixture), view.rule_inputs.get(mixture.round)
    features = [(np.linalg.norm(updates, axis=1), np.array(list(mixture.norms.values())))]
    if inputs and inputs.planes is not None:
        features.append((replay_planes(view.setup, mixture, updates), inputs.planes))
    if inputs and inputs.vectors is not None and inputs.products is not None:
        features.append((updates @ inputs.vectors.T, inputs.products))
    if inputs and (products := inputs.products_with(mixture)) is not None:
        features.append((updates @ mixture.value, products))
    known, real = (np.column_stack(side) for side in zip(*features, strict=True))
    for name, deviation in zip(mixture.norms, real - real.mean(axis=0), strict=True):
        yield name, known, deviation


def _standardised(distances: Floats) -> Floats:
    pairs = distances[np.triu_indices(len(distances), 1)]
    return (distances - pairs.mean()) / (pairs.std() or 1.0)
