"""Tries a call again, with growing pauses, while the callee cannot be reached."""

import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

from fedveil_proto.transport.errors import Unreachable

T = TypeVar("T")

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0

_log = logging.getLogger(__name__)


def with_retries(call: Callable[[], T], *, patience: float) -> T:
    """Give up, with the last error, `patience` seconds after the first failure."""
    pause, give_up = _FIRST_PAUSE, None
    while True:
        try:
            return call()
        except Unreachable as error:
            if not patience:
                raise
            if give_up is None:
                give_up = time.monotonic() + patience
                _log.info("%s; trying again for up to %g s", error, patience)
            if time.monotonic() >= give_up:
                raise
        # Jitter keeps many clients from returning all at once.
        time.sleep(pause * random.uniform(0.5, 1))
        pause = min(2 * pause, _LONGEST_PAUSE)
