"""Timeouts that do not run out while the server itself is paused.

A process that is stopped, suspended or starved reads nothing. When it wakes, what its peers sent in time
still lies in the sockets, or is about to be sent again over a new connection.
"""

import threading
import time
from collections.abc import Callable

_HEARTBEAT_SECONDS = 0.1
_SHORTEST_PAUSE = 0.5
_MOST_EXTENSIONS = 10
"""Very large uploads can starve the server too, and must not keep a round open for ever."""


def wait_awake(
    condition: threading.Condition, predicate: Callable[[], bool], seconds: float, *, grace: float
) -> bool:
    """`condition.wait_for`, where a pause does not count and leaves at least `grace` seconds after it."""
    if predicate():
        return True
    with _Heartbeat() as heartbeat:
        timeout = seconds
        for _ in range(_MOST_EXTENSIONS + 1):
            if condition.wait_for(predicate, timeout):
                return True
            paused, awake_since = heartbeat.take()
            if not paused:
                break
            timeout = max(min(paused, seconds), grace - awake_since)
    return False


class _Heartbeat:
    """Finds pauses as gaps between its beats. It reads the wall clock, as the monotonic one stands still
    while a laptop sleeps."""

    def __enter__(self) -> "_Heartbeat":
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._last_beat = self._woke = time.time()
        self._paused = 0.0
        threading.Thread(target=self._run, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()

    def take(self) -> tuple[float, float]:
        """The seconds spent paused since the last call, and the seconds since the last pause ended."""
        # The caller may wake from a pause before the heartbeat's thread does.
        self._beat()
        with self._lock:
            paused, self._paused = self._paused, 0.0
            return paused, max(self._last_beat - self._woke, 0.0)

    def _run(self) -> None:
        while not self._stopped.wait(_HEARTBEAT_SECONDS):
            self._beat()

    def _beat(self) -> None:
        with self._lock:
            now = time.time()
            if now - self._last_beat > _SHORTEST_PAUSE:
                self._paused += now - self._last_beat
                self._woke = now
            self._last_beat = now
