"""Turns a report's sections of text, tables and figures into one HTML file that works offline.

Strings in blocks are text and never markup. Plotly reads markup in its labels, so inside a `Figure`'s `data`
and `layout`, pass users' text through `charts.label`.
"""

import functools
import math
import sys
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any, Literal

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from fedveil_core.storage.files import write_atomically

REPORT = "report.html"


@dataclass(frozen=True)
class Text:
    text: str
    tone: Literal["plain", "aside", "warning"] = "plain"


@dataclass(frozen=True)
class Fact:
    label: str
    value: str
    detail: str = ""
    alarm: bool = False


@dataclass(frozen=True)
class Facts:
    """Headline figures, as a row of cards."""

    facts: Sequence[Fact]


@dataclass(frozen=True)
class Table:
    """Cells are formatted already. The columns in `numeric`, by default all but the first, align right."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    numeric: Container[int] = range(1, sys.maxsize)


@dataclass(frozen=True)
class Figure:
    """Plotly's traces and layout as plain data. The `title` also names the exported file."""

    title: str
    data: Sequence[Mapping[str, Any]] = ()
    layout: Mapping[str, Any] = field(default_factory=dict)
    caption: str = ""
    height: int = 380


@dataclass(frozen=True)
class Listing:
    text: str


@dataclass(frozen=True)
class Beside:
    """Blocks side by side, where the window is wide enough."""

    blocks: Sequence["Block"]


@dataclass(frozen=True)
class Choice:
    """A menu that shows one of its `options` at a time."""

    label: str
    options: Mapping[str, Sequence["Block"]]


@dataclass(frozen=True)
class Widget:
    """An interactive part: assets/NAME.html is its markup, and assets/NAME.js draws `data` in it."""

    name: str
    data: Mapping[str, Any]


Block = Text | Facts | Table | Figure | Listing | Beside | Choice | Widget


@dataclass(frozen=True)
class Section:
    """A section without blocks is left out."""

    title: str
    blocks: Sequence[Block]


def write_page(folder: Path, title: str, subtitle: str, sections: Sequence[Section]) -> Path:
    """Write `folder`/report.html, and return its path."""
    page = _template().render(
        title=title,
        subtitle=subtitle,
        sections=[section for section in sections if section.blocks],
        asset=lambda name: Markup(_asset(name)),
        plotly=Markup(get_plotlyjs()),
    )
    # A file name that is not valid UTF-8 can reach a label as lone surrogates.
    write_atomically(folder / REPORT, page.encode(errors="replace"))
    return folder / REPORT


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(kind=lambda block: type(block).__name__, finite=_finite)
    return environment.get_template("page.html")


def _asset(name: str) -> str:
    return resources.files("fedveil._report").joinpath("assets", name).read_text(encoding="utf-8")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, and plotly draws null as a gap."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return _finite(value.tolist()) if hasattr(value, "tolist") else value
