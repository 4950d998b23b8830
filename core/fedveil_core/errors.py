"""The errors that fedveil shows to a person, without a traceback."""

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PACKAGES = {"fedveil"} | {
    f"fedveil_{each}" for each in ("bench", "server", "client", "crypto", "proto", "core")
}


class FedveilError(Exception):
    """A run could not go on; the message names the cause."""


class InputError(FedveilError, ValueError):
    """The config, an argument or a file is wrong; the message says what to change."""


class CellError(InputError):
    """An `InputError` that quotes `cells` of a user's data, which only that user's terminal may show."""

    def __init__(self, message: str, *cells: str) -> None:
        super().__init__(message)
        self.cells = cells


def without_cells(error: Exception) -> str:
    """The message of `error` as it may be stored or sent."""
    message = str(error)
    for cell in filter(None, error.cells if isinstance(error, CellError) else ()):
        message = message.replace(cell, "[withheld]")
    return message


@contextmanager
def as_input_error(problem: str, kind: type[Exception] = Exception, *, ending: str = "") -> Iterator[None]:
    """Report an exception of this `kind` as an `InputError` that states `problem` and then the cause."""
    try:
        yield
    except kind as error:
        raise InputError(f"{problem}: {error}{ending}") from error


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Report an exception in a user's own code as an `InputError`, with the cause and the user's own line.

    Args:
        what: The subject of the sentence "... failed", such as "the train hook".
    """
    try:
        yield
    except (FedveilError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{what} failed: {type(error).__name__}: {error}{_users_line(error)}") from error


def _users_line(error: BaseException) -> str:
    """The innermost line of the traceback that is neither fedveil's nor an installed library's."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        code, package = frame.f_code, str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _PACKAGES and not code.co_filename.startswith((*_LIBRARIES, "<frozen")):
            line = traceback.FrameSummary(code.co_filename, number, code.co_name).line
            return f"\n  {code.co_filename}, line {number}, in {code.co_name}" + f"\n    {line}" * bool(line)
    return ""


@contextmanager
def optional_import(need: str, package: str) -> Iterator[None]:
    """Report a failed import as an `InputError` that states the `need` and how to install `package`."""
    try:
        yield
    except ImportError as error:
        raise InputError(f"{need} ({error}). Install it with: pip install {package}") from error
