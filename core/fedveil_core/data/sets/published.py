"""What the documentation of each named data set says of its values, as a declared schema."""

from typing import Any

from fedveil_core.config.declared import DeclaredColumn
from fedveil_core.data.sets import diabetes

_NUCLEI = {
    # Of the mean, the standard error and the worst value, rounded outwards.
    "radius": ((6, 29), (0, 3), (7, 37)),
    "texture": ((9, 40), (0, 5), (12, 50)),
    "perimeter": ((43, 190), (0, 22), (50, 260)),
    "area": ((140, 2600), (0, 550), (180, 4300)),
    "smoothness": ((0.05, 0.17), (0, 0.032), (0.07, 0.23)),
    "compactness": ((0, 0.35), (0, 0.14), (0, 1.1)),
    "concavity": ((0, 0.43), (0, 0.4), (0, 1.3)),
    "concave points": ((0, 0.21), (0, 0.053), (0, 0.3)),
    "symmetry": ((0.1, 0.31), (0, 0.08), (0.15, 0.67)),
    "fractal dimension": ((0.04, 0.1), (0, 0.03), (0.05, 0.21)),
}
_SURVEY = {
    "BMI": (12, 98),
    "GenHlth": (1, 5),
    "MentHlth": (0, 30),
    "PhysHlth": (0, 30),
    "Age": (1, 13),
    "Education": (1, 6),
    "Income": (1, 8),
}
"""The other questions are answered with 0 or 1."""

PUBLISHED: dict[str, dict[str, Any]] = {
    "breast-cancer": {
        "columns": [
            DeclaredColumn(name=form.format(name), range=ranges[at])
            for at, form in enumerate(("mean {}", "{} error", "worst {}"))
            for name, ranges in _NUCLEI.items()
        ]
    },
    "diabetes": {
        "columns": [DeclaredColumn(name=name, range=_SURVEY.get(name, (0, 1))) for name in diabetes.COLUMNS]
    },
    "synthetic": {"columns": [DeclaredColumn(name=name, range=(-5, 5)) for name in ("x1", "x2")]},
    "digits": {"range": (0, 16)},
    "mnist": {"range": (0, 255)},
    "cifar10": {"range": (0, 255)},
}
"""By `data.name`, the values of keys under [data]."""
