"""CDC Diabetes Health Indicators."""

from pathlib import Path

import numpy as np

from fedveil_core.data.dataset import Dataset
from fedveil_core.data.tables.labels import read_labels
from fedveil_core.data.tables.records import Dialect
from fedveil_core.data.tables.table import read_table
from fedveil_core.errors import InputError
from fedveil_core.seeds import seeded

LABEL = "Diabetes_binary"
COLUMNS = (
    *("HighBP", "HighChol", "CholCheck", "BMI", "Smoker", "Stroke", "HeartDiseaseorAttack", "PhysActivity"),
    *("Fruits", "Veggies", "HvyAlcoholConsump", "AnyHealthcare", "NoDocbcCost", "GenHlth", "MentHlth"),
    *("PhysHlth", "DiffWalk", "Sex", "Age", "Education", "Income"),
)

_FULL_SURVEY_ROWS = 253_680


def read_diabetes(path: Path, dialect: Dialect) -> Dataset:
    """Read the balanced file as it is; from the full survey, draw a balanced set of the same size."""
    table = read_table(path, [LABEL, *COLUMNS], dialect)
    _, *columns = (table.column(name, asked_by='data.name = "diabetes"') for name in (LABEL, *COLUMNS))
    notes = list(table.notes)
    rows, labels = read_labels(table, LABEL, ["0", "1"], notes)
    if len(np.unique(labels)) < 2:
        raise InputError(f"{path} has only one class in {LABEL}: it is not the whole file.")
    if len(table) == _FULL_SURVEY_ROWS:
        rng, size = seeded(0, "diabetes"), np.bincount(labels).min()
        kept = np.concatenate([rng.permutation(np.flatnonzero(labels == label))[:size] for label in (0, 1)])
        rows, labels = rows[kept], labels[kept]
        notes.append(f"Diabetes is a balanced sample of {len(rows):,} rows of the full survey.")
    values = np.column_stack([table.numbers(cells, rows) for cells in columns])
    if len(empty := np.argwhere(np.isnan(values))):
        raise InputError(
            f"{table.where(rows[empty[0, 0]], columns[empty[0, 1]])} is empty, and the published file has no "
            'empty cell. Copy it again, or read it with data.name = "table".'
        )
    return Dataset(values, labels, ["0", "1"], COLUMNS, LABEL, notes=tuple(notes))
