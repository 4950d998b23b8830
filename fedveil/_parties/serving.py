"""Puts the key holder or the server on a port, until the run is over."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fedveil_core.config import Config
from fedveil_core.errors import InputError
from fedveil_proto.transport.channels import CannotListen, Credentials, GrpcLink, serving
from fedveil_proto.transport.service import Peer, Service

if TYPE_CHECKING:
    from fedveil_crypto.keyholder.service import KeyHolder
    from fedveil_server.rounds import Server

Listening = Callable[[int], None]
"""Is told the port, once calls are accepted."""

_SHORTEST_TIMEOUT = 120.0


def serve_keyholder(
    keyholder: "KeyHolder", credentials: Credentials, address: str, listening: Listening
) -> None:
    with _listen(keyholder.service, address, credentials, 1, listening):
        keyholder.finished.wait()
    if keyholder.failure is not None:
        raise keyholder.failure


def serve_rounds(server: "Server", credentials: Credentials, address: str, listening: Listening) -> None:
    with _listen(server.coordinator.service, address, credentials, len(server.sampler.names), listening):
        server.run()


def connect(config: Config, address: str, callee: Peer, credentials: Credentials) -> GrpcLink:
    return GrpcLink(address, callee, credentials, timeout=max(config.network.deadline, _SHORTEST_TIMEOUT))


@contextmanager
def _listen(
    service: Service, address: str, credentials: Credentials, peers: int, listening: Listening
) -> Iterator[None]:
    try:
        with serving(service, address, credentials, peers=peers) as port:
            listening(port)
            yield
    except CannotListen as error:
        raise InputError(str(error)) from None
