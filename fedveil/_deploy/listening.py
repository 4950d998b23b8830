"""Where a deployed party listens."""

import ipaddress
import logging

from fedveil._parties.serving import Listening
from fedveil_core.config.schema import host_and_port
from fedveil_core.errors import InputError

_log = logging.getLogger(__name__)


def listen_address(public: str, chosen: str | None) -> str:
    """`public` is the address that the party's callers use; `chosen` is that of --listen."""
    try:
        host, port = host_and_port(chosen or public)
    except ValueError as error:
        raise InputError(f"--listen {error}") from None
    if host == "localhost":
        # By name gRPC would also try ::1, and would not notice that the port is taken on 127.0.0.1.
        return f"127.0.0.1:{port}"
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        # A machine often resolves its own name to loopback, where nobody else could reach it.
        return chosen or f"[::]:{port}"
    return f"{host}:{port}"


def announce(party: str, address: str) -> Listening:
    return lambda _: _log.info("the %s listens on %s", party, address)
