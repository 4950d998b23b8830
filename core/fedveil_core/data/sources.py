"""Finds the configured data set, and parses its files once in each process."""

import functools
import os
import re
from pathlib import Path

import numpy as np

from fedveil_core.config.data import DataConfig
from fedveil_core.data.dataset import Dataset
from fedveil_core.data.sets.cifar import find_cifar, read_cifar
from fedveil_core.data.sets.diabetes import LABEL, read_diabetes
from fedveil_core.data.sets.downloads import OFFICIAL_FILES, fetch
from fedveil_core.data.sets.embedded import breast_cancer, digits, synthetic
from fedveil_core.data.sets.mnist import find_mnist, read_mnist
from fedveil_core.data.tables.labels import find_classes, read_labels
from fedveil_core.data.tables.records import Dialect, dialect_of
from fedveil_core.data.tables.table import read_table
from fedveil_core.data.tables.text import name_key, quoted
from fedveil_core.errors import InputError
from fedveil_core.storage.cache import Stamp, stamp
from fedveil_core.storage.files import reading

EMBEDDED = {"breast-cancer": breast_cancer, "digits": digits, "synthetic": synthetic}
"""The data sets that come with the installed packages, and so need no file."""


def load_dataset(data: DataConfig) -> Dataset:
    """Return the data set that `data` names, downloading it if need be."""
    _check_keys(data)
    if data.name in EMBEDDED:
        return EMBEDDED[data.name]()
    path = fetch(data.name) if data.path is None else Path(os.path.expanduser(data.path))
    if not os.path.exists(path):
        raise InputError(f'data.path = "{data.path}": there is no file or folder {path.absolute()}.')
    return _read(data.name, path, source_files(data.name, path), data.label or "", dialect_of(data))


def source_files(name: str, path: Path) -> tuple[Stamp, ...]:
    """Return the files at or under `path` that the data set `name` is read from."""
    with reading(path):
        files = find_mnist(path) if name == "mnist" else find_cifar(path) if name == "cifar10" else [path]
    return tuple(map(stamp, files))


def local_copies(folder: Path) -> dict[str, Path]:
    """Map each data set that would be downloaded to the entry of `folder` whose name begins with its own."""
    with reading(folder):
        entries = sorted(folder.absolute().iterdir())
    copies = {}
    for name in OFFICIAL_FILES:
        found = [entry for entry in entries if re.sub(r"[-_ ]", "", entry.name.lower()).startswith(name)]
        found = [entry for entry in found if not entry.name.lower().replace("-", "").startswith("cifar100")]
        if len(found) > 1:
            raise InputError(
                f"{folder} holds both {found[0].name} and {found[1].name}. Keep one copy of {name}."
            )
        if found:
            copies[name] = found[0]
    if not copies:
        raise InputError(
            f"{folder} holds no data set. Begin the name of each file or folder with one of: "
            f"{', '.join(OFFICIAL_FILES)}."
        )
    return copies


def _check_keys(data: DataConfig) -> None:
    if data.path == "":
        raise InputError("data.path is empty. Name a file or folder, or leave the key out.")
    if data.name == "table":
        if not data.path or not data.label:
            raise InputError(
                'data.name = "table" needs data.path, a CSV, TSV or xlsx file, and data.label, the '
                "column to predict."
            )
        return
    unused = {
        "path": data.path and data.name in EMBEDDED,
        "label": data.label and name_key(data.label) != name_key(LABEL if data.name == "diabetes" else ""),
        "ignore": data.ignore,
        "categorical": data.categorical,
    }
    for key, is_set in unused.items():
        if is_set:
            raise InputError(
                f'data.{key} has no meaning for data.name = "{data.name}". To read a file of your own, '
                f'set data.name = "table"; otherwise remove data.{key}.'
            )


@functools.lru_cache(maxsize=4)
def _read(name: str, path: Path, files: tuple[Stamp, ...], label: str, dialect: Dialect) -> Dataset:
    if name == "mnist":
        return read_mnist([file.path for file in files])
    if name == "cifar10":
        return read_cifar(path, files)
    if name == "diabetes":
        return read_diabetes(path, dialect)
    return _read_own_table(path, label, dialect)


def _read_own_table(path: Path, label: str, dialect: Dialect) -> Dataset:
    table = read_table(path, [label], dialect)
    class_names, notes = find_classes(table, label), list(table.notes)
    rows, labels = read_labels(table, label, class_names, notes)
    cells = table.column(label)
    lone = np.bincount(labels).argmin()
    if (labels == lone).sum() == 1:
        raise InputError(
            f"{table.where(rows[labels == lone][0], cells)}: no other row has the class "
            f"{quoted(class_names[lone])}. Correct it if it is a slip, delete the row if it is a total or "
            "a note, or add rows of that class."
        )
    return Dataset(rows, labels, class_names, label=cells.name, table=table, notes=tuple(notes))
