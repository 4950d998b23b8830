"""Checks stored records, so that a damaged file gives an error that names it."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from fedveil_core.errors import InputError
from fedveil_core.storage.files import read_records, require_format

FORMAT = 1
"""The newest format of any file that the reports understand."""


class Stored(BaseModel):
    """The fields that a report reads; any others are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)


class Privacy(Stored):
    mechanism: str
    delta: float
    protects: str
    budget: float
    private: bool

    @property
    def terms(self) -> str:
        """The δ and the unit of privacy, which must stand beside every ε."""
        return f"at δ = {self.delta:g}, for {self.protects}"


Model = TypeVar("Model", bound=Stored)


def parse(model: type[Model], record: dict[str, Any], where: str | Path) -> Model:
    require_format(record.get("format"), FORMAT, where)
    try:
        return model.model_validate(record)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "the record"
        raise InputError(f"{where} is damaged: {field}: {first['msg']}.") from None


def parse_lines(model: type[Model], path: Path) -> list[Model]:
    """A missing file has no lines, and a last line that a crash cut short is left out."""
    try:
        records = read_records(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    return [parse(model, record, f"{path}, record {number},") for number, record in enumerate(records, 1)]
