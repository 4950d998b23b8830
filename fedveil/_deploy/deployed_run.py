"""The run of a deployed server, and how it ends: after its last round, or early by `fedveil finish`."""

from dataclasses import dataclass
from pathlib import Path

from fedveil._classification.repair import repair_model
from fedveil._deploy.flower_kits import is_for_flower
from fedveil._deploy.kit import TEST, VALIDATION, accepted_roster
from fedveil._deploy.roster import Roster
from fedveil._deploy.same_model import with_frozen_digest
from fedveil._parties.assembly import Federation, threads_for
from fedveil._parties.private_files import load_rows
from fedveil._report import write_report
from fedveil._report.remarks import without_noise
from fedveil._run import run_folder
from fedveil._run.metrics import final_metrics
from fedveil._run.needs import stored_needs
from fedveil._run.summary import Summary, summarise, warn_of_guessing
from fedveil._run.synthetic import note_synthetic
from fedveil_core.arrays import Floats
from fedveil_core.classification.classifier import as_classifier
from fedveil_core.config import Config, Needs
from fedveil_core.data.rows import Rows
from fedveil_core.data.verbatim import Schema
from fedveil_core.errors import InputError
from fedveil_core.models import Network
from fedveil_core.privacy import plan_privacy
from fedveil_core.storage.files import read_records
from fedveil_core.storage.folders import claim_folder
from fedveil_core.tasks.configured import configured_task
from fedveil_server.checkpoint import ROUNDS, add_missing_buffers, restore
from fedveil_server.coordinator.handover import write_receipts
from fedveil_server.records import Record


@dataclass
class DeployedRun:
    """The run in `folder`, and the server's rows on which its model is measured."""

    federation: Federation
    encoder: Schema
    validation: Rows
    test: Rows | None
    folder: Path

    def __post_init__(self) -> None:
        self.network = self.federation.network()
        self.initial = self.network.vector()

    @classmethod
    def of_kit(
        cls, config: Config, needs: Needs, kit: Path | None, roster: Roster | None, folder: Path
    ) -> "DeployedRun":
        """Without the server's `kit` there are no rows to measure or repair the model on."""
        encoder = run_folder.stored_schema(kit or folder)
        real = not config.data.synthetic_validation
        validation = load_rows(kit / VALIDATION) if kit and real else Rows.none(encoder.task)
        test = load_rows(kit / TEST) if kit and (kit / TEST).exists() else None
        task = configured_task(config, encoder, validation)
        federation = Federation(config, needs, task, encoder.fingerprint, simulated=False)
        return cls(with_frozen_digest(federation, roster), encoder, validation, test, folder)

    def conclude(self) -> Summary:
        """Store the model and the summary as of the last finished round, unless they are there."""
        folder, network, config = self.folder, self.network, self.federation.config
        if (summary := run_folder.stored_summary(folder)) is not None:
            return summary
        validation, test, names = self.validation, self.test, self.encoder.class_names
        network.load_vector(restore(folder, self.initial).model)
        summary = _summarise(self.federation, read_records(folder / ROUNDS), network, self.initial)
        if config.repair.backdoor:
            repair_model(summary, as_classifier(network), config, validation, test, folder)
        summary["metrics"] = final_metrics(network, validation, test, names)
        if config.data.synthetic_validation:
            note_synthetic(summary, folder)
        warn_of_guessing(summary, self.federation)
        write_receipts(folder, {})
        run_folder.finish_run(folder, network, summary)
        return summary

    def final_model(self) -> tuple[int, Floats]:
        """The last round, and the model that the folder holds, which is the repaired one after a repair."""
        rounds = self.conclude()["rounds_completed"]
        run_folder.load_model(self.folder, self.network)
        return rounds, self.network.vector()


def finish_deployed(folder: Path) -> Summary:
    """End the run in `folder`. It needs no other party, and no valid certificate."""
    config, around = run_folder.stored_config(folder), folder.resolve().parent
    kit = around if (around / run_folder.MANIFEST).exists() else None
    with claim_folder(folder), threads_for(config):
        run_folder.require_a_round(folder)
        if is_for_flower(config):
            played = len(read_records(folder / ROUNDS))
            raise InputError(f"only its Flower app has this run's model. Run it with num_rounds = {played}.")
        roster = None if kit is None else accepted_roster(kit)
        run = DeployedRun.of_kit(config, stored_needs(folder, config), kit, roster, folder)
        add_missing_buffers(folder, run.initial, run.network.buffer_place)
        summary = run.conclude()
        write_report(folder)
    return summary


def _summarise(federation: Federation, records: list[Record], network: Network, initial: Floats) -> Summary:
    summary = summarise(federation, records, network, initial)
    if "validation_accuracy" in records[-1]:
        summary["validation_accuracy"] = records[-1]["validation_accuracy"]
    if (plan := plan_privacy(federation.config)) is None:
        return summary
    # A client may have spent more than it lived to report, but its ledger stops at the budget.
    summary["epsilon"] = max(summary["epsilon"], plan.epsilon)
    if warning := without_noise(records):
        summary |= {"epsilon": None, "privacy": None}
        summary["warnings"].append(warning)
    return summary
