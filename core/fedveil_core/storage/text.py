"""Text from a user's file: decoding it, and making it safe to print."""

import codecs
import math
import re
from pathlib import Path

from charset_normalizer import from_bytes

from fedveil_core.errors import InputError

WINDOWS_1252 = "cp1252"

_UTF8_LETTER = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xc5[\x92\x93]|\xe2[\x80-\x84][\x80-\xbf]|\xef\xbb\xbf")
"""Western letters, punctuation and currency signs, or a byte-order mark, as UTF-8 writes them."""

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""C0 and C1 controls, line separators, what reorders text, and the undecodable bytes of a file's name."""


def printable(text: str) -> str:
    """Spell out control characters, as in `\\x1b`, so that `text` is one line that no terminal obeys."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def decode_text(
    content: bytes, path: Path, *, encoding: str | None = None, remedy: str = "Save it as UTF-8."
) -> tuple[str, str]:
    """Decode a file that is in Unicode or else in `encoding`, which is Windows-1252 if not given.

    Args:
        path: The file's name, for an error.
        remedy: What an error tells the user to do.

    Returns:
        The text, in which every line ends with "\\n", and the encoding that it was read in.
    """
    # When charset-normalizer ranked all these by how natural the text looks, it misread or refused 225 to
    # 2,172 of 17,018 short files, depending on its settings. So it is offered UTF-16 without a byte-order
    # mark only where there are zero bytes. Elsewhere its sample is one byte, so that valid UTF-8 always wins.
    wide = content[:256].count(0) > 2
    others = ["utf_16_le", "utf_16_be"] if wide else ["utf_8", codecs.lookup(encoding or WINDOWS_1252).name]
    match = from_bytes(
        content,
        cp_isolation=["utf_16", "utf_32", *others],
        steps=1,
        chunk_size=512 if wide else 1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if match is None or "\0" in str(match):
        raise InputError(
            f"{path} is damaged, or is not text in UTF-8, UTF-16 or {encoding or 'Windows-1252'}. {remedy}"
        )
    if not encoding and match.encoding == WINDOWS_1252 and (letter := _UTF8_LETTER.search(content)):
        line = len(content[: letter.end()].splitlines())
        raise InputError(f"{path} mixes encodings: line {line} reads as UTF-8, and others do not. {remedy}")
    return str(match).replace("\r\n", "\n").replace("\r", "\n"), match.encoding
