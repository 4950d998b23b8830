"""Commands that take a federation to separate machines, and its model to new rows."""

import json
import logging
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedveil._cli.app import AsJson, ConfigArgument, Folder, Out, Settings, app
from fedveil_core.errors import FedveilError, InputError
from fedveil_core.storage.text import printable

if TYPE_CHECKING:
    from fedveil._deploy.kit import Kit
    from fedveil_proto.transport.service import Role

KitArgument = Annotated[
    Path, typer.Argument(metavar="KIT", help="A folder from `fedveil provision` or `accept`.")
]
Listen = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Listen here, if callers come through NAT or a forwarded port."),
]

_AGAIN = "Start the same command again to go on where it stopped."


@app.command()
def request(
    name: Annotated[str, typer.Argument(metavar="NAME", help="How the other parties know this one.")],
    role: Annotated[str, typer.Option(metavar="client|keyholder|server")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder, which becomes the kit.")],
) -> None:
    """Make this party's private key, and a request for a kit."""
    from fedveil._deploy.enrolment import request as make_request

    print(
        f"Send {_quoted(make_request(name, role, out))} to whoever provisions. All else in the folder stays "
        "here."
    )


@app.command()
def provision(
    out: Out,
    config: ConfigArgument = None,
    requests: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Each party's request. Without it, all run on this machine."),
    ] = None,
    days: Annotated[int, typer.Option(min=1, max=3650, help="How long the certificates last.")] = 365,
    settings: Settings = None,
) -> None:
    """Write a kit for each key holder, the server and each client."""
    from fedveil._run.configs import resolve_config
    from fedveil_core.config import parse_settings
    from fedveil_core.config.data import DATA_SETS

    resolved = resolve_config(config, parse_settings(settings or []))

    from fedveil._deploy.flower_kits import how_to_use
    from fedveil._deploy.provision import provision as write_kits

    roster = write_kits(resolved, out, requests, days=days)
    own_file = " --data FILE" if resolved.data.path and resolved.data.name not in DATA_SETS else ""
    notes = {name: f"  # reads {printable(path)}, or --data FILE" for name, path in resolved.data.sites or ()}
    addresses = {"server": resolved.network.server, **resolved.keyholder_addresses}
    notes |= {name: f"  # at {address}" for name, address in addresses.items()}
    if requests is None:
        print("These kits hold their private keys, and are for this machine. Start them in any order:")
    else:
        print("Send each party its kit, which holds no private key:")
    for seat, party in roster.seats.items():
        kit = _quoted(out / party.name)
        if requests is not None:
            print(
                f"  {kit}  # {seat.role}" + (f" at {addresses[seat.name]}" if seat.name in addresses else "")
            )
        elif resolved.encrypted or seat.role != "keyholder":
            command = f"fedveil {seat.role} {kit}{notes.get(seat.name, own_file)}"
            print(f"  {how_to_use(resolved, seat.role, out / party.name) or command}")
    if requests is not None:
        print("Each reads it with `fedveil inspect KIT`, compares its fingerprint with the others, and runs")
        print("`fedveil accept KIT --into DIR --fingerprint F`.")
        print(f"Fingerprint: {roster.fingerprint}")


@app.command()
def accept(
    kit: KitArgument,
    into: Annotated[Path, typer.Option(metavar="DIR", help="The folder of your `fedveil request`.")],
    fingerprint: Annotated[str, typer.Option(metavar="F", help="As the other organisations confirmed it.")],
) -> None:
    """Join a kit to this party's key, if its roster has that fingerprint."""
    from fedveil._deploy.enrolment import accept as accept_kit
    from fedveil._deploy.flower_kits import how_to_use
    from fedveil._deploy.kit import read_manifest, seat_of

    roster = accept_kit(kit, into, fingerprint)
    role = seat_of(read_manifest(into)).role
    print("Accepted. Tell the other organisations, and once each has said the same of this fingerprint, run:")
    command = f"fedveil {role} {_quoted(into)}" + " --data FILE" * (role == "client")
    print(f"  {how_to_use(roster.config, role, into) or command}")


@app.command()
def inspect(kit: KitArgument, as_json: AsJson = False) -> None:
    """Print a kit's roster, fingerprint and terms, and what will leave this machine."""
    from fedveil._deploy import inspection

    facts = inspection.inspect(kit)
    print(json.dumps(facts) if as_json else inspection.describe(facts))


@app.command()
def health(kit: KitArgument, listen: Listen = None) -> None:
    """Exit with status 0 if the party of this kit is up on this machine."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from fedveil._deploy.health import require_healthy

    require_healthy(kit, listen)
    print("healthy")


@app.command()
def finish(folder: Folder) -> None:
    """End an interrupted run at its last finished round, with a model and a report."""
    from fedveil._deploy.deployed_run import finish_deployed
    from fedveil._deploy.kit import RUN
    from fedveil._run import run_folder, runner
    from fedveil._run.display import print_summary
    from fedveil._run.summary import require_trained

    if (folder / run_folder.MANIFEST).exists():
        if not (folder / RUN).exists():
            raise InputError(f"{folder} holds no run. Name the kit of the server that played the rounds.")
        folder /= RUN
    if deployed := (folder / run_folder.DEPLOYED).exists():
        summary = finish_deployed(folder)
    else:
        summary = runner.take_up(folder, progress=False, play=False).summary
    print_summary(folder)
    if deployed:
        print(
            "To hand the sites the model, start the server and their clients again. No key holder is needed."
        )
    require_trained(summary, folder)


@app.command()
def keyholder(kit: KitArgument, listen: Listen = None, settings: Settings = None) -> None:
    """Hold the secret key, or a share of it, until the run is over."""
    with _party(kit, "keyholder", settings) as opened:
        from fedveil._deploy.keyholder import run_keyholder

        run_keyholder(opened, listen)


@app.command()
def server(kit: KitArgument, listen: Listen = None, settings: Settings = None) -> None:
    """Run the rounds, or those that are left, and write the results to KIT/run."""
    with _party(kit, "server", settings) as opened:
        from fedveil._deploy.kit import RUN
        from fedveil._deploy.server import run_server
        from fedveil._run.display import print_summary
        from fedveil._run.summary import require_trained

        summary = run_server(opened, listen)
        print_summary(kit / RUN)
    # Outside the block, whose errors advise starting again.
    require_trained(summary, kit / RUN)


@app.command()
def client(
    kit: KitArgument,
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="This site's table, .npz file or folder of images.")
    ] = None,
    held_out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Rows like those, to measure the global model on.")
    ] = None,
    share_metrics: Annotated[
        bool, typer.Option("--share-metrics", help="Tell the server the final model's metrics at this site.")
    ] = False,
    settings: Settings = None,
) -> None:
    """Train on this site's rows until the run is over, and keep the final model in KIT."""
    with _party(kit, "client", settings, data) as opened:
        from fedveil._deploy.client import run_client

        run_client(opened, held_out=held_out, share_metrics=share_metrics)


@app.command()
def predict(
    folder: Folder,
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A table, an .npz or .npy file, or images, as in training.")
    ],
    counterfactuals: Annotated[
        Path | None,
        typer.Option(metavar="OUT.csv", help="Also write, for each row, a changed row of another class."),
    ] = None,
    settings: Settings = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Print CSV with each class's probability instead.")
    ] = False,
) -> None:
    """Print a finished run's label or targets for each row or image, one a line."""
    from fedveil._run.predict import load_predictor
    from fedveil_core.config import parse_settings

    predictor = load_predictor(folder, parse_settings(settings or []))
    rows = predictor.read(file)
    if counterfactuals is not None:
        predictor.write_counterfactuals(rows, counterfactuals)
    print(predictor.probability_table(rows) if probabilities else predictor.label_lines(rows), end="")


def _quoted(path: Path) -> str:
    return printable(shlex.quote(str(path)))


@contextmanager
def _party(
    folder: Path, role: "Role", settings: list[str] | None, data: Path | None = None
) -> Iterator["Kit"]:
    # gRPC reads this when it loads, and would otherwise log every failed connection.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from fedveil._deploy.kit import using_kit
    from fedveil_core.config import parse_settings

    overrides = parse_settings(settings or []) | ({} if data is None else {"data.path": data})
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    for package in ("fedveil", "fedveil_server", "fedveil_client", "fedveil_proto"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        with using_kit(folder, role, overrides) as kit:
            yield kit
    except KeyboardInterrupt:
        print(f"Interrupted. {_AGAIN}", file=sys.stderr)
        raise
    except FedveilError as error:
        if not isinstance(error, InputError):
            ending = f" Or keep the rounds so far with `fedveil finish {_quoted(folder)}`."
            error.args = (f"{error}\n{_AGAIN}{ending if role == 'server' else ''}",)
        raise
