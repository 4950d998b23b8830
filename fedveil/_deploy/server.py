"""A deployed server. It keeps an ordinary run folder inside its kit, and continues from it."""

import json
import logging
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from fedveil._deploy.deployed_run import DeployedRun
from fedveil._deploy.kit import FORMAT, RUN, Kit
from fedveil._deploy.roster import MEMBERSHIP
from fedveil._parties.assembly import threads_for, upload_store
from fedveil._parties.serving import (
    HEARTBEAT_SECONDS,
    announce,
    connect,
    listen,
    listen_address,
    serve_rounds,
)
from fedveil._parties.synthetic import SyntheticServer, server_for
from fedveil._report import write_report
from fedveil._report.page import REPORT
from fedveil._report.remarks import problems
from fedveil._report.run import live_report
from fedveil._run import given_digest, run_folder
from fedveil._run.display import round_score
from fedveil._run.metrics import round_scores
from fedveil._run.needs import NEEDS
from fedveil._run.preflight import check_config
from fedveil._run.summary import Summary
from fedveil._run.tensorboard import also_to_tensorboard
from fedveil_core.arrays import Floats
from fedveil_core.classification.classifier import as_classifier
from fedveil_core.config import dump_config, flatten
from fedveil_core.errors import FedveilError, InputError
from fedveil_core.storage.files import write_atomically
from fedveil_core.storage.folders import CONFIG, claim_folder
from fedveil_proto.transport.channels import GrpcLink
from fedveil_proto.transport.errors import Refused, Unreachable, Untrusted
from fedveil_proto.transport.retry import with_retries
from fedveil_proto.transport.service import Link, Peer
from fedveil_server.checkpoint import add_missing_buffers, read_checkpoint, restore
from fedveil_server.classification.repair.inputs import require_repairable
from fedveil_server.coordinator.handover import Handover, read_receipts
from fedveil_server.coordinator.service import Coordinator
from fedveil_server.records import Record
from fedveil_server.rounds import Server

_MAY_CHANGE = (
    "network.",
    "encryption.workers",
    "encryption.scheduler",
    "device",
    "repair.",
    "evaluation.tensorboard",
)

_log = logging.getLogger(__name__)


def run_server(kit: Kit, listen: str | None = None) -> Summary:
    """Play the rounds that are left, and hand the final model to the sites that lack it."""
    config, folder = kit.config, kit.folder / RUN
    address = listen_address(config.network.server, listen)
    check_config(config.model_copy(update={"device": "cpu"}))
    run = DeployedRun.of_kit(config, kit.needs, kit.folder, kit.roster, folder)
    if config.repair.backdoor:
        require_repairable(as_classifier(run.federation.network()))
    with claim_folder(folder), threads_for(config):
        claim_run(kit, folder)
        if run_folder.stored_summary(folder) is None:
            run_folder.store_schema(folder, run.encoder)
            given_digest.store_or_check_factory(folder, run.network.predictor)
            add_missing_buffers(folder, run.initial, run.network.buffer_place)
            _play_rounds(kit, run, address)
        elif (receipts := read_receipts(folder)) is not None and set(config.client_names) - receipts.keys():
            _offer_model(kit, run, address)
        _log_receipts(config.client_names, read_receipts(folder))
        write_report(folder)
        return run.conclude()


def claim_run(kit: Kit, folder: Path) -> None:
    """Store the config in the run folder, if it still fits the run there."""
    config = kit.config
    if read_checkpoint(folder) is not None:
        before, now = flatten(run_folder.stored_config(folder).model_dump()), flatten(config.model_dump())
        # The parties may change, by a roster that was accepted.
        agreed = set(MEMBERSHIP) - kit.roster.differences(config).keys() if kit.roster else set()
        fixed = [key for key in now if key not in agreed and not key.startswith(_MAY_CHANGE)]
        if changed := [key for key in fixed if now[key] != before[key]]:
            began = ", ".join(f"{key} = {json.dumps(before[key])}" for key in changed)
            raise InputError(
                f"config mismatch: the run in {folder} began with {began}.\n"
                "Go on with that, or provision new kits for a new run."
            )
    write_atomically(folder / run_folder.DEPLOYED, json.dumps({"format": FORMAT}) + "\n")
    if (kit.folder / NEEDS).exists():
        write_atomically(folder / NEEDS, (kit.folder / NEEDS).read_bytes())
    write_atomically(folder / CONFIG, dump_config(config), secret=True)


def _play_rounds(kit: Kit, run: DeployedRun, address: str) -> None:
    done, rounds = restore(run.folder, run.initial).round, kit.config.rounds
    if done:
        _log.info("continuing after round %d of %d", done, rounds)
    with keyholder_links(kit) as (links, reach), reporting_server(run, links) as server:

        def listening(port: int) -> None:
            announce("server", address)(port)
            if done < rounds:
                reach()

        server.coordinator.handover = Handover(run.folder, run.final_model)
        serve_rounds(server, kit.credentials, address, listening)


@contextmanager
def keyholder_links(kit: Kit) -> Iterator[tuple[Mapping[str, Link], Callable[[], None]]]:
    """Yield the links by name, and a function that waits for the holders and then keeps in touch."""
    config, stopped = kit.config, threading.Event()

    def reach() -> None:
        for link in links.values():
            threading.Thread(target=_send_heartbeats, args=(link, stopped), daemon=True).start()
        for link in links.values():
            _await_keyholder(link, config.network.patience)

    with ExitStack() as stack:
        links = {
            name: stack.enter_context(closing(connect(config, at, Peer("keyholder", name), kit.credentials)))
            for name, at in config.keyholder_addresses.items()
            if config.encrypted
        }
        stack.callback(stopped.set)
        yield links, reach


@contextmanager
def reporting_server(run: DeployedRun, keyholders: Mapping[str, Link]) -> Iterator[Server | SyntheticServer]:
    """The server of `run`, which scores each round's model, logs it, and keeps the report up to date."""
    config, folder, live = run.federation.config, run.folder, live_report(run.folder)
    scored = {which: rows for which, rows in (("validation", run.validation), ("test", run.test)) if rows}

    def annotate(record: Record, model: Floats) -> None:
        run.network.load_vector(model)
        for which, rows in scored.items():
            record.update(round_scores(run.network, rows, which))
        scores = "".join(f"  {which} {round_score(record, which)}" for which in scored)
        _log.info("round %d/%d%s  %.1f s", record["round"], config.rounds, scores, record["wall_seconds"])
        for problem in problems(record):
            _log.info("  warning: %s", problem)
        on_round(record)

    with also_to_tensorboard(config, folder, live.refresh) as on_round, live.until_stopped():
        live.begin()
        _log.info("live report: %s", folder / REPORT)
        # The seed cannot stand in for it: in kits of earlier releases, every party may have the same.
        secret = secrets.randbits(256)
        yield server_for(
            run.federation, run.validation, folder, keyholders, annotate, secret=secret, schema=run.encoder
        )


def _offer_model(kit: Kit, run: DeployedRun, address: str) -> None:
    """For a run that is over. No key holder is needed."""
    config, hello = kit.config, run.federation.hello(run.network)
    names, patience = config.client_names, config.network.patience
    with closing(
        Coordinator(names, hello, upload_store(config, run.folder, 0), config.network)
    ) as coordinator:
        coordinator.handover = Handover(run.folder, run.final_model)
        with listen(coordinator.service, address, kit.credentials, len(names), announce("server", address)):
            _log.info("the run is over; waiting up to %g s for the sites that lack its model", patience)
            coordinator.finish(patience)


def _log_receipts(names: list[str], receipts: dict[str, dict[str, float]] | None) -> None:
    if receipts is None:
        return
    for name, metrics in receipts.items():
        if metrics:
            _log.info(
                "%s measured %s", name, ", ".join(f"{key} {value:.4g}" for key, value in metrics.items())
            )
    if lacking := [name for name in names if name not in receipts]:
        _log.info("not fetched by %s: to hand them the model, start the server again", ", ".join(lacking))


def _send_heartbeats(link: GrpcLink, stopped: threading.Event) -> None:
    """A key holder hears nothing else while the clients train, and gives up on a silent server."""
    while not stopped.wait(HEARTBEAT_SECONDS):
        # gRPC raises ValueError if the link has just been closed.
        with suppress(Refused, Unreachable, Untrusted, ValueError):
            link.check()


def _await_keyholder(link: GrpcLink, patience: float) -> None:
    """A wrong address or kit shows now, and not only once the clients have come."""
    try:
        with_retries(link.check, patience=patience)
    except Untrusted as error:
        raise InputError(str(error)) from None
    except (Unreachable, Refused) as error:
        raise FedveilError(
            f"{error}.\nStart the key holder, and check its address under [network]."
        ) from None
