"""Shares rows among the honest clients."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.cluster.vq import vq
from threadpoolctl import threadpool_limits

from fedveil_core.arrays import Floats, Ints
from fedveil_core.data.rows import Rows

FEWEST_ROWS = 4
"""No client trains on fewer rows."""
_KMEANS_SAMPLE = 1000


class Regions(Protocol):
    """The part of the data's distribution that each client draws its rows from."""

    def owners(self, rows: Rows) -> Ints:
        """Return the client that each row belongs to."""

    def distances(self, rows: Rows, client: int) -> Floats:
        """Return how far each row lies from the region of `client`; smaller is more typical."""


class Clusters:
    """Client k has the k-th centre of each class; a class with few distinct rows has fewer centres."""

    def __init__(self, rows: Rows, clients: int, rng: np.random.Generator) -> None:
        from sklearn.cluster import KMeans

        self.centres: dict[int, Floats] = {}
        # With threads, k-means sums in an order that varies, and starts OpenMP, which a fork breaks.
        with threadpool_limits(1):
            for label in np.unique(rows.y):
                members = np.flatnonzero(rows.y == label)[: max(_KMEANS_SAMPLE, 4 * clients)]
                sample = np.asarray(rows.x)[members]
                count = min(clients, len({row.tobytes() for row in sample.round(3) + 0.0}))
                kmeans = KMeans(count, n_init=1, max_iter=30, random_state=int(rng.integers(2**32)))
                self.centres[int(label)] = rng.permutation(kmeans.fit(sample).cluster_centers_)

    def owners(self, rows: Rows) -> Ints:
        owners = np.zeros(len(rows), np.int64)
        for label, centres in self.centres.items():
            if (members := rows.y == label).any():
                owners[members] = vq(rows.x[members], centres, check_finite=False)[0]
        return owners

    def distances(self, rows: Rows, client: int) -> Floats:
        distances = np.full(len(rows), np.inf)
        for label, centres in self.centres.items():
            members = rows.y == label
            distances[members] = np.linalg.norm(rows.x[members] - centres[client % len(centres)], axis=1)
        return distances


@dataclass(frozen=True)
class Sectors:
    """Equal angles around the origin of the plane."""

    clients: int

    def owners(self, rows: Rows) -> Ints:
        return self._position(rows).astype(np.int64) % self.clients

    def distances(self, rows: Rows, client: int) -> Floats:
        apart = np.abs(self._position(rows) - (client + 0.5))
        return np.minimum(apart, self.clients - apart)

    def _position(self, rows: Rows) -> Floats:
        x = np.asarray(rows.x)
        return np.arctan2(x[:, 1], x[:, 0]) / (2 * np.pi) % 1 * self.clients


@dataclass(frozen=True)
class ClassShares:
    """`shares[c, k]` of class c goes to client k. The rows must come in random order."""

    shares: Floats

    def owners(self, rows: Rows) -> Ints:
        owners = np.zeros(len(rows), np.int64)
        for label, shares in enumerate(self.shares):
            members = np.flatnonzero(rows.y == label)
            positions = (np.arange(len(members)) + 0.5) / max(1, len(members))
            owners[members] = np.searchsorted(np.cumsum(shares)[:-1], positions)
        return owners

    def distances(self, rows: Rows, client: int) -> Floats:
        return -self.shares[rows.y, client]


@dataclass(frozen=True)
class Even:
    """Deals the rows out like cards, class by class."""

    clients: int

    def owners(self, rows: Rows) -> Ints:
        owners = np.empty(len(rows), np.int64)
        owners[np.argsort(rows.y, kind="stable")] = np.arange(len(rows)) % self.clients
        return owners

    def distances(self, rows: Rows, client: int) -> Floats:
        return np.zeros(len(rows))


def share_training_rows(regions: Regions, rows: Rows, clients: int) -> list[Ints]:
    """Give every row to one client. One with too few takes the most typical rows that others can spare."""
    owners = regions.owners(rows)
    sizes = np.bincount(owners, minlength=clients)
    for client in np.flatnonzero(sizes < FEWEST_ROWS):
        for row in np.argsort(regions.distances(rows, int(client)), kind="stable"):
            if sizes[owners[row]] > FEWEST_ROWS:
                sizes[owners[row]] -= 1
                sizes[client] += 1
                owners[row] = client
                if sizes[client] == FEWEST_ROWS:
                    break
    return _members(owners, clients)


def share_test_rows(regions: Regions, rows: Rows, clients: int) -> list[Ints]:
    """A client whose region holds no test row is given the most typical ones, which others keep too."""
    return [
        own if len(own) else np.argsort(regions.distances(rows, client), kind="stable")[:FEWEST_ROWS]
        for client, own in enumerate(_members(regions.owners(rows), clients))
    ]


def _members(owners: Ints, clients: int) -> list[Ints]:
    ends = np.cumsum(np.bincount(owners, minlength=clients))[:-1]
    return list(np.split(np.argsort(owners, kind="stable"), ends))
