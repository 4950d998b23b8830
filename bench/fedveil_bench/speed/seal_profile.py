"""Counts and times the calls to the public methods of SEAL's classes."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from tenseal import sealapi

# Only the key holder's package may touch decryption, so that, under 1% of the time, counts as outside SEAL.
_CLASSES = sealapi.Evaluator, sealapi.CKKSEncoder, sealapi.Encryptor


@contextmanager
def profiling_seal() -> Iterator[dict[str, Any]]:
    """Yield a dict that, at the end, has each operation's count and share of the CPU time."""
    counts: Counter[str] = Counter()
    seconds: dict[str, float] = defaultdict(float)

    def counted(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any) -> Any:
            start = time.process_time()
            try:
                return call(*arguments)
            finally:
                counts[name] += 1
                seconds[name] += time.process_time() - start

        return wrapper

    methods = [(kind, name) for kind in _CLASSES for name in vars(kind) if not name.startswith("_")]
    profile: dict[str, Any] = {}
    with ExitStack() as patches:
        for kind, name in (*methods, (sealapi.Ciphertext, "save"), (sealapi.Ciphertext, "load")):
            patches.enter_context(
                patch.object(kind, name, counted(name.removesuffix("_inplace"), getattr(kind, name)))
            )
        start = time.process_time()
        yield profile
        total = time.process_time() - start
    profile["share_outside_seal"] = 1 - sum(seconds.values()) / total
    profile["operations"] = {
        name: {"count": counts[name], "share": seconds[name] / total}
        for name in sorted(seconds, key=lambda n: -seconds[n])
    }
