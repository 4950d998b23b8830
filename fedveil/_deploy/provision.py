"""Writes a kit for each party, with only what that party may have."""

import logging
import secrets
import shutil
from dataclasses import replace
from pathlib import Path

from fedveil._deploy import kit
from fedveil._parties.assembly import Federation
from fedveil._parties.private_files import save_rows
from fedveil._run.preflight import check_config, check_model
from fedveil._run.run_folder import store_schema
from fedveil_core.config import Config, build_config
from fedveil_core.config.data import DataConfig
from fedveil_core.config.schema import host_and_port
from fedveil_core.data.class_weights import with_class_weights
from fedveil_core.data.encoder import Encoder
from fedveil_core.data.fitting import fit_table
from fedveil_core.data.rows import Rows
from fedveil_core.data.scenario import load_scenario
from fedveil_core.data.tables.records import Dialect
from fedveil_core.errors import InputError
from fedveil_core.storage.folders import claim_folder
from fedveil_crypto.ckks.parameters import plan_keys
from fedveil_crypto.pki.certificates import Authority
from fedveil_proto.transport.service import KEYHOLDER, SERVER, Peer
from fedveil_server.rules import needs_of

Holdings = dict[str, dict[str, Rows]]
"""By party, the rows that go into its kit, by file name."""


def provision(config: Config, out: Path) -> None:
    """`out` must be new or empty, and is left empty if anything fails."""
    needs = needs_of(config)
    kit.refuse_simulation(config, needs)
    if config.encrypted and config.network.server == config.network.keyholder:
        raise InputError(
            f'network.server and network.keyholder are both "{config.network.server}". '
            "Give each its own host or port."
        )
    config = build_config(config.model_dump(), {"transport": "grpc"})
    # The device is the clients' to have, and not this machine's.
    check_config(config.model_copy(update={"device": "cpu"}))
    encoder, holdings = _share_data(config)
    validation = holdings[SERVER.name][kit.VALIDATION]
    config, warnings = with_class_weights(config, validation.y, encoder.task.classes)
    for warning in warnings:
        logging.getLogger("fedveil.data").warning("warning: %s", warning)
    check_model(Federation(config, needs, encoder.task))
    with claim_folder(out):
        if any(out.iterdir()):
            raise InputError(f"{out} is not empty, and kits are never overwritten. Choose another folder.")
        try:
            _write_kits(config, encoder, holdings, out)
        except BaseException:
            for written in out.iterdir():
                shutil.rmtree(written, ignore_errors=True)
            raise


def _share_data(config: Config) -> tuple[Encoder, Holdings]:
    if config.data.name == "table":
        encoder, validation = fit_table(config.data)
        return encoder, {SERVER.name: {kit.VALIDATION: validation}}
    scenario = load_scenario(config)
    holdings = {name: {kit.OWN_ROWS: rows} for name, rows in scenario.clients.items()}
    holdings[SERVER.name] = {kit.VALIDATION: scenario.validation, kit.TEST: scenario.test}
    return scenario.encoder, holdings


def _write_kits(config: Config, encoder: Encoder, holdings: Holdings, out: Path) -> None:
    authority, network = Authority(), config.network
    # Paths, sheets and ignored columns describe the server's file, and are nobody else's business.
    shared = config.model_copy(update={"data": DataConfig(name=config.data.name)})
    kit.write_kit(out / KEYHOLDER.name, KEYHOLDER, shared, authority, host_and_port(network.keyholder)[0])
    kit.write_kit(out / SERVER.name, SERVER, _for_server(config), authority, host_and_port(network.server)[0])
    store_schema(out / SERVER.name, encoder)
    for name in config.client_names:
        kit.write_kit(out / name, Peer("client", name), shared, authority)
        store_schema(out / name, replace(encoder, dialect=Dialect()))
    for party, files in holdings.items():
        for file, rows in files.items():
            save_rows(out / party / file, rows)


def _for_server(config: Config) -> Config:
    """A key holder that sees a model's outputs must not know the model, and the seed gives the first one."""
    if config.encrypted and plan_keys(needs_of(config), config.model).disclosure is not None:
        return config.model_copy(update={"seed": secrets.randbits(63)})
    return config
