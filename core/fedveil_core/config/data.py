"""The `[data]` table."""

import io
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from fedveil_core.config.declared import Columns, Range, Shape
from fedveil_core.config.names import checked_names
from fedveil_core.config.section import Section, one_of

DATA_SETS = ("breast-cancer", "diabetes", "digits", "mnist", "cifar10", "synthetic")
FILE_FORMS = ("table", "arrays", "images")
GIVEN = "given"
"""The `data.name` and `model.name` of a run of `fedveil.simulate`, which is handed both as objects."""

_PARTITION_KEYS = ("partition", "alpha", "uncovered_client", "max_rows", "fold", "folds")


def typed_items(text: str, brackets: str = "[]") -> list[str]:
    """A list as it is typed after --set, where the shell has often taken the quotes."""
    inner = text[1:-1] if text[:1] + text[-1:] == brackets else text
    return [item.strip() for item in inner.split(",") if item.strip()]


def _names(value: Any) -> tuple[str, ...]:
    value = typed_items(value) if isinstance(value, str) else value
    if isinstance(value, list | tuple) and all(isinstance(name, str) for name in value):
        return tuple(value)
    raise ValueError('must be a list of column names or other texts in quotes, such as ["id", "7"].')


def _label(value: Any) -> str | tuple[str, ...] | None:
    if value is None or isinstance(value, str):
        return value
    names = _names(value)
    return names[0] if len(names) == 1 else names


def _known_encoding(name: str | None) -> str | None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding=name or "utf-8")
    except LookupError:
        raise ValueError('must name a text encoding, such as "cp1251" or "shift_jis".') from None
    return name


def _sites(value: Any) -> tuple[tuple[str, str], ...] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping) or not all(isinstance(path, str) and path for path in value.values()):
        raise ValueError('data.sites must be a table of names and files, such as {north = "north.csv"}.')
    try:
        return tuple(zip(checked_names(list(value)), value.values(), strict=True))
    except ValueError as error:
        raise ValueError(f"data.sites: {error}") from None


def _categories(value: Any) -> tuple[tuple[str, tuple[str, ...]], ...] | None:
    if value is None:
        return None
    with suppress(ValueError):
        if isinstance(value, Mapping) and all(map(_names, value.values())):
            return tuple((column, _names(names)) for column, names in value.items())
    raise ValueError('data.categories must give each column a list of texts, such as {ward = ["east", "7"]}.')


# Pairs, since a config must be hashable. It is read and written as a table.
Sites = Annotated[
    tuple[tuple[str, str], ...] | None,
    BeforeValidator(_sites),
    PlainSerializer(dict, when_used="unless-none"),
]
Categories = Annotated[
    tuple[tuple[str, tuple[str, ...]], ...] | None,
    BeforeValidator(_categories),
    PlainSerializer(dict, when_used="unless-none"),
]
ColumnNames = Annotated[tuple[str, ...], BeforeValidator(_names)]


class DataConfig(Section):
    name: Annotated[str, one_of(*DATA_SETS, *FILE_FORMS, plugin=True, unlisted=GIVEN)] = "breast-cancer"
    path: str | None = None
    sites: Sites = None
    partition: Annotated[str, one_of("cluster", "dirichlet", "iid")] = "cluster"
    alpha: float = Field(default=0.5, ge=0.01, le=1e6)
    validation_rows: int | None = Field(default=None, ge=2)
    max_rows: int | None = Field(default=None, ge=20)
    fold: int | None = Field(default=None, ge=0)
    folds: int = Field(default=5, ge=2, le=100)
    uncovered_client: bool = False
    features: Annotated[str, one_of("auto", "raw", "pca", "pretrained", "given")] = "auto"
    components: int = Field(default=64, ge=1)
    pretrained: str = Field(default="microsoft/resnet-50", min_length=1)
    pixels: int = Field(default=96, ge=8, le=1024)
    label: Annotated[str | tuple[str, ...] | None, BeforeValidator(_label)] = None
    ignore: ColumnNames = ()
    categorical: ColumnNames = ()
    categories: Categories = None
    numeric: ColumnNames | None = None
    decimal: Annotated[str, one_of("auto", "point", "comma")] = "auto"
    encoding: Annotated[str | None, AfterValidator(_known_encoding)] = None
    sheet: str | None = None
    case_sensitive: bool | None = None
    missing_labels: ColumnNames | None = None
    validation: Annotated[str, one_of("rows", "synthetic")] | None = None
    classes: ColumnNames | None = None
    columns: Columns | None = None
    shape: Shape | None = None
    range: Range | None = None
    # These two are no keys. A resumed run takes them from its schema, to read images as when it began.
    eight_bits: bool = Field(default=False, exclude=True)
    backbone: Any = Field(default=None, exclude=True)
    task: str | None = Field(default=None, exclude=True)
    """No key either: the config's `task`, unless that is classification. See `Config.task_data`."""

    @property
    def labels(self) -> tuple[str, ...]:
        """The columns to predict."""
        if not isinstance(self.label, str):
            return self.label or ()
        return _names(self.label) if self.task == "multi-label" else (self.label,)

    @property
    def synthetic_validation(self) -> bool:
        return self.validation == "synthetic"

    @property
    def paths(self) -> dict[str, str]:
        """`path` and the sites' files, by dotted key."""
        sites = {f"data.sites.{name}": path for name, path in self.sites or ()}
        return ({"data.path": self.path} if self.path else {}) | sites

    @model_validator(mode="after")
    def _sites_replace_the_partition(self) -> Self:
        if self.sites and self.name in DATA_SETS:
            raise ValueError(
                f'data.sites names files of your own, and data.name = "{self.name}". Set data.name to '
                f"{', '.join(FILE_FORMS)}, or package.module:factory."
            )
        for key in _PARTITION_KEYS if self.sites else ():
            if getattr(self, key) != DataConfig.model_fields[key].default:
                raise ValueError(
                    f"data.{key} has no meaning beside data.sites, as each site trains on the rows of its "
                    f"own file. Remove data.{key}."
                )
        return self

    @model_validator(mode="after")
    def _declares_only_what_is_used(self) -> Self:
        usable = {"table": ("classes", "columns"), GIVEN: ("range",), **dict.fromkeys(DATA_SETS, ())}
        for key in ("classes", "columns", "shape", "range"):
            if getattr(self, key) is None:
                continue
            if key not in usable.get(self.name, ("classes", "shape", "range")):
                raise ValueError(f'data.{key} has no meaning for data.name = "{self.name}". Remove it.')
            if key != "classes" and not self.synthetic_validation:
                other = " Or list a column's categories in data.categories." if key == "columns" else ""
                raise ValueError(
                    f"data.{key} declares a schema, and the validation rows decide that. Remove it, or set "
                    f'data.validation = "synthetic".{other}'
                )
        return self

    @model_validator(mode="after")
    def _names_one_of_the_folds(self) -> Self:
        if self.fold is None and self.folds != DataConfig.model_fields["folds"].default:
            raise ValueError(
                f"data.folds = {self.folds} does nothing alone. Set data.fold to the one to test on, "
                f"from 0 to {self.folds - 1}; a sweep can list them all."
            )
        if self.fold is not None and self.fold >= self.folds:
            raise ValueError(
                f"data.fold = {self.fold} is not one of data.folds = {self.folds}, which count from 0 to "
                f"{self.folds - 1}. Lower it, or raise data.folds."
            )
        return self
