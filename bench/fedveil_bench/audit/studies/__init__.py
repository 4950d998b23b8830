"""Each study sets up a federation, hands views to an attack, and scores its guesses against the truth."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from fedveil_bench.audit.recording import Recording, record
from fedveil_bench.audit.settings import PROTECTIONS, digits_config, protected
from fedveil_bench.experiment import Experiment
from fedveil_core.config import Config
from fedveil_core.data.scenario import Scenario, load_scenario


class Study(ABC):
    """Runs one federation in several variants, and attacks each."""

    federation: Mapping[str, Any] | None = None
    """The config keys of the study's own federation on the public digits, or None to run the user's."""
    variants: Mapping[str, tuple[str, Mapping[str, Any]]] = {name: (name, {}) for name in PROTECTIONS}
    """For each variant, its protection and further config keys."""

    def __init__(self, config: Config, experiment: Experiment) -> None:
        self.config = config if self.federation is None else digits_config(config, self.federation)
        self._experiment = experiment

    @abstractmethod
    def measure(self, variant: str) -> dict[str, Any]:
        """Run and attack one variant of `config`, and return the scores."""

    def config_of(self, variant: str, *keys: Mapping[str, Any]) -> Config:
        return protected(self.config, *self.variants[variant], *keys)

    def _record(self, variant: str, scenario: Scenario | None = None, *keys: Mapping[str, Any]) -> Recording:
        config = self.config_of(variant, *keys)
        return record(self._experiment, config, scenario or load_scenario(config))
