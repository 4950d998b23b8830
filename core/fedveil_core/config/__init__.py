"""The validated config of a run."""

from fedveil_core.config.loading import build_config, dump_config, flatten, parse_settings, read_toml
from fedveil_core.config.needs import Needs
from fedveil_core.config.schema import Config

__all__ = ["Config", "Needs", "build_config", "dump_config", "flatten", "parse_settings", "read_toml"]
