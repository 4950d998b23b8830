"""Fits an encoder on validation rows, and on nothing else."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedveil_core.arrays import Ints
from fedveil_core.config.data import DataConfig
from fedveil_core.data import features
from fedveil_core.data.dataset import Dataset
from fedveil_core.data.encoder import Backbone, Encoder
from fedveil_core.data.rows import Rows
from fedveil_core.data.sources import dialect_of, load_dataset
from fedveil_core.data.tables.columns import Column, fit_columns, read_columns
from fedveil_core.errors import InputError

_INDICATOR_SCALE = 0.5


def fit_table(data: DataConfig) -> tuple[Encoder, Rows]:
    """Read all of `data.path` as the validation rows, and fit on them the encoder that every site gets."""
    dataset = load_dataset(data)
    everything, notes = np.arange(len(dataset.labels)), list(dataset.notes)
    encoder, values = fit_encoder(dataset, data, everything, everything, notes)
    for note in notes:
        logging.getLogger("fedveil.data").warning("warning: %s", note)
    return encoder, Rows(encoder.encode(values), dataset.labels.copy())


def fit_encoder(
    dataset: Dataset, data: DataConfig, used: Ints, validation: Ints, notes: list[str]
) -> tuple[Encoder, NDArray[Any]]:
    """Fit on the rows `used[validation]`. Also return all `used` rows, ready for `Encoder.encode`."""
    if data.features == "pretrained" and not dataset.holds_images:
        raise InputError(
            f'data.features = "pretrained" needs images, and {data.name} is a table. Use "auto".'
        )
    values = dataset.values[used]
    schema: tuple[Column, ...] = ()
    backbone = Backbone(data.pretrained, data.pixels) if data.features == "pretrained" else None
    if dataset.table:
        schema = fit_columns(dataset.table, values[validation], data, notes)
        values = read_columns(dataset.table, schema, values, notes)
    elif backbone:
        values = backbone.extract(values)
    elif not dataset.holds_images:
        medians = np.median(values[validation], axis=0).tolist()
        schema = tuple(
            Column(name, fill=median) for name, median in zip(dataset.columns, medians, strict=True)
        )

    sample = values[validation]
    if schema:
        feature_map = features.standardise_columns(sample)
        # By its own spread a rare category would be clipped, and would outweigh the numbers.
        indicators = [bool(column.categories) for column in schema for _ in column.feature_names]
        feature_map = replace(feature_map, scale=np.where(indicators, _INDICATOR_SCALE, feature_map.scale))
        if data.features == "pca":
            feature_map = features.principal_components(sample, data.components, scale=feature_map.scale)
    elif data.features in ("auto", "raw"):
        feature_map = features.standardise_channels(sample)
    else:
        feature_map = features.principal_components(sample, data.components)
    shape = dataset.values.shape[1:] if dataset.holds_images else None
    encoder = Encoder(
        dataset.label, dataset.class_names, schema, feature_map, shape, backbone, dialect_of(data)
    )
    return encoder, values
