"""The errors that fedveil shows to a person, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class FedveilError(Exception):
    """A run could not go on; the message names the cause."""


class InputError(FedveilError, ValueError):
    """The config, an argument or a file is wrong; the message says what to change."""


@contextmanager
def as_input_error(problem: str, kind: type[Exception] = Exception, *, ending: str = "") -> Iterator[None]:
    """Report an exception of this `kind` as an `InputError` that states `problem` and then the cause."""
    try:
        yield
    except kind as error:
        raise InputError(f"{problem}: {error}{ending}") from error


@contextmanager
def optional_import(need: str, package: str) -> Iterator[None]:
    """Report a failed import as an `InputError` that states the `need` and how to install `package`."""
    try:
        yield
    except ImportError as error:
        raise InputError(f"{need} ({error}). Install it with: pip install {package}") from error
