"""An attacker's memory of the global model. It is on disk, so that a replayed round gives the same update."""

import io

import numpy as np

from fedveil_client.attacks.context import Toolkit
from fedveil_core.arrays import Floats
from fedveil_core.storage.files import write_atomically


class ModelHistory:
    """Keeps the last few global models that `tools` observes."""

    def __init__(self, tools: Toolkit) -> None:
        self._folder = tools.context.memory / tools.context.name
        tools.observe = self._remember

    def before(self, round_number: int) -> Floats | None:
        """The last model that the attacker saw before this round, if any."""
        earlier = self._rounds_before(round_number)
        return np.load(self._folder / f"{earlier[-1]}.npy", allow_pickle=False) if earlier else None

    def _remember(self, model: Floats, round_number: int) -> None:
        np.save(content := io.BytesIO(), model)
        self._folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self._folder / f"{round_number}.npy", content.getvalue())
        for old in self._rounds_before(round_number)[:-2]:
            (self._folder / f"{old}.npy").unlink()

    def _rounds_before(self, round_number: int) -> list[int]:
        rounds = sorted(int(path.stem) for path in self._folder.glob("*.npy") if path.stem.isdigit())
        return [number for number in rounds if number < round_number]
