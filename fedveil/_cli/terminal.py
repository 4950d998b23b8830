"""Keeps what users' files and arguments hold from flooding or steering the terminal."""

import logging

_LONGEST_LINE = 2000


def harmless(message: str) -> str:
    """`message`, with control characters spelt out and the middle of an endless line left out."""
    # Importing the config takes a moment, which --help should not pay.
    from fedveil_core.config.limits import shown

    return "\n".join(shown(line, _LONGEST_LINE) for line in message.split("\n"))


class HarmlessRecord(logging.LogRecord):
    def getMessage(self) -> str:
        return harmless(super().getMessage())
