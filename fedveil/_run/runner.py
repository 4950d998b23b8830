"""Runs a whole federation on this machine, from the config to the finished run folder."""

import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from fedveil._classification.repair import repair_model
from fedveil._parties.assembly import Federation, threads_for
from fedveil._report import write_report
from fedveil._report.page import REPORT, STAMP
from fedveil._report.run import live_report
from fedveil._run import given_digest, run_folder
from fedveil._run.configs import ConfigSource, resolve_config
from fedveil._run.display import showing_progress
from fedveil._run.needs import NEEDS, store_needs, stored_needs
from fedveil._run.preflight import check_config, check_memory, check_model
from fedveil._run.stored_reading import reading_as_before
from fedveil._run.summary import Summary, summarise, warn_of_guessing
from fedveil._run.synthetic import drawn_rows, note_synthetic
from fedveil._run.task_checks import check_rows
from fedveil._run.tensorboard import also_to_tensorboard
from fedveil._run.trained import load_network
from fedveil._simulation.inprocess import InProcess, Observer
from fedveil._simulation.launcher import launch
from fedveil._simulation.measures import note_hidden_divergence, simulator_summary
from fedveil._simulation.twin import play_twin
from fedveil_client.dp.ledger import LEDGER, Ledger
from fedveil_client.training.hook_call import Hook
from fedveil_core.classification.class_weights import with_class_weights
from fedveil_core.classification.classifier import as_classifier
from fedveil_core.config import Config
from fedveil_core.config.data import DATA_SETS, GIVEN
from fedveil_core.data.scenario import Scenario, load_scenario
from fedveil_core.errors import FedveilError, InputError
from fedveil_core.models import Network
from fedveil_core.models.devices import default_modes
from fedveil_core.privacy import plan_privacy
from fedveil_core.privacy.coverage import may_store_notes
from fedveil_core.storage.files import read_records, writing
from fedveil_core.storage.folders import make_private
from fedveil_server.checkpoint import ROUNDS, add_missing_buffers, restore
from fedveil_server.records import Record
from fedveil_server.rules import needs_of


@dataclass(frozen=True)
class Result:
    """A finished run: its folder, the contents of its summary.json, and its `model`."""

    folder: Path
    summary: dict[str, Any]

    @cached_property
    def model(self) -> nn.Module:
        """The trained predictor, in evaluation mode and on the CPU."""
        return load_network(self.folder).for_user()


@dataclass(frozen=True)
class Prepared:
    """A run that has passed every check. `federation` still lacks the schema's digest.

    Without `play`, it ends at its last finished round.
    """

    federation: Federation
    scenario: Scenario
    warnings: list[str]
    play: bool = True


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
    prepared = prepare(resolved)
    folder = run_folder.fresh_folder() if out is None else Path(out)
    with run_folder.new_run(folder, resolved) as lock:
        return complete(prepared, folder, lock, progress)


def resume(folder: str | os.PathLike[str], *, progress: bool = False) -> Result:
    """Continue a run from its last checkpoint, with new keys. A finished run is left as it is."""
    return take_up(Path(folder), progress=progress, play=True)


def take_up(folder: Path, *, progress: bool, play: bool) -> Result:
    """Finish a stored run: after the rounds that it lacks if `play`, and otherwise where it stopped."""
    run_folder.refuse_deployed(folder)
    config = run_folder.stored_config(folder)
    with run_folder.existing_run(folder) as lock:
        if (summary := run_folder.stored_summary(folder)) is not None:
            if not (folder / REPORT).exists() or (folder / STAMP).exists():
                write_report(folder)
            return Result(folder, summary)
        if config.data.name == GIVEN:
            raise InputError(
                f"the run in {folder} needs the model and the data that fedveil.simulate was given.\n"
                f"{run_folder.how_to_resume(folder, config)}"
            )
        if (folder / NEEDS).exists():
            # The user may have mended the rule's declaration.
            store_needs(folder, config)
        if not play:
            run_folder.require_a_round(folder)
        return complete(
            replace(prepare(reading_as_before(folder, config)), play=play), folder, lock, progress
        )


def experiment(
    config: Config, folder: Path, scenario: Scenario | None = None, observer: Observer | None = None
) -> Summary:
    """The `Experiment` that sweeps and audits are handed."""
    prepared = prepare(config, scenario)
    with run_folder.new_run(folder, config) as lock:
        return _simulate(prepared, folder, lock, lambda _: None, observer)[0]


@default_modes()
def prepare(
    config: Config,
    scenario: Scenario | None = None,
    model: nn.Module | None = None,
    train: Hook | None = None,
) -> Prepared:
    check_config(config)
    scenario = scenario or load_scenario(config)
    config, warned = with_class_weights(config, scenario.validation.y, scenario.task.classes)
    federation = Federation(config, needs_of(config), scenario.task, model=model, train=train)
    if model is not None and not config.classifies:
        federation = replace(federation, traits=federation.network().traits)
    check_model(federation)
    check_rows(federation, scenario)
    check_memory(federation)
    return Prepared(federation, scenario, warned)


def complete(prepared: Prepared, folder: Path, lock: int, progress: bool) -> Result:
    """Play the rounds that the claimed `folder` lacks, and finish the run there."""
    config, live = prepared.federation.config, live_report(folder)
    if not progress and config.data.name not in DATA_SETS and may_store_notes(config):
        # A column that was left out, or a site in other units, must not wait to be found in the summary.
        _log_notes(prepared.scenario)
    with _advising_to_resume(folder, config, aloud=progress), run_folder.naming_full_disks():
        if progress:
            live.begin()
        with live.until_stopped(), showing_progress(config, folder, enabled=progress) as show:

            def on_round(record: Record) -> None:
                show(record)
                live.refresh(record)

            summary, network = _simulate(prepared, folder, lock, on_round, with_twin=prepared.play)
        write_report(folder)
    if summary["untrained"] and not progress:
        warnings.warn(f"the model is untrained, as {summary['untrained']}", RuntimeWarning, stacklevel=3)
    result = Result(folder, summary)
    # It fills the cached property, so that the model outlives the folder.
    vars(result)["model"] = network.for_user()
    return result


def _simulate(
    prepared: Prepared,
    folder: Path,
    lock: int,
    on_round: Callable[[Record], None],
    observer: Observer | None = None,
    *,
    with_twin: bool = False,
) -> tuple[Summary, Network]:
    config, scenario = prepared.federation.config, prepared.scenario
    make_private(folder)
    if not may_store_notes(config):
        _log_notes(scenario)
    schema = run_folder.store_schema(folder, scenario.encoder)
    federation = replace(prepared.federation, needs=stored_needs(folder, config), schema=schema)
    network = federation.network()
    if federation.model is None:
        given_digest.store_or_check_factory(folder, network.predictor)
    initial = network.vector()
    with threads_for(config):
        add_missing_buffers(folder, initial, network.buffer_place)
        if restore(folder, initial).round < config.rounds and prepared.play:
            with writing(Path("the temporary folder")):
                temporary = tempfile.TemporaryDirectory(prefix="fedveil-", ignore_cleanup_errors=True)
            with temporary as scratch, also_to_tensorboard(config, folder, on_round) as on_round:
                if config.transport == "grpc":
                    launch(federation, scenario, folder, Path(scratch), on_round, lock)
                else:
                    InProcess(federation, scenario, folder, Path(scratch), on_round, observer).run()
        network.load_vector(restore(folder, initial).model)
        records = read_records(folder / ROUNDS)
        summary = summarise(federation, records, network, initial)
        if config.data.synthetic_validation:
            note_synthetic(summary, folder)
            # Without test rows they stay out of the scenario, so that nothing is measured on them.
            scenario = replace(scenario, validation=drawn_rows(folder).rows) if scenario.test else scenario
        if config.repair.backdoor:
            repair_model(summary, as_classifier(network), config, scenario.validation, scenario.test, folder)
        summary |= simulator_summary(federation, records, network, scenario)
    summary["plaintext_twin"] = play_twin(federation, scenario, summary) if with_twin else None
    summary["warnings"] += prepared.warnings
    note_hidden_divergence(summary, records)
    warn_of_guessing(summary, federation, scenario)
    if (spent := _ledger_epsilon(config, folder)) is not None:
        summary["epsilon"] = max(summary["epsilon"], spent)
    run_folder.finish_run(folder, network, summary)
    return summary, network


def _log_notes(scenario: Scenario) -> None:
    for note in scenario.notes:
        logging.getLogger("fedveil.data").warning("warning: %s", note)


def _ledger_epsilon(config: Config, folder: Path) -> float | None:
    """The log can lack a release whose client or server died, and the clients' own ledgers cannot."""
    plan = plan_privacy(config)
    if plan is None:
        return None
    honest = config.client_names[: config.clients - config.attackers]
    ledgers = (Ledger(run_folder.client_folder(folder, name) / LEDGER, plan, name=name) for name in honest)
    return max(ledger.epsilon for ledger in ledgers)


@contextmanager
def _advising_to_resume(folder: Path, config: Config, *, aloud: bool) -> Iterator[None]:
    advice = run_folder.how_to_resume(folder, config)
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
