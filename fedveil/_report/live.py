"""Keeps report.html up to date while a run or a sweep goes on.

It works between two rounds and not in a thread, whose CPU time a party in this process would be billed for.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

T = TypeVar("T")

_LEAST_SECONDS = 2.0
_PAUSE = 25
"""A page that took one CPU second to write is followed by this many seconds without one."""


class LiveReport(Generic[T]):
    """`write(news, live)` writes the page, where `news` is what the folder may not hold yet."""

    def __init__(self, write: Callable[[T | None, bool], object]) -> None:
        self._write, self._begun = write, False
        self._due = time.monotonic() + _LEAST_SECONDS

    def begin(self) -> None:
        """Write the page now. Otherwise work that ends within seconds has only its final page."""
        self._due = 0
        self.refresh()

    def refresh(self, news: T | None = None) -> None:
        if time.monotonic() < self._due:
            return
        self._begun, start = True, time.process_time()
        # A page that cannot be written is no reason to stop the work. The final one names the fault.
        with suppress(Exception):
            self._write(news, True)
        pause = _PAUSE * (time.process_time() - start) if self._due else 0
        self._due = time.monotonic() + max(_LEAST_SECONDS, pause)

    @contextmanager
    def until_stopped(self) -> Iterator[None]:
        """If the work breaks off, leave a page that no longer claims to be live."""
        try:
            yield
        except BaseException:
            if self._begun:
                with suppress(Exception):
                    self._write(None, False)
            raise
