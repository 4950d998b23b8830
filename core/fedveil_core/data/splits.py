"""The stratified split into training, validation and test rows."""

from typing import NamedTuple

import numpy as np

from fedveil_core.arrays import Ints
from fedveil_core.config.data import DataConfig
from fedveil_core.data.dataset import Dataset
from fedveil_core.data.sites import SERVER, Pooled
from fedveil_core.errors import InputError
from fedveil_core.seeds import seeded

_TEST_SHARE = 0.2
_VALIDATION_ROWS = 256
_FEWEST_CAPPED_TEST_ROWS = 2000


class Split(NamedTuple):
    """Disjoint row numbers, each set in random order."""

    train: Ints
    validation: Ints
    test: Ints


def usual_validation_rows(data: DataConfig) -> int:
    return 88 if data.name == "breast-cancer" else _VALIDATION_ROWS


def _held_out(data: DataConfig, default: int) -> int:
    """How many validation rows to set aside. Drawing many synthetic ones must not cost real ones."""
    wanted = data.validation_rows or default
    return min(wanted, default) if data.synthetic_validation else wanted


def split_rows(dataset: Dataset, data: DataConfig, seed: int) -> Split:
    labels, classes = dataset.labels, len(dataset.class_names)
    rng = seeded(seed, "split")
    everything = np.arange(len(labels))
    if dataset.test_start is None:
        test, rest = _draw(everything, labels, round(_TEST_SHARE * len(labels)), rng)
    else:
        test, rest = rng.permutation(everything[dataset.test_start :]), everything[: dataset.test_start]

    default = min(usual_validation_rows(data), len(labels) // 5)
    wanted = _held_out(data, max(default, classes))
    if wanted < classes:
        raise InputError(
            f"data.validation_rows = {wanted} cannot hold a row of each of the {classes} classes. "
            f"Raise it to at least {classes}."
        )
    if wanted >= len(rest) or not len(test):
        raise InputError(
            f"{data.name} has {len(labels):,} rows: after {len(test):,} test rows and {wanted:,} validation "
            "rows, none is left to train on. Lower data.validation_rows, or use more data."
        )
    validation, train = _draw(rest, labels, wanted, rng, every_class=True)

    if data.max_rows is not None and data.max_rows < len(train):
        in_proportion = round(len(test) * data.max_rows / len(train))
        test, _ = _draw(test, labels, min(len(test), max(in_proportion, _FEWEST_CAPPED_TEST_ROWS)), rng)
        train, _ = _draw(train, labels, data.max_rows, rng)
    split = Split(train, validation, test)
    return split if data.fold is None else _cross_validate(split, labels, data, seed)


def split_sites(pooled: Pooled, data: DataConfig, seed: int) -> Split:
    """The server's file gives the validation and test rows. Without one, the sites give up some of theirs."""
    dataset, rng = pooled.dataset, seeded(seed, "split")
    labels, classes = dataset.labels, len(dataset.class_names)
    own, apart = pooled.owners == SERVER, pooled.for_testing
    if own.any():
        rows, test = np.flatnonzero(own & ~apart), np.flatnonzero(own & apart)
        default = len(rows) if len(test) else min(_VALIDATION_ROWS, len(rows) // 2)
        validation, rest = draw_validation(rows, labels, _held_out(data, max(default, classes)), rng)
        return Split(np.flatnonzero(~own & ~apart), validation, rng.permutation(test) if len(test) else rest)

    tests = []
    for site in np.unique(pooled.owners):
        rows = np.flatnonzero(pooled.owners == site)
        share = round(_TEST_SHARE * len(rows))
        tests.append(rows[apart[rows]] if apart[rows].any() else _draw(rows, labels, share, rng)[0])
    test = rng.permutation(np.concatenate(tests))
    wanted = _held_out(data, max(min(_VALIDATION_ROWS, len(labels) // 5), classes))
    validation, train = draw_validation(np.setdiff1d(np.arange(len(labels)), test), labels, wanted, rng)
    return Split(np.sort(train), validation, test)


def draw_validation(rows: Ints, labels: Ints, count: int, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """Return `count` of the `rows`, with every class among them, and the rest."""
    if not (classes := len(np.unique(labels[rows]))) <= count <= len(rows):
        raise InputError(
            f"{count:,} validation rows cannot be drawn from {len(rows):,} rows of {classes} classes. Set "
            f"data.validation_rows between {classes} and {len(rows):,}."
        )
    return _draw(rows, labels, count, rng, every_class=True)


def _cross_validate(plain: Split, labels: Ints, data: DataConfig, seed: int) -> Split:
    """Deal the rows of the plain split into folds, class by class, so that each is a test row once."""
    rows = seeded(seed, "folds").permutation(np.concatenate(plain))
    rows = rows[np.argsort(labels[rows], kind="stable")]
    held_out = np.arange(len(rows)) % data.folds == data.fold
    if len(rows) < data.folds or len(plain.validation) >= np.sum(~held_out):
        raise InputError(
            f"{len(rows):,} rows are too few for data.folds = {data.folds} and {len(plain.validation):,} "
            "validation rows. Change data.folds, or lower data.validation_rows."
        )
    rng = seeded(seed, "fold", data.fold or 0)
    validation, train = _draw(rows[~held_out], labels, len(plain.validation), rng, every_class=True)
    if data.max_rows is not None and data.max_rows < len(train):
        train, _ = _draw(train, labels, data.max_rows, rng)
    return Split(train, validation, rng.permutation(rows[held_out]))


def _draw(
    rows: Ints, labels: Ints, count: int, rng: np.random.Generator, *, every_class: bool = False
) -> tuple[Ints, Ints]:
    """Return `count` rows with the class shares of `rows`, and the rest.

    scikit-learn's stratified split refuses a class of one row, and may leave a rare class out.
    """
    rows = rng.permutation(rows)
    own = labels[rows]
    sizes = np.bincount(own)
    exact = sizes * count / len(rows)
    quota = np.maximum(exact.astype(np.int64), (sizes > 0) & every_class)
    while quota.sum() < count:
        quota[np.argmax(exact - quota)] += 1
    while quota.sum() > count:
        quota[np.argmax(quota)] -= 1
    drawn = np.zeros(len(rows), bool)
    for label, size in enumerate(quota):
        drawn[np.flatnonzero(own == label)[:size]] = True
    # Shuffled again, as the first rows of each class are not evenly spread over the first order.
    return rng.permutation(rows[drawn]), rng.permutation(rows[~drawn])
