from contextlib import suppress

import psutil
import pytest

from support.sabotage import Sabotage


@pytest.fixture
def sabotage(tmp_path, monkeypatch):
    planned = []

    def plan(*faults):
        planned.append(Sabotage(tmp_path, monkeypatch, faults))
        return planned[-1]

    yield plan
    for each in planned:
        for process in each.processes():
            with suppress(psutil.Error):
                process.kill()
