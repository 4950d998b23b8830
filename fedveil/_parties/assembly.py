"""Assembles a server or a client from its config and its own data, for any transport."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import nn

from fedveil_client.dp.checks import require_separate_rows
from fedveil_client.dp.ledger import LEDGER
from fedveil_client.dp.trainer import PrivateTrainer
from fedveil_client.session import Client, Observe
from fedveil_client.trainers import local_trainer_for, private_trainer_for
from fedveil_client.training.hook import HookTrainer
from fedveil_client.training.hook_call import Hook
from fedveil_client.training.local import Trainer
from fedveil_core.config import Config, Needs
from fedveil_core.costs import CostMeter
from fedveil_core.data.lazy import LazyInputs
from fedveil_core.data.rows import Rows, Task
from fedveil_core.errors import InputError
from fedveil_core.models import Network
from fedveil_core.models.building import build_network
from fedveil_core.models.devices import CPU, default_modes, seeded_torch, training_device
from fedveil_core.models.traits import ModelTraits
from fedveil_core.privacy import plan_privacy
from fedveil_core.storage.files import writing
from fedveil_crypto.ckks.packing import Layout
from fedveil_crypto.protocol.terms import Terms
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.channels import Credentials
from fedveil_proto.transport.service import PROTOCOL, Link
from fedveil_proto.transport.uploads import ENVELOPE_BYTES
from fedveil_server.backends.base import Backend
from fedveil_server.backends.encrypted.backend import EncryptedBackend
from fedveil_server.backends.encrypted.holders import Holders
from fedveil_server.backends.encrypted.nonlinear import Circuits
from fedveil_server.backends.plain import PlainBackend
from fedveil_server.classification.validation import ClassValidation
from fedveil_server.coordinator.sampling import ClientSampler
from fedveil_server.coordinator.service import Coordinator
from fedveil_server.diagnosis import explain_round
from fedveil_server.optimizer import ServerOptimizer
from fedveil_server.round_context import RoundContext
from fedveil_server.rounds import Annotate, Server
from fedveil_server.rules import make_rule
from fedveil_server.upload_store import UploadStore
from fedveil_server.validation import Validation

_VALIDATION_BYTES = 256 << 20


@dataclass(frozen=True)
class Federation:
    """What the server and every client must agree on.

    Attributes:
        schema: A digest of columns and scaling.
        model: The module that `simulate` was given, in place of one that the config names.
        train: A user's training loop.
        simulated: Whether that loop's random numbers follow from the seed.
        frozen: In a deployment, a digest of all of the model that is not exchanged.
        traits: Those of `model`, if they are known. Finding them takes several passes over it.
    """

    config: Config
    needs: Needs
    task: Task
    schema: str = ""
    model: nn.Module | None = None
    train: Hook | None = None
    simulated: bool = True
    frozen: str = ""
    traits: ModelTraits | None = None

    def __post_init__(self) -> None:
        if self.train is not None and self.config.training.proximal_mu:
            raise InputError(
                "training.proximal_mu adds a term to the loss, which fedveil cannot do inside your own "
                "training loop, the train hook.\nRemove the key and add the term in your loop, which is "
                "given the global model, or leave the training to fedveil."
            )

    def network(self) -> Network:
        """A new copy of the initial model."""
        config = self.config
        generator = self.needs.generator
        return build_network(
            config.model,
            self.task,
            seed=config.seed,
            generator=generator,
            given=self.model,
            traits=self.traits,
        )

    def local_trainer(self, network: Network, rows: Rows, name: str) -> Trainer:
        """A client's training, without differential privacy."""
        config = self.config
        trainer = local_trainer_for(self.task)(
            network, rows, config.training, seed=config.seed, name=name, rounds=config.rounds
        )
        if self.train is None:
            return trainer
        seed = config.seed if self.simulated else None
        return HookTrainer(network, rows, self.train, trainer, name, seed, config.training.batch_size)

    def terms(self, network: Network) -> Terms | None:
        """Those of the rounds of training, if they are encrypted."""
        if not self.config.encrypted:
            return None
        return Terms.of(self.config, self.needs, network.size, network.predictor_size)

    def hello(self, network: Network) -> pb.Hello:
        shape = repr((self.config.model.name, network.tensor_sizes, self.config.encryption.scheme))
        if self.config.data.synthetic_validation:
            shape += repr(("synthetic", self.config.data.range))
        model = hashlib.sha256(shape.encode()).hexdigest()
        return pb.Hello(protocol=PROTOCOL, schema=self.schema, model=model, frozen=self.frozen)


def check_private_training(federation: Federation, network: Network) -> None:
    """Refuse, by name, what the accounting of DP-SGD does not cover."""
    if federation.config.dp.mechanism != "dp-sgd":
        return
    if federation.train is not None:
        raise InputError(
            'dp.mechanism = "dp-sgd" clips the gradient of each row, which fedveil cannot do inside your '
            "own training loop, the train hook.\n"
            'Use dp.mechanism = "update", or leave the training to fedveil.'
        )
    require_separate_rows(network)


class ClientBuilder:
    """Builds one client and its trainers around one model. `state` is the folder for its privacy ledger."""

    @default_modes()
    def __init__(self, federation: Federation, name: str, state: Path) -> None:
        self.federation, self.name, self.state = federation, name, state
        config = federation.config
        self.network = federation.network().to(training_device(config.device))
        check_private_training(federation, self.network)
        self._private: list[PrivateTrainer] = []

    @default_modes()
    def trainer(self, rows: Rows) -> Trainer:
        """The honest trainer, with the config's differential privacy."""
        config = self.federation.config
        plan, local = plan_privacy(config), self.federation.local_trainer(self.network, rows, self.name)
        if plan is None:
            return local
        with writing(self.state):
            self.state.mkdir(parents=True, exist_ok=True)
        # Only a simulated attacker has a second trainer: one for its true rows and one for its poisoned ones.
        ledger = self.state / ("privacy-poisoned.jsonl" if self._private else LEDGER)
        kind = private_trainer_for(self.federation.task)
        private = partial(kind, plan=plan, seed=config.seed, name=self.name, ledger=ledger)
        self._private.append(private(self.network, rows, config.training, config.dp, local=local))
        return self._private[-1]

    def spent(self) -> float | None:
        return self._private[0].epsilon if self._private else None

    def client(
        self,
        trainer: Trainer,
        samples: int,
        link: Link,
        credentials: Credentials,
        observe: Observe,
    ) -> Client:
        federation, config = self.federation, self.federation.config
        return Client(
            name=self.name,
            size=self.network.size,
            terms=federation.terms(self.network),
            rounds=config.rounds,
            patience=config.network.patience,
            link=link,
            hello=federation.hello(self.network),
            credentials=credentials,
            trainer=trainer,
            samples=samples,
            spent=self.spent,
            observe=observe,
        )


def build_server(
    federation: Federation,
    rows: Rows,
    folder: Path,
    keyholders: Mapping[str, Link],
    annotate: Annotate,
    drive: Callable[[Sequence[str]], None] | None = None,
    *,
    secret: int | None = None,
    shared: tuple[Coordinator, CostMeter] | None = None,
) -> Server:
    """`rows` are the validation rows; `keyholders` are by name, and not used without encryption.

    `secret` draws what clients must not foresee. A simulation leaves that to the seed, so that it repeats.
    `shared` are the parts that the round of class statistics has used already.
    """
    config, needs, network = federation.config, federation.needs, federation.network()
    coordinator, meter = shared or (None, CostMeter())
    if needs.planes and needs.first_order:
        # The backward passes are as heavy as a client's training.
        network.to(training_device(config.device))
    if isinstance(rows.x, LazyInputs) and rows.x.nbytes <= _VALIDATION_BYTES:
        # They are used many times in a round, and a Dataset that augments would give other rows each time.
        with seeded_torch(CPU, config.seed):
            rows = rows.in_memory()
    # Few rules train on the server, and a trainer for a user's hook copies the model.
    trainer = cache(partial(federation.local_trainer, network, rows, "server"))
    kind = ClassValidation if federation.task.classifies else Validation
    validation = kind(network, rows, lambda model, number: trainer().update(model, number))
    initial, rule = network.vector(), make_rule(config)
    if config.data.synthetic_validation and isinstance(validation, ClassValidation):
        validation.left_out[np.setdiff1d(np.arange(validation.classes), rows.y)] = True
    max_norm, per_round = config.aggregation.max_norm, config.clients_per_round
    validation.buffer_guard.robust = rule.withstands_attackers
    initial = validation.buffer_guard.start(initial, max_norm)
    terms = federation.terms(network)
    backend = build_backend(federation, terms, network.size, max_norm, folder, keyholders, meter, validation)
    uploads = upload_store(config, folder, backend.update_limit)
    privacy, names, hello = plan_privacy(config), config.client_names, federation.hello(network)
    with_cohort = f" with encryption.min_cohort = {config.min_cohort:g}" * config.encrypted
    return Server(
        rule=rule,
        sampler=ClientSampler(
            names=names,
            per_round=per_round,
            seed=config.seed,
            quorum=config.network.quorum,
            fewest=rule.min_useful_updates,
            fewest_for=config.aggregation.rule + with_cohort,
            privacy=privacy,
        ),
        coordinator=coordinator
        or Coordinator(names, hello, uploads, config.network, private=bool(privacy), drive=drive),
        backend=backend,
        context_for=partial(
            RoundContext.of_round, validation=validation, needs=needs, seed=config.seed, secret=secret
        ),
        initial_model=initial,
        folder=folder,
        meter=meter,
        annotate=annotate,
        explain=partial(
            explain_round, dp=config.dp, learning_rate=config.training.learning_rate, max_norm=max_norm
        ),
        rounds=config.rounds,
        record_planes=config.planes.record,
        max_samples=config.aggregation.max_samples,
        optimizer=ServerOptimizer(config.training, network.buffer_place),
    )


def build_backend(
    federation: Federation,
    terms: Terms | None,
    size: int,
    max_norm: float,
    folder: Path,
    keyholders: Mapping[str, Link],
    meter: CostMeter,
    validation: Validation | None = None,
) -> Backend:
    """For updates of this `size`, which are encrypted if there are `terms`."""
    if terms is None:
        return PlainBackend(size, max_norm)
    config, task, plan = federation.config, federation.task, terms.circuit_keys
    layout = inputs = None
    if plan is not None and plan.disclosure is not None and isinstance(validation, ClassValidation):
        shape = math.prod(task.input_shape), config.model.hidden, task.classes
        layout = Layout.quadratic(plan, *shape, generator=federation.needs.generator)
        inputs = validation.inputs()
    local = config.encryption.scheduler is None
    circuits = Circuits(plan, layout, inputs, folder, local_workers=local) if plan else None
    # For the class statistics, workers would take longer to start than the few ciphertexts take here.
    settings = config.encryption.model_copy(update={"workers": 0, "scheduler": None} if terms.votes else {})
    holders = Holders(keyholders, meter, config.network.patience)
    return EncryptedBackend(terms, holders, meter, settings, max_norm, circuits)


def upload_store(config: Config, folder: Path, update_limit: int) -> UploadStore:
    return UploadStore(
        folder, update_limit + ENVELOPE_BYTES, local_workers=config.encryption.scheduler is None
    )


@contextmanager
def threads_for(config: Config) -> Iterator[None]:
    """The setting of a party's work. Small models run several times faster on one thread."""
    if config.model.name not in ("quadratic", "mlp", "relu-cnn"):
        with default_modes():
            yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with default_modes(), threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(before)
