"""The key holder's attack: which of the validation rows does a client also hold?"""

import itertools
from collections.abc import Sequence

import numpy as np

from fedveil_bench.audit.views import Reading
from fedveil_core.arrays import Floats
from fedveil_core.planes.axes import softmax


def overlap_scores(readings: Sequence[Reading], rows: int) -> dict[str, Floats]:
    """Score each validation row for each client by how much better than the others its model fits the row.

    A reading without per-row values adds nothing: it gives no way to tell one row from another.
    """
    scores: dict[str, Floats] = {reading.client: np.zeros(rows) for reading in readings}
    for _, group in itertools.groupby(readings, key=lambda reading: reading.round):
        by_row = [reading for reading in group if reading.labels is not None]
        if len(by_row) < 2:
            continue
        labels, classes = by_row[0].labels, by_row[0].classes
        logits = np.array([reading.values[:classes].T for reading in by_row])
        consensus, members = logits.mean(axis=0), np.eye(classes)[labels]
        gains = np.einsum("nkc,kc->nk", logits - consensus, members - softmax(consensus))
        # A client with many rows of a class fits all of that class better.
        gains -= (gains @ members / np.maximum(members.sum(axis=0), 1))[:, labels]
        for reading, gain in zip(by_row, gains / np.maximum(gains.std(axis=0), 1e-9) ** 0.5, strict=True):
            scores[reading.client] += gain
    return scores
