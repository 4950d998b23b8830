"""Finds the impossible runs of a sweep or an audit before any begins, with the data if it loads quickly."""

from pathlib import Path

from fedveil._parties.assembly import Federation
from fedveil._run.preflight import check_config, check_model
from fedveil_core.config import Config
from fedveil_core.config.data import DataConfig
from fedveil_core.data.rows import Task
from fedveil_core.data.scenario import load_scenario
from fedveil_core.data.sources import EMBEDDED, source_files
from fedveil_core.errors import InputError, without_cells
from fedveil_server.rules import needs_of

_QUICK_BYTES = 16 << 20


class CellCheck:
    """Loads the data once for all the cells that differ only in seed or fold."""

    def __init__(self) -> None:
        self._tasks: dict[object, Task | None] = {}
        self._refusals: dict[object, str] = {}
        self._sound_models: set[object] = set()

    def __call__(self, config: Config) -> None:
        check_config(config)
        if (task := self._task(config)) is None:
            return
        # Building a model takes far longer than all else here, and most cells share theirs.
        needs = needs_of(config)
        model = task, config.model, needs, config.encryption, config.dp.mechanism
        if model not in self._sound_models:
            check_model(Federation(config, needs, task))
            self._sound_models.add(model)

    def _task(self, config: Config) -> Task | None:
        data = config.data
        shape = (
            data.model_copy(update={"fold": 0}),
            config.model.name,
            config.clients,
            config.attackers,
            config.task,
        )
        if shape not in self._tasks:
            # A refusal may be one split's bad luck, so it says nothing of other seeds and folds.
            split = shape, config.seed, data.fold
            if split in self._refusals:
                raise InputError(self._refusals[split])
            try:
                self._tasks[shape] = load_scenario(config).task if _loads_quickly(data) else None
            except InputError as error:
                self._refusals[split] = without_cells(error)
                raise
        return self._tasks[shape]


def _loads_quickly(data: DataConfig) -> bool:
    if data.features == "pretrained" or data.name == "cifar10":
        return False
    if paths := [path for path in (data.path, *dict(data.sites or ()).values()) if path]:
        return (
            sum(file.size for path in paths for file in source_files(data.name, Path(path))) <= _QUICK_BYTES
        )
    return data.name in EMBEDDED or data.name == "table"
