"""The key holder's attack: which of the validation rows does a client also hold?"""

import itertools
from collections.abc import Sequence

import numpy as np

from fedveil_bench.audit.views import PlaneValues
from fedveil_core.arrays import Floats
from fedveil_core.planes.reduction import softmax


def overlap_scores(seen: Sequence[PlaneValues], rows: int) -> dict[str, Floats]:
    """Score each validation row for each client by how much better than the others its model fits the row.

    Sums over the rows add nothing, since they give no way to tell one row from another. Nor do first-order
    sketches, whose buckets the key holder gets secretly rotated, and without knowing their rows.
    """
    scores: dict[str, Floats] = {each.client: np.zeros(rows) for each in seen}
    for _, group in itertools.groupby(seen, key=lambda each: each.round):
        by_row = [each for each in group if each.labels is not None]
        if len(by_row) < 2:
            continue
        labels, classes = by_row[0].labels, by_row[0].classes
        logits = np.array([each.values[:classes].T for each in by_row])
        consensus, members = logits.mean(axis=0), np.eye(classes)[labels]
        gains = np.einsum("nkc,kc->nk", logits - consensus, members - softmax(consensus))
        # A client with many rows of a class fits all of that class better.
        gains -= (gains @ members / np.maximum(members.sum(axis=0), 1))[:, labels]
        for each, gain in zip(by_row, gains / np.maximum(gains.std(axis=0), 1e-9) ** 0.5, strict=True):
            scores[each.client] += gain
    return scores
