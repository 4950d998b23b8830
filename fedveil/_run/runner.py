"""Runs a whole federation on this machine, from the config to the finished run folder."""

import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedveil._parties.assembly import LEDGER, Federation, threads_for
from fedveil._report import write_report
from fedveil._run import run_folder
from fedveil._run.configs import ConfigSource, resolve_config
from fedveil._run.display import showing_progress
from fedveil._run.needs import NEEDS, store_needs, stored_needs
from fedveil._run.preflight import check_config, check_model
from fedveil._run.summary import Summary, note_hidden_divergence, simulator_summary, summarise
from fedveil._simulation.inprocess import InProcess, Observer
from fedveil._simulation.launcher import launch
from fedveil_client.dp.ledger import Ledger
from fedveil_core.config import Config
from fedveil_core.data.scenario import Scenario, load_scenario
from fedveil_core.errors import FedveilError
from fedveil_core.privacy import plan_privacy
from fedveil_core.storage.files import read_records, writing
from fedveil_server.checkpoint import ROUNDS, restore
from fedveil_server.records import Record
from fedveil_server.rules import needs_of


@dataclass(frozen=True)
class Result:
    """A finished run: its folder, and the contents of its summary.json."""

    folder: Path
    summary: dict[str, Any]


def run(
    config: ConfigSource = None,
    *,
    out: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> Result:
    """Run a federation on this machine.

    `config` is a dict of nested or dotted keys, the path of a TOML file, or a preset's name; `overrides`
    apply on top of it. `out` must be new or empty, and defaults to a new folder under ./runs.

    A run that leaves its model untrained returns too, with a `RuntimeWarning` unless `progress` is shown;
    `summary["untrained"]` says why.
    """
    resolved = resolve_config(config, overrides)
    scenario = _prepare(resolved)
    folder = run_folder.fresh_folder() if out is None else Path(out)
    with run_folder.new_run(folder, resolved) as lock:
        return _complete(resolved, scenario, folder, lock, progress)


def resume(folder: str | os.PathLike[str], *, progress: bool = False) -> Result:
    """Continue a run from its last checkpoint, with new keys. A finished run is left as it is."""
    folder = Path(folder)
    run_folder.refuse_deployed(folder)
    config = run_folder.stored_config(folder)
    with run_folder.existing_run(folder) as lock:
        if (summary := run_folder.stored_summary(folder)) is not None:
            if not (folder / "report.html").exists():
                write_report(folder)
            return Result(folder, summary)
        if (folder / NEEDS).exists():
            # The user may have mended the rule's declaration.
            store_needs(folder, config)
        return _complete(config, _prepare(config), folder, lock, progress)


def experiment(
    config: Config, folder: Path, scenario: Scenario | None = None, observer: Observer | None = None
) -> Summary:
    """The `Experiment` that sweeps and audits are handed."""
    scenario = _prepare(config, scenario)
    with run_folder.new_run(folder, config) as lock:
        return _simulate(config, scenario, folder, lock, lambda _: None, observer)


def _prepare(config: Config, scenario: Scenario | None = None) -> Scenario:
    check_config(config)
    scenario = scenario or load_scenario(config)
    check_model(Federation(config, needs_of(config), scenario.task))
    return scenario


def _complete(config: Config, scenario: Scenario, folder: Path, lock: int, progress: bool) -> Result:
    with _advising_to_resume(folder, aloud=progress), run_folder.naming_full_disks():
        with showing_progress(config, folder, enabled=progress) as on_round:
            summary = _simulate(config, scenario, folder, lock, on_round)
        write_report(folder)
    if summary["untrained"] and not progress:
        warnings.warn(f"the model is untrained, as {summary['untrained']}", RuntimeWarning, stacklevel=3)
    return Result(folder, summary)


def _simulate(
    config: Config,
    scenario: Scenario,
    folder: Path,
    lock: int,
    on_round: Callable[[Record], None],
    observer: Observer | None = None,
) -> Summary:
    schema = run_folder.store_schema(folder, scenario.encoder)
    federation = Federation(config, stored_needs(folder, config), scenario.task, schema)
    network = federation.network()
    initial = network.vector()
    with threads_for(config):
        if restore(folder, initial).round < config.rounds:
            with writing(Path("the temporary folder")):
                temporary = tempfile.TemporaryDirectory(prefix="fedveil-", ignore_cleanup_errors=True)
            with temporary as scratch:
                if config.transport == "grpc":
                    launch(federation, scenario, folder, Path(scratch), on_round, lock)
                else:
                    InProcess(federation, scenario, folder, Path(scratch), on_round, observer).run()
        network.load_vector(restore(folder, initial).model)
        records = read_records(folder / ROUNDS)
        summary = summarise(federation, records, network, initial)
        summary |= simulator_summary(config, records, network, scenario)
    note_hidden_divergence(summary, records)
    if (spent := _ledger_epsilon(config, folder)) is not None:
        summary["epsilon"] = max(summary["epsilon"], spent)
    run_folder.finish_run(folder, network, summary)
    return summary


def _ledger_epsilon(config: Config, folder: Path) -> float | None:
    """The log can lack a release whose client or server died, and the clients' own ledgers cannot."""
    plan = plan_privacy(config)
    if plan is None:
        return None
    honest = config.client_names[: config.clients - config.attackers]
    ledgers = (Ledger(run_folder.client_folder(folder, name) / LEDGER, plan, name=name) for name in honest)
    return max(ledger.epsilon for ledger in ledgers)


@contextmanager
def _advising_to_resume(folder: Path, *, aloud: bool) -> Iterator[None]:
    advice = run_folder.how_to_resume(folder)
    try:
        yield
    except FedveilError as error:
        error.args = (f"{error}\n{advice}",)
        raise
    except KeyboardInterrupt:
        if aloud:
            print(f"Interrupted. {advice}", file=sys.stderr)
        raise
    except Exception as error:
        error.add_note(advice)
        raise
