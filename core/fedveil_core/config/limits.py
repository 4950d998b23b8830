"""Refuses values that Python could not parse, print or store, and shortens what an error repeats."""

import re
import tomllib
from collections.abc import Mapping
from typing import Any

from fedveil_core.errors import InputError
from fedveil_core.storage.text import printable

_MOST_DEPTH = 20
_MOST_DIGITS = 300
_TOO_LARGE = 10**_MOST_DIGITS
_TOO_DEEP = f"is nested more than {_MOST_DEPTH} deep. No config key takes that."
_TOO_LONG = f"has a whole number of more than {_MOST_DIGITS} digits. No config key takes that."

_ENDLESS_KEY = re.compile(r"(?:\.[^.,=#\n]++){1000}")
"""tomllib's memory grows with the square of a dotted key's length."""
_NOT_TEXT = re.compile(r"[\0\ud800-\udfff]")


def shown(text: object, most: int = 200) -> str:
    """A user's text as an error repeats it: on one line, and without its middle if it is long."""
    text = str(text)
    if len(text) > most:
        text = f"{text[: most // 2]}…({len(text):,} characters)…{text[-(most // 4) :]}"
    return printable(text)


def parse_toml(text: str, source: str) -> dict[str, Any]:
    """`tomllib.loads`, which raises `TOMLDecodeError` as usual, and `InputError` past a limit."""
    if _ENDLESS_KEY.search(text):
        raise InputError(f"{source} {_TOO_DEEP}")
    try:
        tables = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        raise
    except RecursionError:
        raise InputError(f"{source} {_TOO_DEEP}") from None
    except ValueError:
        raise InputError(f"{source} {_TOO_LONG}") from None
    require_within_limits(tables, source)
    return tables


def require_within_limits(value: Any, source: str = "the config", path: tuple[Any, ...] = ()) -> None:
    """Check `value` and all that it holds. `path` has the keys that lead to it, and None for each list."""
    problem = None
    if len(path) > _MOST_DEPTH:
        problem = _TOO_DEEP
    elif isinstance(value, str):
        problem = _NOT_TEXT.search(value) and "has a zero byte, or a byte that is not text. Remove it."
    elif isinstance(value, int):
        problem = _TOO_LONG if abs(value) >= _TOO_LARGE else None
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            require_within_limits(item, source, (*path, None))
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if not isinstance(key, str):
                require_within_limits(key, source, path)
            require_within_limits(item, source, (*path, key))
    if problem:
        where = shown(".".join(str(key) for key in path[:3] if key is not None))
        raise InputError(f"{source}: {where} {problem}" if where else f"{source} {problem}")
