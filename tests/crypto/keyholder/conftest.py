import re
from contextlib import contextmanager

import pytest

from fedveil_core.errors import FedveilError
from fedveil_crypto.keyholder import attempt, policy
from fedveil_server.backends.base import RoundSpent


class Check:
    """What stands in a cheat's way. Each test runs once with it and once without."""

    def __init__(self, removed, monkeypatch):
        self.removed, self._monkeypatch = removed, monkeypatch

    def replace(self, *patch):
        if self.removed:
            self._monkeypatch.setattr(*patch)

    def unbind(self, module, purpose, parts):
        """The hash for this purpose keeps only these of its `parts`."""
        digest = module.digest
        self.replace(
            module, "digest", lambda why, *rest: digest(why, *(rest[parts] if why == purpose else rest))
        )

    @contextmanager
    def refuses(self, words):
        """The block must be refused in these words, and must succeed if no holder ever says them."""
        if not self.removed:
            with pytest.raises((FedveilError, RoundSpent), match=words):
                yield
            return
        deny = policy.deny_unless
        for module in (policy, attempt):
            self.replace(module, "deny_unless", lambda ok, why: re.search(words, why) or deny(ok, why))
        yield


@pytest.fixture(params=["checked", "unchecked"])
def check(request, monkeypatch):
    return Check(request.param == "unchecked", monkeypatch)
