"""Assembles a server or a client from its config and its own data, for any transport."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from fedveil_client.dp import PrivateTrainer
from fedveil_client.session import Client, Observe
from fedveil_client.training.local import LocalTrainer, Trainer
from fedveil_core.config import Config
from fedveil_core.costs import CostMeter
from fedveil_core.data.rows import Rows, Task
from fedveil_core.models import Network, build_network
from fedveil_core.models.building import training_device
from fedveil_core.privacy import plan_privacy
from fedveil_core.storage.files import writing
from fedveil_crypto.ckks.packing import plan_layout
from fedveil_crypto.ckks.parameters import plan_keys
from fedveil_crypto.ckks.wire import SEAL_VERSION
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.service import PROTOCOL, Link
from fedveil_server.admission import Backend, PlainBackend
from fedveil_server.backends.ckks.backend import EncryptedBackend
from fedveil_server.coordinator.service import Coordinator
from fedveil_server.rounds import Annotate, Server
from fedveil_server.validation import Validation

LEDGER = "privacy.json"


@dataclass(frozen=True)
class Federation:
    """What the server and every client must agree on. `schema` is a digest of columns and scaling."""

    config: Config
    task: Task
    schema: str

    def hello(self, network: Network) -> pb.Hello:
        encryption = plan_keys(self.config).describe() if self.config.encrypted else "none"
        shape = repr((self.config.model.name, network.tensor_sizes, encryption))
        return pb.Hello(
            protocol=PROTOCOL,
            schema=self.schema,
            model=hashlib.sha256(shape.encode()).hexdigest(),
            seal=SEAL_VERSION if self.config.encrypted else "",
        )


class Site:
    """One client's model and the trainers that it has built. `state` is the folder for its privacy ledger."""

    def __init__(self, federation: Federation, name: str, state: Path) -> None:
        self.federation, self.name, self.state = federation, name, state
        config = federation.config
        self.network = build_network(config, federation.task).to(training_device(config.device))
        self._private: list[PrivateTrainer] = []

    def trainer(self, rows: Rows) -> Trainer:
        """The honest trainer, with the config's differential privacy."""
        config = self.federation.config
        plan = plan_privacy(config)
        if plan is None:
            return LocalTrainer(self.network, rows, config.training, seed=config.seed, name=self.name)
        with writing(self.state):
            self.state.mkdir(parents=True, exist_ok=True)
        # Only a simulated attacker has a second trainer: one for its true rows and one for its poisoned ones.
        ledger = self.state / ("privacy-poisoned.jsonl" if self._private else LEDGER)
        self._private.append(PrivateTrainer(config, plan, self.network, rows, name=self.name, ledger=ledger))
        return self._private[-1]

    def spent(self) -> float | None:
        return self._private[0].epsilon if self._private else None

    def client(
        self, trainer: Trainer, samples: int, link: Link, authority: bytes, observe: Observe
    ) -> Client:
        config = self.federation.config
        layout = plan_layout(config, plan_keys(config), self.federation.task, self.network.size)
        hello = self.federation.hello(self.network)
        return Client(config, link, hello, authority, layout, trainer, samples, self.spent, observe)


def build_server(
    federation: Federation,
    rows: Rows,
    folder: Path,
    keyholder: Link | None,
    annotate: Annotate,
    drive: Callable[[Sequence[str]], None] | None = None,
    *,
    run: bytes | None = None,
) -> Server:
    """`rows` are the validation rows; `keyholder` is None in a run without encryption.

    `run` is the name that the keys are signed for. Only a server whose clients outlive it needs to keep one.
    """
    config, meter = federation.config, CostMeter()
    network = build_network(config, federation.task)
    initial, validation = network.vector(), Validation(network, rows)
    backend: Backend = PlainBackend(config, network.size)
    if config.encrypted:
        assert keyholder is not None
        layout = plan_layout(config, plan_keys(config), federation.task, network.size)
        backend = EncryptedBackend(
            config, layout, validation.inputs() if layout.networks else {}, keyholder, meter, run
        )
    coordinator = Coordinator(config, federation.hello(network), backend.upload_limit, drive)
    return Server(config, folder, initial, validation, backend, coordinator, meter, annotate)


@contextmanager
def threads_for(config: Config) -> Iterator[None]:
    """Small dense models run several times faster on one thread."""
    if config.model.name not in ("quadratic", "mlp"):
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(before)
