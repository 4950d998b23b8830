"""When two pieces of text in a table mean the same."""

import re
import unicodedata

from fedveil_core.storage.text import printable

EMPTY = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?"})
"""What programs write for an empty cell, in lower case."""
EMPTY_OR_NAME = frozenset({"na", "n/a", "nan", "null", "none"})
"""These may mean "no value", or a region, an element or a severity."""

_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u202a\u202c\u2060\ufeff"))
_TYPOGRAPHY = str.maketrans("‘’“”‐‑–—−", "''\"\"-----")
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0{1,2}")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")


def tidy(text: str) -> str:
    """Drop what a reader of the table would not see."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())


def name_key(name: str) -> str:
    """Column names match whatever their case, spaces, hyphens and underscores."""
    return re.sub(r"[ _-]", "", _fold(tidy(name))) or tidy(name)


def spelling(text: str) -> str:
    """A class or a category as it is shown: "1" for "1.0"."""
    text = tidy(text)
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(text)) else text


def is_empty(text: str) -> bool:
    return tidy(text).lower() in EMPTY


def category_key(text: str, case_sensitive: bool = False) -> str:
    key = _fold(spelling(text), case_sensitive)
    return key.replace(",", ".") if _DECIMAL_COMMA.fullmatch(key) else key


def quoted(text: str) -> str:
    """Quote a cell for a message of one line."""
    shown = printable(tidy(text[:200]))
    return f'"{shown}"' if len(shown) <= 60 else f'"{shown[:57]}…"'


def listed(names: list[str]) -> str:
    more = f" and {len(names) - 12:,} more" if len(names) > 12 else ""
    return ", ".join(map(quoted, names[:12])) + more


def _fold(text: str, case_sensitive: bool = False) -> str:
    text = unicodedata.normalize("NFKC", text)
    return (text if case_sensitive else text.casefold()).translate(_TYPOGRAPHY)
