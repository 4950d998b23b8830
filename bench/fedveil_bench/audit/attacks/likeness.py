"""Property inference by the key holder: which clients hold alike rows?"""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist

from fedveil_bench.audit.views import PlaneValues
from fedveil_core.arrays import Floats
from fedveil_core.planes.first_order import BUCKETS


def plane_dissimilarity(seen: Sequence[PlaneValues], names: Sequence[str]) -> Floats:
    """For each pair of `names`, a score that is higher if what was decrypted of their planes differs more.

    The values need no meaning for this. A sketch's secret rotation is the same for all clients of a round,
    so it keeps the distances between them.
    """
    totals, counts = np.zeros((2, len(names), len(names)))
    for _, group in itertools.groupby(seen, key=lambda each: each.round):
        cohort = list(group)
        places, values = [names.index(each.client) for each in cohort], _standardised(cohort)
        totals[np.ix_(places, places)] += cdist(values, values, "sqeuclidean") / values.shape[1]
        counts[np.ix_(places, places)] += 1
    return totals / np.maximum(counts, 1)


def _standardised(cohort: Sequence[PlaneValues]) -> Floats:
    """(clients, values), each divided by its spread. A sketch has one spread, which no rotation changes."""
    values = np.array([np.append(each.products, each.values) for each in cohort])
    variances, start = values.var(axis=0), values.shape[1] - BUCKETS * cohort[0].sketches
    variances[start:] = variances[start:].reshape(-1, BUCKETS).mean(axis=1).repeat(BUCKETS)
    return values / np.sqrt(np.maximum(variances, 1e-18))
