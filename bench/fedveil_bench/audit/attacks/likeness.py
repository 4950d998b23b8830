"""Property inference by the key holder: which clients hold alike rows?"""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist

from fedveil_bench.audit.views import PlaneValues
from fedveil_core.arrays import Floats


def plane_dissimilarity(seen: Sequence[PlaneValues], names: Sequence[str]) -> Floats:
    """For each pair of `names`, a score that is higher if what was decrypted of their planes differs more.

    The values need no meaning for this. A sketch's secret rotation is the same for all clients of a round,
    so it keeps the distances between them.
    """
    totals, counts = np.zeros((2, len(names), len(names)))
    for _, group in itertools.groupby(seen, key=lambda each: each.round):
        by_place = {names.index(each.client): each.values.ravel() for each in group}
        values, pairs = np.array(list(by_place.values())), np.ix_(list(by_place), list(by_place))
        standard = values / np.maximum(values.std(axis=0), 1e-9)
        totals[pairs] += cdist(standard, standard, "sqeuclidean") / values.shape[1]
        counts[pairs] += 1
    return totals / np.maximum(counts, 1)
