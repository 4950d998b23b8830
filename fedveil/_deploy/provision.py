"""Writes a kit for each party, with only what that party may have."""

import hashlib
import ipaddress
import logging
import shutil
from pathlib import Path

from fedveil._deploy import kit
from fedveil._deploy.enrolment import (
    Applicant,
    applicant_of,
    data_for_sites,
    digest_of_schema,
    for_sites,
    make_keys,
    read_requests,
    write_files,
)
from fedveil._deploy.flower_kits import flower_config, is_for_flower
from fedveil._deploy.roster import Roster, seats_of, terms_of
from fedveil._deploy.same_model import with_frozen_digest
from fedveil._parties.assembly import Federation
from fedveil._parties.private_files import AUTHORITY, CERTIFICATE, save_rows
from fedveil._run.needs import NEEDS, store_needs
from fedveil._run.preflight import check_config, check_model
from fedveil._run.run_folder import store_schema
from fedveil_core.classification.class_weights import with_class_weights
from fedveil_core.config import Config, Needs, build_config, dump_config
from fedveil_core.config.advice import changed
from fedveil_core.config.data import DATA_SETS
from fedveil_core.config.plugins import is_reference
from fedveil_core.config.schema import host_and_port
from fedveil_core.data.declared import schema_without_rows
from fedveil_core.data.rows import Rows
from fedveil_core.data.scenario import load_scenario, load_servers_rows
from fedveil_core.data.verbatim import NO_SCHEMA, Schema
from fedveil_core.errors import InputError, as_input_error
from fedveil_core.storage.files import read_json
from fedveil_core.storage.folders import CONFIG, claim_folder
from fedveil_core.tasks.configured import configured_task
from fedveil_crypto.pki.certificates import Authority
from fedveil_proto.transport.service import KEYHOLDER, PROBE, SERVER, Peer
from fedveil_server.rules import needs_of

Holdings = dict[str, dict[str, Rows]]
"""By party, the rows that go into its kit, by file name."""

_MANY_ROWS = 2000
_MOST_BYTES = 2 << 30

_log = logging.getLogger("fedveil.data")


def provision(config: Config, out: Path, requests: Path | None = None, *, days: int = 365) -> Roster:
    """Write a kit for each request in the folder `requests`, with a certificate that lasts so many `days`.

    Without requests, the private keys are made here too. `out` must be new or empty, and is left empty if
    anything fails.
    """
    keys: dict[str, dict[str, bytes]] = {}
    if requests is None:
        applicants, keys = _local_parties(config)
    else:
        applicants = read_requests(requests)
        config = _for_applicants(config, [each.request.peer for each in applicants], requests)
    needs = needs_of(config)
    kit.refuse_simulation(config, needs)
    if is_for_flower(config):
        config = flower_config(config, needs)
    if config.encrypted:
        _check_addresses(config)
    if is_reference(config.model.name) and config.model.seed is None:
        # Frozen weights are not exchanged, so the server and the clients must draw the same, also under a
        # later roster. A request's signature is random, and no key holder is given the server's.
        signature = next(each.request.signature for each in applicants if each.request.peer.role == "server")
        config = changed(config, {"model.seed": int.from_bytes(hashlib.sha256(signature).digest()[:8]) >> 1})
    config = build_config(config.model_dump(), {"transport": "grpc"})
    # The device is the clients' to have, and not this machine's.
    check_config(config.model_copy(update={"device": "cpu"}))
    encoder: Schema = NO_SCHEMA
    holdings, frozen = Holdings(), ""
    if not is_for_flower(config):
        encoder, holdings = _share_data(config)
        config, frozen = _with_checked_model(config, needs, encoder, holdings)
    with claim_folder(out):
        if any(out.iterdir()):
            raise InputError(f"{out} is not empty, and kits are never overwritten. Choose another folder.")
        try:
            roster = _write_kits(
                config, encoder, frozen, applicants, Authority(days=days), out, trial=bool(keys)
            )
            for seat, party in roster.seats.items():
                for file, rows in holdings.get(seat.name, {}).items():
                    save_rows(out / party.name / file, rows)
                write_files(out / party.name, keys.get(party.name, {}))
                kit.write_manifest(out / party.name, seat, roster.fingerprint if keys else None)
        except BaseException:
            for written in out.iterdir():
                shutil.rmtree(written, ignore_errors=True)
            raise
    return roster


def _with_checked_model(
    config: Config, needs: Needs, encoder: Schema, holdings: Holdings
) -> tuple[Config, str]:
    """The config with its class weights, and the digest of all of the model that is not exchanged."""
    validation = holdings[SERVER.name].get(kit.VALIDATION, Rows.none(encoder.task))
    config, warnings = with_class_weights(config, validation.y, encoder.task.classes)
    for warning in warnings:
        _log.warning("warning: %s", warning)
    federation = Federation(config, needs, configured_task(config, encoder, validation))
    check_model(federation)
    return config, with_frozen_digest(federation, None).frozen


def _local_parties(config: Config) -> tuple[list[Applicant], dict[str, dict[str, bytes]]]:
    """For a trial on one machine: every party's request, and by name its private keys."""
    holders = config.keyholder_addresses.values() if config.encrypted else ()
    for address in (config.network.server, *holders):
        if not _is_loopback(address.rpartition(":")[0]):
            raise InputError(
                f"{address} is not a loopback address, and whoever makes every party's key can read the "
                "updates. So each party makes its own:\n"
                "1. Each party runs `fedveil request NAME --role client|keyholder|server --out DIR`, and "
                "sends you DIR/request.pem.\n"
                "2. Put those files into one folder, and run this command again with `--requests FOLDER`.\n"
                "3. The parties compare the fingerprint, and each runs `fedveil accept KIT --into DIR "
                "--fingerprint F`."
            )
    roles = {SERVER.name: "server"} | dict.fromkeys(config.keyholder_names, "keyholder")
    made = {
        name: make_keys(name, role)
        for name, role in (roles | dict.fromkeys(config.client_names, "client")).items()
    }
    return [applicant_of(pem) for _, pem in made.values()], {name: keys for name, (keys, _) in made.items()}


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _for_applicants(config: Config, parties: list[Peer], folder: Path) -> Config:
    """The requests say who the clients are. What the config itself says of the parties must fit them."""
    server, holders, clients = (
        [each.name for each in parties if each.role == role] for role in ("server", "keyholder", "client")
    )
    if len(server) != 1 or not clients:
        raise InputError(
            f"{folder} has .pem files with requests from {len(server)} servers and {len(clients)} clients. A "
            "federation takes one server and at least one client."
        )
    if len(holders) != (seats := len(config.keyholder_names)) and (config.encrypted or holders):
        raise InputError(
            f"{folder} has requests from {len(holders)} key holders, and encryption.keyholders = {seats}. "
            "Add or remove a request, or change that key."
        )
    if not (config.names or config.data.sites):
        return build_config(config.model_dump(), {"names": clients})
    if odd := sorted(set(clients) ^ set(config.client_names)):
        key = "data.sites" if config.data.sites else "names"
        raise InputError(
            f"{key} and the requests in {folder} must name the same clients, and only one has {odd[0]}."
        )
    return config


def _check_addresses(config: Config) -> None:
    key = "network.keyholders" if config.network.keyholders else "network.keyholder"
    taken = {config.network.server: "network.server"}
    for name, address in config.keyholder_addresses.items():
        party = key if name == KEYHOLDER.name else f"{name} (by {key})"
        if address in taken:
            raise InputError(
                f'{taken[address]} and {party} are both "{address}". Give each its own host or port.'
            )
        with as_input_error(f"the address of {party}", ValueError):
            host_and_port(address)
        taken[address] = party


def _share_data(config: Config) -> tuple[Schema, Holdings]:
    """Only a named data set, which is public, is shared out. A user's own rows go to the server alone."""
    holdings: Holdings = {}
    data = config.data
    if data.name in DATA_SETS:
        scenario = load_scenario(config)
        schema, validation, test = scenario.encoder, scenario.validation, scenario.test
        holdings = {name: {kit.OWN_ROWS: rows} for name, rows in scenario.clients.items()}
        if data.synthetic_validation:
            # A schema that was fitted on real rows is worth a warning here.
            for note in scenario.notes:
                _log.warning("warning: %s", note)
            return schema, holdings | {SERVER.name: {}}
    elif data.synthetic_validation and not data.path:
        return schema_without_rows(config), {SERVER.name: {}}
    elif config.data.sites and not config.data.path:
        raise InputError(
            "a deployed server needs validation rows of its own, and is never given those of data.sites.\n"
            "Set data.path to a file of about a hundred labelled rows."
        )
    else:
        schema, validation, test, notes = load_servers_rows(config)
        if len(validation) > _MANY_ROWS and config.data.name != "table":
            notes.append(
                f"all {len(validation):,} rows of the server's data are validation rows, which can make "
                "rounds slow. Set data.validation_rows to use fewer."
            )
        for note in notes:
            _log.warning("warning: %s", note)
    files = {kit.VALIDATION: validation, kit.TEST: test}
    holdings[SERVER.name] = {file: rows for file, rows in files.items() if rows}
    if (size := sum(rows.x.nbytes for rows in holdings[SERVER.name].values())) > _MOST_BYTES:
        raise InputError(
            f"the server's rows take {size >> 20:,} MiB, and a kit holds at most {_MOST_BYTES >> 20:,} MiB. "
            "Give the server fewer."
        )
    return schema, holdings


def _write_kits(
    config: Config,
    schema: Schema,
    frozen: str,
    applicants: list[Applicant],
    authority: Authority,
    out: Path,
    *,
    trial: bool,
) -> Roster:
    sites = dict(config.data.sites or ())
    # A site's path is its own business. So are the server's path, sheet and ignored columns.
    config = changed(config, {"names": tuple(sites) or config.names, "data.sites": None})
    places = {name: at for at, name in enumerate(config.client_names)}
    applicants = sorted(
        applicants,
        key=lambda each: (each.request.peer.role != "server", places.get(each.request.peer.name, -1)),
    )
    addresses, parties = {SERVER.name: config.network.server, **config.keyholder_addresses}, []
    seats = seats_of(config, [each.request.peer for each in applicants])
    for each, seat in zip(applicants, seats, strict=True):
        hosts = [host_and_port(addresses[seat.name])[0]] if seat.name in addresses else []
        name, certificate = each.request.peer.name, authority.certify(seat, each.request.key, hosts)
        parties.append({"name": name, "role": seat.role, "certificate": certificate.decode()})
        own = _config_for(seat, config, sites.get(name) if trial else None)
        files = {
            AUTHORITY: authority.certificate,
            CERTIFICATE: certificate,
            CONFIG: dump_config(own).encode(),
        }
        if each.probe is not None:
            probe = {AUTHORITY: authority.certificate, CERTIFICATE: authority.certify(PROBE, each.probe.key)}
            files |= {f"{kit.HEALTH}/{file}": content for file, content in probe.items()}
        write_files(folder := out / name, files)
        store_needs(folder, config)
        kit.write_manifest(folder, seat, None)
        if seat.role != "keyholder":
            store_schema(folder, schema if seat == SERVER else for_sites(schema))
    needs = read_json(folder / NEEDS) if (folder / NEEDS).exists() else None
    digests = {"schema_digest": digest_of_schema(for_sites(schema)), "model_digest": frozen}
    roster = Roster.model_validate({"parties": parties, "terms": terms_of(config), "needs": needs, **digests})
    for party in roster.parties:
        roster.write(out / party.name)
    return roster


def _config_for(seat: Peer, config: Config, path: str | None) -> Config:
    config = changed(config, {"seed": kit.secret_seed()})
    if seat.role == "server":
        return config
    data = data_for_sites(config).model_copy(update={"path": path})
    # A key holder that sees a model's outputs must not know the model.
    return changed(config, {"data": data} | ({"model.seed": None} if seat.role == "keyholder" else {}))
