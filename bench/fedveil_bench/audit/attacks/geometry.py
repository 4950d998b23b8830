"""What norms and pairwise distances say about a round's updates: their inner products."""

import numpy as np

from fedveil_bench.audit.views import Mixture, View
from fedveil_core.arrays import Floats


def inner_products(norms: Floats, squared_distances: Floats) -> Floats:
    """The (clients, clients) products of the updates, by the law of cosines."""
    return (norms[:, None] ** 2 + norms**2 - squared_distances) / 2


def products_with_aggregate(view: View, mixture: Mixture) -> Floats | None:
    """Each update's product with the aggregate, in the cohort's order; None if the rule got no distances.

    This is exact for a weighted sum. A statistic is taken for a multiple of its members' mean.
    """
    inputs = view.rule_inputs.get(mixture.round)
    if inputs is None or inputs.squared_distances is None or not mixture.value.any():
        return None
    norms = view.norms(mixture.round, inputs.clients)
    weights = np.array([mixture.weights[name] for name in inputs.clients])
    products = inner_products(norms, inputs.squared_distances) @ weights
    return products * (mixture.value @ mixture.value) / max(weights @ products, 1e-18)
