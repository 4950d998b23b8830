"""Times a finished run's plaintext twin: the same rounds without encryption or differential privacy.

The twin plays in a temporary folder and adds no noise, so it touches no privacy ledger, and its model is
thrown away.
"""

import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedveil._parties.assembly import Federation, threads_for
from fedveil._report.spending import Spending
from fedveil._simulation.inprocess import InProcess
from fedveil_core.config import Config
from fedveil_core.config.dp import DpConfig
from fedveil_core.config.plugins import is_reference
from fedveil_core.config.schema import EncryptionConfig
from fedveil_core.data.scenario import Scenario
from fedveil_core.errors import FedveilError
from fedveil_core.privacy.coverage import may_use_clients_rows
from fedveil_server.records import Record

_SHARE_OF_RUN, _LEAST_SECONDS, _MOST_SECONDS = 0.05, 2.0, 30.0
"""The CPU time after which the twin starts no further round."""


class _Enough(Exception):
    """Ends the twin between two rounds."""


def play_twin(federation: Federation, scenario: Scenario, summary: dict[str, Any]) -> dict[str, Any] | None:
    """Return the costs of as many of the twin's rounds as are cheap beside the run of `summary`."""
    costs = summary["costs"]
    allowed = min(max(_SHARE_OF_RUN * costs["total_cpu_seconds"], _LEAST_SECONDS), _MOST_SECONDS)
    training = costs["cpu_seconds"].get("clients", {}).get("training", 0) / summary["rounds_completed"]
    if not _is_wanted(federation) or training > allowed:
        return None
    records: list[Record] = []
    spent = 0.0

    def on_round(record: Record) -> None:
        nonlocal spent
        records.append(record)
        spent += sum(sum(phases.values()) for phases in record["cpu_seconds"].values())
        if spent > allowed:
            raise _Enough

    twin = replace(federation, config=_unprotected(federation))
    # The run is complete, and must not fail for the sake of a comparison.
    with (
        suppress(_Enough, FedveilError, OSError),
        tempfile.TemporaryDirectory(prefix="fedveil-twin-") as folder,
        threads_for(twin.config),
    ):
        InProcess(twin, scenario, Path(folder), Path(folder), on_round).run()
    if not records:
        return None
    accuracy = records[-1]["test_accuracy"] if may_use_clients_rows(federation.config) else None
    return Spending.of(records).model_dump() | {"test_accuracy": accuracy}


def _is_wanted(federation: Federation) -> bool:
    """A user's hook, rule or attack may log or count its calls, so it is called in the run's rounds only."""
    config = federation.config
    own_code = federation.train is not None or any(
        map(is_reference, (config.aggregation.rule, config.attack.kind))
    )
    return config.protected and config.evaluation.baselines is not False and not own_code


def _unprotected(federation: Federation) -> Config:
    """Planes are evaluated as in the run, so that the rule does about the same work."""
    config = federation.config
    evaluation = "first-order" if federation.needs.first_order else "exact"
    changes = {
        "encryption": EncryptionConfig(scheme="none"),
        "dp": DpConfig(),
        "planes": config.planes.model_copy(update={"evaluation": evaluation}),
        "evaluation": config.evaluation.model_copy(update={"local_accuracy": False, "every": config.rounds}),
    }
    return config.model_copy(update=changes)
