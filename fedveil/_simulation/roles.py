"""What the server's and each client's process does in a local run. Each loads its own rows alone."""

from functools import partial
from pathlib import Path

from fedveil._parties.assembly import Federation
from fedveil._parties.serving import connect, keyholders_of, serve_rounds
from fedveil._parties.synthetic import server_for
from fedveil._run.run_folder import stored_schema
from fedveil._simulation.scratch import Scratch
from fedveil._simulation.simulator import Annotator, simulated_client
from fedveil_core.config import Config
from fedveil_core.config.plugins import adopt_plugins
from fedveil_proto.transport.service import SERVER
from fedveil_server.progress import progress_to


def be_server(config: Config, folder: Path, scratch: Scratch) -> None:
    federation, name = _federation(scratch), SERVER.name
    credentials = scratch.holding(name, "credentials")
    keyholders = {
        peer.name: connect(config, scratch.address(peer.name), peer, credentials)
        for peer in keyholders_of(config)
        if config.encrypted
    }
    validation = scratch.holding(name, "validation")
    schema = stored_schema(folder)
    annotate = Annotator(federation, validation, scratch.holding(name, "test"), scratch.path, schema)
    server = server_for(federation, validation, folder, keyholders, annotate, schema=schema)
    with progress_to(scratch.report_progress):
        serve_rounds(server, credentials, scratch.address(name), partial(scratch.announce, name))


def be_client(config: Config, folder: Path, scratch: Scratch, name: str) -> None:
    credentials = scratch.holding(name, "credentials")
    client = simulated_client(
        _federation(scratch),
        name,
        scratch.holding(name, "rows"),
        link=connect(config, scratch.address(SERVER.name), SERVER, credentials),
        credentials=credentials,
        folder=folder,
        scratch=scratch.path,
    )
    client.run()


def _federation(scratch: Scratch) -> Federation:
    federation, plugins = scratch.published()
    adopt_plugins(plugins)
    return federation
