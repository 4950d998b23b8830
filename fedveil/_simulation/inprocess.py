"""Runs every party in this process: the same parties and messages as over gRPC, without sockets."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

from fedveil._parties.assembly import Federation
from fedveil._parties.serving import keyholders_of
from fedveil._parties.synthetic import server_for
from fedveil._simulation.simulator import Annotator, simulated_client
from fedveil_core.arrays import Floats
from fedveil_core.costs import CostMeter, Costs, unbilled
from fedveil_core.data.scenario import Scenario
from fedveil_core.errors import FedveilError
from fedveil_core.storage.folders import keyholder_folder
from fedveil_crypto.keyholder.service import KeyHolder
from fedveil_crypto.pki.certificates import Authority
from fedveil_proto.transport.chunks import Payload
from fedveil_proto.transport.service import SERVER, LocalLink, Peer, Service, Tap
from fedveil_server.records import Record


class Observer(Protocol):
    """Looks on in a run. The audit's is in fedveil_bench/experiment.py, which describes each method."""

    def message(self, caller: Peer, method: str, request: bytes, reply: bytes) -> None: ...
    def update(self, client: str, round_number: int, model: Floats, update: Floats) -> None: ...
    def keyholder(self, keyholder: KeyHolder) -> None: ...


class _ServerLink(LocalLink):
    """The server handles a call in its caller's thread, and pays for that itself."""

    def __init__(self, service: Service, caller: Peer, tap: Tap | None, meter: CostMeter) -> None:
        super().__init__(service, caller, tap)
        self._meter = meter

    def _exchange(self, method: str, request: Payload, limit: int) -> bytes:
        with self._meter.phase("waiting"):
            return super()._exchange(method, request, limit)


class InProcess:
    def __init__(
        self,
        federation: Federation,
        scenario: Scenario,
        folder: Path,
        scratch: Path,
        on_round: Callable[[Record], None],
        observer: Observer | None = None,
    ) -> None:
        config, authority = federation.config, Authority()
        self._observer, self._attackers = observer, set(config.attacker_names)
        self._honest_updates: dict[str, Floats] = {}
        # A tap costs a whole copy of each message.
        tap = None if observer is None else self._tap
        self.keyholders = {
            peer.name: KeyHolder(
                config,
                federation.needs,
                peer.name,
                authority.issue(peer),
                keyholder_folder(folder, peer.name),
            )
            for peer in keyholders_of(config)
            if config.encrypted
        }
        self.links = {name: LocalLink(each.service, SERVER, tap) for name, each in self.keyholders.items()}
        if observer is not None:
            for keyholder in self.keyholders.values():
                observer.keyholder(keyholder)
        annotator = Annotator(federation, scenario.validation, scenario.test, scratch, scenario.encoder)

        def annotate(record: Record, model: Floats) -> None:
            self._honest_updates.clear()
            annotator(record, model)
            on_round(record)

        self.server = server_for(
            federation,
            scenario.validation,
            folder,
            self.links,
            annotate,
            self._drive,
            schema=scenario.encoder,
        )
        self.clients = {
            name: simulated_client(
                federation,
                name,
                rows,
                link=_ServerLink(
                    self.server.coordinator.service, Peer("client", name), tap, self.server.meter
                ),
                credentials=authority.issue(Peer("client", name)),
                folder=folder,
                scratch=scratch,
                validation=scenario.validation,
                honest_updates=self._honest_updates,
                observe=partial(self._observe, name),
            )
            for name, rows in scenario.clients.items()
        }

    def run(self) -> None:
        try:
            self.server.run()
        except FedveilError:
            for keyholder in self.keyholders.values():
                if keyholder.failure is not None:
                    raise keyholder.failure from None
            raise

    def _drive(self, asked: Sequence[str]) -> None:
        # Attackers go last, since some attacks are made from the honest updates.
        for name in sorted(asked, key=self._attackers.__contains__):
            self.clients[name].step()

    def _tap(self, caller: Peer, method: str, request: bytes, reply: bytes) -> None:
        if self._observer is not None:
            with unbilled():
                self._observer.message(caller, method, request, reply)

    def _observe(self, name: str, round_number: int, model: Floats, update: Floats, _: Costs) -> None:
        if name not in self._attackers:
            self._honest_updates[name] = update
        if self._observer is not None:
            self._observer.update(name, round_number, model, update)
