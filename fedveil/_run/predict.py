"""Applies a finished run to a new table."""

import csv
import io
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedveil._deploy.kit import RUN
from fedveil._run import run_folder
from fedveil._run.needs import stored_needs
from fedveil_core.arrays import Floats, Ints
from fedveil_core.config import build_config
from fedveil_core.data.encoder import Encoder
from fedveil_core.errors import InputError
from fedveil_core.models import Network, build_network
from fedveil_core.storage.files import write_atomically

_FILE_KEYS = ("data.decimal", "data.encoding", "data.sheet")

Cells = list[list[str | float]]


@dataclass(frozen=True)
class Predictor:
    encoder: Encoder
    network: Network

    def read(self, path: Path) -> Floats:
        return self.encoder.read(path, labelled=False)[0]

    def labels(self, x: Floats) -> list[str]:
        return self._names(self.network.logits(x).argmax(axis=1))

    def write_counterfactuals(self, x: Floats, path: Path) -> None:
        """For each row, a changed row that aims at the model's second choice, and whether it gets there."""
        if self.network.generator is None:
            raise InputError("this run has no counterfactual generator. Train with model.generator = true.")
        if path.exists():
            raise InputError(f"{path} exists, and is not overwritten. Choose another name.")
        predicted, targets = np.argsort(-self.network.logits(x), axis=1, kind="stable")[:, :2].T
        rows = self.encoder.original_units(x + self.network.shifts(x, targets))
        # Judged as written: choosing a category or rounding can move a row back across the boundary.
        reached = self.network.logits(self._encode(rows)).argmax(axis=1) == targets

        text = io.StringIO()
        table = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(map(_inert, [*self._own_headings(), *self.encoder.columns]))
        outcomes = zip(
            self._names(predicted), self._names(targets), reached.astype(int).tolist(), strict=True
        )
        for outcome, row in zip(outcomes, rows, strict=True):
            table.writerow(map(_inert, [*outcome, *row]))
        # Spreadsheets read UTF-8 as such only after a byte-order mark.
        content = text.getvalue()
        write_atomically(path, content if content.isascii() else "\ufeff" + content, secret=True)

    def _names(self, classes: Ints) -> list[str]:
        return [self.encoder.class_names[index] for index in classes.tolist()]

    def _own_headings(self) -> list[str]:
        headings, taken = ["predicted", "target", "valid"], {name.lower() for name in self.encoder.columns}
        while taken.intersection(headings):
            headings = [f"counterfactual {heading}" for heading in headings]
        return headings

    def _encode(self, rows: Cells) -> Floats:
        if not self.encoder.schema:
            return self.encoder.encode(np.array(rows))
        blocks = [
            np.array(cells)[:, None] == np.array(column.categories) if column.categories else np.array(cells)
            for column, cells in zip(self.encoder.schema, zip(*rows, strict=True), strict=True)
        ]
        return self.encoder.encode(np.column_stack(blocks).astype(np.float64))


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
    return Predictor(replace(encoder, dialect=replace(encoder.dialect, **changes)), network)


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@")) else cell
