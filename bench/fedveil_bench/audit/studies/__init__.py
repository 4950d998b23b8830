"""Each study sets up a federation, hands views to an attack, and scores its guesses against the truth."""

from collections.abc import Collection
from typing import Any, Protocol

from fedveil_bench.experiment import Experiment
from fedveil_core.config import Config


class Study(Protocol):
    """`progress_line` is a format string that takes a variant's name, and its result as keywords."""

    config: Config
    progress_line: str

    @property
    def variants(self) -> Collection[str]: ...

    def measure(self, experiment: Experiment, variant: str) -> dict[str, Any]:
        """Run and attack one variant of `config`, and return the scores."""
