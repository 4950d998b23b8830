"""Applies a finished run to a new table."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedveil._deploy.kit import RUN
from fedveil._run import run_folder
from fedveil._run.counterfactual_table import write_counterfactuals
from fedveil._run.needs import stored_needs
from fedveil_core.arrays import Floats
from fedveil_core.config import build_config
from fedveil_core.data.encoder import Encoder
from fedveil_core.errors import InputError
from fedveil_core.models import Network, build_network
from fedveil_core.storage.text import printable

_FILE_KEYS = ("data.decimal", "data.encoding", "data.sheet")


@dataclass(frozen=True)
class Predictor:
    folder: Path
    encoder: Encoder
    network: Network

    def read(self, path: Path) -> Floats:
        return self.encoder.read(path, labelled=False)[0]

    def labels(self, x: Floats) -> list[str]:
        names = list(map(printable, self.encoder.class_names))
        return [names[index] for index in self.network.logits(x).argmax(axis=1)]

    def write_counterfactuals(self, x: Floats, path: Path) -> None:
        write_counterfactuals(self.folder, self.encoder, self.network, x, path)


def load_predictor(folder: Path, settings: Mapping[str, Any] | None = None) -> Predictor:
    """`settings` say how the new table is written, where that differs from the run's own."""
    settings = settings or {}
    if (folder / run_folder.MANIFEST).exists():
        raise InputError(f"{folder} is a kit. The run folder is `{RUN}` inside the server's kit.")
    config = run_folder.stored_config(folder)
    if not (folder / run_folder.MODEL).exists():
        again = (
            "fedveil server KIT" if (folder / run_folder.DEPLOYED).exists() else f"fedveil resume {folder}"
        )
        raise InputError(
            f"{folder} has no {run_folder.MODEL}: the run has not finished. Continue it with `{again}`."
        )
    data = build_config(settings).data if set(settings) <= set(_FILE_KEYS) else None
    if data is None:
        raise InputError(f"a finished run cannot be changed; --set takes only {', '.join(_FILE_KEYS)}.")
    encoder = run_folder.stored_schema(folder)
    changes = {name: getattr(data, name) for name in (key.removeprefix("data.") for key in settings)}
    generator = stored_needs(folder, config).generator
    network = build_network(config.model, encoder.task, seed=config.seed, generator=generator)
    run_folder.load_model(folder, network)
    return Predictor(folder, replace(encoder, dialect=replace(encoder.dialect, **changes)), network)
