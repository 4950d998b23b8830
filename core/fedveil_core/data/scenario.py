"""Who holds which rows in a simulated federation."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedveil_core.arrays import Ints
from fedveil_core.config import Config
from fedveil_core.config.data import DataConfig
from fedveil_core.data import partition
from fedveil_core.data.dataset import Dataset
from fedveil_core.data.encoder import Encoder
from fedveil_core.data.features import principal_components
from fedveil_core.data.fitting import fit_encoder
from fedveil_core.data.lazy import joined
from fedveil_core.data.rows import Rows, Task
from fedveil_core.data.sources import load_dataset
from fedveil_core.data.splits import split_rows
from fedveil_core.data.verbatim import Schema, Verbatim
from fedveil_core.errors import InputError
from fedveil_core.seeds import seeded

_CLUSTERING_COMPONENTS = 32
_EXAMPLES = 8


@dataclass(frozen=True)
class Scenario:
    """The rows that each party holds.

    Equal configs may get the very same scenario, so copy its arrays before changing them.
    """

    task: Task
    clients: dict[str, Rows]
    validation: Rows
    test: Rows | None
    train: Rows
    """All the honest clients' rows."""
    client_tests: dict[str, Rows]
    """For each honest client, the test rows that come from its distribution."""
    uncovered: str | None
    """The client whose region the validation rows miss."""
    notes: list[str]
    """Warnings and provenance, for the summary."""
    encoder: Schema

    @property
    def held_out(self) -> Rows:
        """The rows that a model is measured on: the test rows, or without any the validation rows."""
        return self.validation if self.test is None else self.test

    @classmethod
    def of_sites(
        cls,
        encoder: Schema,
        clients: dict[str, Rows],
        validation: Rows,
        test: Rows | None,
        *,
        attackers: int,
        notes: Sequence[str] = (),
    ) -> "Scenario":
        """Clients who bring their own rows, of whom the last `attackers` attack."""
        honest = list(clients.values())[: len(clients) - attackers]
        train = Rows(joined([rows.x for rows in honest]), np.concatenate([rows.y for rows in honest]))
        task = encoder.task
        if isinstance(encoder, Verbatim):
            task = replace(task, examples=np.array(validation.x[:_EXAMPLES]))
        return cls(task, clients, validation, test, train, {}, None, list(notes), encoder)


def load_scenario(config: Config) -> Scenario:
    """Load the configured data set, split it, and share its training rows among the clients."""
    data, dataset = config.data, load_dataset(config.data)
    if data.features == "auto" and dataset.holds_images and config.model.name == "quadratic":
        data = data.model_copy(update={"features": "pca"})
    return _build(dataset, data, config.seed, tuple(config.client_names), config.attackers)


@functools.lru_cache(maxsize=2)
def _build(dataset: Dataset, data: DataConfig, seed: int, names: tuple[str, ...], attackers: int) -> Scenario:
    honest = len(names) - attackers
    if data.uncovered_client and data.partition != "cluster":
        raise InputError(
            f'data.uncovered_client needs data.partition = "cluster": under "{data.partition}" a '
            "client has no region of its own to leave out of the validation rows."
        )
    if data.uncovered_client and honest < 2:
        raise InputError("data.uncovered_client needs at least two honest clients. Raise clients.")
    split = split_rows(dataset, data, seed)
    if len(split.train) < honest * partition.FEWEST_ROWS:
        raise InputError(
            f"{len(split.train):,} training rows are too few for {honest:,} honest clients, who need "
            f"{partition.FEWEST_ROWS} each. Lower clients or data.validation_rows, or "
            + ("raise data.max_rows." if data.max_rows == len(split.train) else "use more data.")
        )
    # From here on, rows are numbered by their position in `used`.
    used = np.concatenate([split.validation, split.train, split.test])
    labels = dataset.labels[used]
    ends = np.cumsum([len(split.validation), len(split.train)])
    validation, train, test = np.split(np.arange(len(used)), ends)

    encoder, values, notes = fit_encoder(dataset, data, used, validation)
    points = Rows(_coordinates(data, encoder, values, validation), labels)
    regions = _regions(data, points.take(train), honest, len(dataset.class_names), seed)
    if data.uncovered_client:
        _uncover(regions.owners(points) == 0, labels, validation, train)
        encoder, values, notes = fit_encoder(dataset, data, used, validation)
    shares = partition.share_training_rows(regions, points.take(train), honest)
    test_shares = partition.share_test_rows(regions, points.take(test), honest)
    del points
    size = len(train) // honest
    shares += [seeded(seed, "attacker", number).permutation(len(train))[:size] for number in range(attackers)]

    validation_rows, train_rows, test_rows = (
        Rows(encoder.encode(values[part]), labels[part]) for part in (validation, train, test)
    )
    return Scenario(
        task=encoder.task,
        clients=dict(zip(names, map(train_rows.take, shares), strict=True)),
        validation=validation_rows,
        test=test_rows,
        train=train_rows,
        client_tests=dict(zip(names[:honest], map(test_rows.take, test_shares), strict=True)),
        uncovered=names[0] if data.uncovered_client else None,
        notes=notes,
        encoder=encoder,
    )


def _coordinates(data: DataConfig, encoder: Encoder, values: NDArray[Any], validation: Ints) -> NDArray[Any]:
    """Return the rows in the coordinates in which the clients' regions are drawn."""
    if data.partition != "cluster":
        return np.empty((len(values), 0))
    if data.name == "synthetic":
        return values
    if len(encoder.task.input_shape) > 1:
        return principal_components(values[validation], _CLUSTERING_COMPONENTS).apply(values)
    return encoder.encode(values)


def _regions(data: DataConfig, train: Rows, clients: int, classes: int, seed: int) -> partition.Regions:
    rng = seeded(seed, "partition")
    if data.partition == "iid":
        return partition.Even(clients)
    if data.partition == "dirichlet":
        return partition.ClassShares(rng.dirichlet(np.full(clients, data.alpha), classes))
    if data.name == "synthetic":
        return partition.Sectors(clients)
    return partition.Clusters(train, clients, rng)


def _uncover(inside: NDArray[np.bool_], labels: Ints, validation: Ints, train: Ints) -> None:
    """Trade, in place, each validation row inside the region for a training row of its class from outside."""
    for label in np.unique(labels):
        leaving = np.flatnonzero(inside[validation] & (labels[validation] == label))
        entering = np.flatnonzero(~inside[train] & (labels[train] == label))[: len(leaving)]
        if len(entering) < len(leaving):
            raise InputError(
                "data.uncovered_client: too few rows lie outside the first client's region to fill the "
                "validation rows. Lower data.validation_rows, or raise clients or data.max_rows."
            )
        validation[leaving], train[entering] = train[entering], validation[leaving]
