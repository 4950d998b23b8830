"""The data sets that need no download."""

import functools

import numpy as np

from fedveil_core.data.dataset import Dataset
from fedveil_core.seeds import seeded


@functools.cache
def breast_cancer() -> Dataset:
    from sklearn.datasets import load_breast_cancer

    source = load_breast_cancer()
    classes, columns = source.target_names.tolist(), tuple(source.feature_names.tolist())
    return Dataset(source.data, source.target.astype(np.int64), classes, columns, "diagnosis")


@functools.cache
def digits() -> Dataset:
    from sklearn.datasets import load_digits

    source = load_digits()
    images = source.images[:, None].astype(np.uint8)
    return Dataset(images, source.target.astype(np.int64), list("0123456789"))


@functools.cache
def synthetic() -> Dataset:
    """Points in a square, on either side of its diagonal."""
    points = seeded(0, "synthetic").uniform(-5, 5, (5000, 2))
    return Dataset(points, (points[:, 0] > points[:, 1]).astype(np.int64), ["0", "1"], ("x1", "x2"))
