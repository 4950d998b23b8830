"""The config of a run. docs/reference/configuration.md describes each key."""

import math
import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from fedveil_core.config.data import GIVEN, DataConfig
from fedveil_core.config.dp import DpConfig
from fedveil_core.config.names import checked_names
from fedveil_core.config.needs import Needs
from fedveil_core.config.section import Section, one_of
from fedveil_core.config.training import TrainingConfig
from fedveil_core.cover import SAFE_COHORT

TASKS = ("classification", "regression", "multi-label")
MODELS = ("quadratic", "mlp", "relu-cnn", "groupnorm-cnn")

_CLASSIC_RULES = ("fedavg", "median", "trimmed-mean", "krum", "multi-krum", "rfa", "centred-clipping")
RULES = ("fbs", "fbs-paper", "bulyan", "bulyan-trimmed", *_CLASSIC_RULES, "arc", "caf", "fltrust", "oracle")

_BACKDOORS = ("backdoor", "decoy-backdoor")
ATTACKS = (
    *("none", "label-flip", "inverted-loss", "noise", "inverted-gradient", "shuffled-targets", "scale"),
    *("alie", "ipm", "min-max", "min-sum", "mimic", "drift", "generator", *_BACKDOORS),
    *("adaptive", "orthogonal", "validation-aware", "conforming"),
)


class ModelConfig(Section):
    name: Annotated[str, one_of(*MODELS, plugin=True, unlisted=GIVEN)] = "quadratic"
    hidden: int = Field(default=32, ge=1, le=16384)
    generator: bool | None = None
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    save_frozen: bool | None = None


def _private_scheduler(address: str | None) -> str | None:
    if address is None or re.fullmatch(r"tls://.+|tcp://(127\.0\.0\.1|localhost|\[::1\]):\d+", address):
        return address
    raise ValueError("workers get the validation rows, so it must be tls://HOST:PORT or tcp://127.0.0.1:PORT")


class EncryptionConfig(Section):
    scheme: Annotated[str, one_of("ckks", "none")] = "ckks"
    min_cohort: float | None = Field(default=None, ge=1)
    workers: int | None = Field(default=None, ge=0, le=256)
    scheduler: Annotated[str | None, AfterValidator(_private_scheduler)] = None
    keyholders: int | None = Field(default=None, ge=1, le=8)
    verify: bool | None = None
    allow_small_model: bool | None = None


class AggregationConfig(Section):
    rule: Annotated[str, one_of(*RULES, plugin=True)] = "fbs"
    tolerate: int = Field(default=1, ge=0)
    neighbours: int = Field(default=7, ge=1)
    keep: int = Field(default=5, ge=1)
    trim: float = Field(default=0.2, ge=0, lt=0.5)
    radius: float | None = Field(default=None, gt=0)
    planes: Annotated[str, one_of("both", "error", "counterfactual")] = "both"
    max_norm: float = Field(default=1e4, gt=0, le=5e5)
    max_samples: int = Field(default=10_000_000, ge=1)


class PlanesConfig(Section):
    disclosure: Annotated[str, one_of("rows", "sums")] | None = None
    record: bool = False
    evaluation: Annotated[str, one_of("exact", "first-order")] | None = None


class AttackConfig(Section):
    kind: Annotated[str, one_of(*ATTACKS, "statistics", plugin=True)] = "none"
    clients: int = Field(default=1, ge=0)
    strength: float | None = Field(default=None, ge=0)
    start: int = Field(default=1, ge=1)
    every: int = Field(default=1, ge=1)
    target: int | None = Field(default=None, ge=0)
    trigger: Annotated[str, one_of("patch", "blend", "split", "tail")] | None = None
    size: int | None = Field(default=None, ge=1)
    top: int | None = Field(default=None, ge=0)
    left: int | None = Field(default=None, ge=0)
    opacity: float | None = Field(default=None, gt=0, le=1)

    @property
    def plants_backdoor(self) -> bool:
        return self.kind in _BACKDOORS

    def is_active(self, round_number: int) -> bool:
        """Whether the attackers attack in this round. In the others they train honestly."""
        return round_number >= self.start and (round_number - self.start) % self.every == 0

    @model_validator(mode="after")
    def _shapes_its_trigger(self) -> Self:
        for key in ("size", "top", "left", "opacity") if self.plants_backdoor else ():
            fitting = ("patch", "split", "blend") if key == "opacity" else ("patch", "split")
            if getattr(self, key) is not None and self.trigger not in fitting:
                raise ValueError(
                    f"attack.{key} needs attack.trigger to be {' or '.join(fitting)}. "
                    f"Set one, or remove attack.{key}."
                )
        return self


class RepairConfig(Section):
    backdoor: bool | None = None


def host_and_port(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"((?:[\w-]{1,63}\.)*[\w-]{1,63}|\[[\da-fA-F:.]+\]):(\d{1,5})", address, re.ASCII)
    if match is None or not 0 < int(match[2]) < 2**16:
        raise ValueError('must be HOST:PORT, such as "example.org:7443", "192.0.2.1:7443" or "[::1]:7443".')
    return match[1], int(match[2])


Address = Annotated[str, AfterValidator(lambda address: "{}:{}".format(*host_and_port(address)))]


class NetworkConfig(Section):
    server: Address = "127.0.0.1:7443"
    keyholder: Address = "127.0.0.1:7444"
    keyholders: Annotated[tuple[Address, ...], Field(strict=False)] | None = None
    deadline: float = Field(default=600.0, gt=0, le=7 * 86_400)
    quorum: int = Field(default=1, ge=1)
    patience: float = Field(default=600.0, ge=0, le=30 * 86_400)


class EvaluationConfig(Section):
    baselines: bool | None = None
    local_accuracy: bool | None = None
    every: int | None = Field(default=None, ge=1)
    tensorboard: bool | None = None


class Config(Section):
    """Everything that defines a run."""

    task: Annotated[str, one_of(*TASKS, plugin=True, unlisted=GIVEN)] | None = None
    seed: int = Field(default=0, ge=0, lt=2**63)
    rounds: int = Field(default=10, ge=1, le=100_000)
    clients: int = Field(default=8, ge=1, le=10_000)
    names: Annotated[tuple[str, ...], Field(strict=False), AfterValidator(checked_names)] | None = None
    participation: float = Field(default=1.0, gt=0, le=1)
    transport: Annotated[str, one_of("grpc", "inprocess")] = "grpc"
    device: str = Field(default="cpu", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    training: TrainingConfig = TrainingConfig()
    encryption: EncryptionConfig = EncryptionConfig()
    dp: DpConfig = DpConfig()
    aggregation: AggregationConfig = AggregationConfig()
    planes: PlanesConfig = PlanesConfig()
    attack: AttackConfig = AttackConfig()
    repair: RepairConfig = RepairConfig()
    network: NetworkConfig = NetworkConfig()
    evaluation: EvaluationConfig = EvaluationConfig()

    @model_validator(mode="after")
    def _someone_is_honest(self) -> Self:
        if self.attackers >= self.clients:
            raise ValueError(
                f"attack.clients = {self.attackers} leaves no honest client, as clients = {self.clients} "
                "includes the attackers."
            )
        return self

    @model_validator(mode="after")
    def _names_each_client(self) -> Self:
        sites = tuple(name for name, _ in self.data.sites or ())
        if self.names and sites and self.names != sites:
            raise ValueError("data.sites names the clients. Remove names.")
        if (named := len(self.names or sites)) not in (0, self.clients):
            key = "data.sites" if sites else "names"
            raise ValueError(f"clients = {self.clients}, but {key} has {named}. Remove clients.")
        return self

    @model_validator(mode="after")
    def _places_each_keyholder(self) -> Self:
        listed, count = self.network.keyholders, len(self.keyholder_names)
        if listed is not None and len(listed) != count:
            raise ValueError(
                f"network.keyholders has {len(listed)} addresses, and encryption.keyholders = {count}. "
                "Give one address for each key holder."
            )
        return self

    @property
    def classifies(self) -> bool:
        return self.task in (None, "classification")

    @property
    def task_data(self) -> DataConfig:
        """`data` for the readers of files, which must know whether to read classes or numeric targets."""
        return self.data.model_copy(update={"task": None if self.classifies else self.task})

    @property
    def attackers(self) -> int:
        """How many of the clients attack; they are the last ones."""
        return 0 if self.attack.kind == "none" else self.attack.clients

    @property
    def client_names(self) -> list[str]:
        if self.names or self.data.sites:
            return list(self.names or dict(self.data.sites or ()))
        width = len(str(self.clients))
        return [f"client-{number:0{width}}" for number in range(1, self.clients + 1)]

    @property
    def attacker_names(self) -> list[str]:
        return self.client_names[self.clients - self.attackers :]

    @property
    def clients_per_round(self) -> int:
        return max(1, math.ceil(self.participation * self.clients - 1e-9))

    @property
    def releases(self) -> int:
        """Under DP, the most updates that one client gives."""
        # The server knows whom it picked, so sitting out saves those rounds and amplifies nothing.
        return min(self.dp.releases or -(-self.rounds * self.clients_per_round // self.clients), self.rounds)

    @property
    def encrypted(self) -> bool:
        return self.encryption.scheme == "ckks"

    @property
    def protected(self) -> bool:
        return self.encrypted or self.dp.mechanism != "none"

    @property
    def keyholder_names(self) -> list[str]:
        count = self.encryption.keyholders or 1
        return ["keyholder"] if count == 1 else [f"keyholder-{number}" for number in range(1, count + 1)]

    @property
    def keyholder_addresses(self) -> dict[str, str]:
        """By name. Unless they are listed, the holders take the ports from that of network.keyholder on."""
        host, port = host_and_port(self.network.keyholder)
        addresses = self.network.keyholders or [
            f"{host}:{port + at}" for at in range(len(self.keyholder_names))
        ]
        return dict(zip(self.keyholder_names, addresses, strict=True))

    @property
    def verified(self) -> bool:
        """Whether the key holders see the vectors that they answer for. To add noise, they must."""
        return self.encrypted and bool(self.encryption.verify or self.dp.at_keyholders)

    @property
    def min_cohort(self) -> float:
        """As how many updates an aggregate must count. In the clear it has nothing to hide."""
        if not self.encrypted:
            return 1
        usual = round(math.sqrt(self.clients_per_round))
        if self.aggregation.rule == "bulyan-trimmed":
            usual = min(usual, self.aggregation.keep)
        return self.encryption.min_cohort or max(SAFE_COHORT, usual)

    @property
    def can_evaluate_exactly(self) -> bool:
        """Whether the model can be run on an update at all: under encryption, only a polynomial can."""
        return not self.encrypted or self.model.name == "quadratic"

    def tests_after(self, round_number: int) -> bool:
        """Whether the model is scored on the test rows after this round."""
        return round_number % (self.evaluation.every or 1) == 0 or round_number == self.rounds

    def needs(self, declared: Needs) -> Needs:
        """What the run needs: what its rule `declared`, as the keys under [planes] and [model] change it."""
        generator = self.model.generator
        if generator is None:
            generator = declared.generator or (self.model.name == "quadratic" and self.classifies)
        planes = declared.planes or self.planes.record
        by_rows = self.planes.disclosure == "rows" or declared.exact
        usual = "exact" if by_rows and self.can_evaluate_exactly and self.classifies else "first-order"
        first_order = (self.planes.evaluation or usual) == "first-order"
        disclosure = "sums" if first_order else self.planes.disclosure or declared.disclosure
        changes = {"planes": planes, "disclosure": disclosure, "first_order": first_order}
        return declared.model_copy(update=changes | {"generator": generator})
