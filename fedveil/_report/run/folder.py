"""Reads a run folder. docs/reference/outputs.md describes the files."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, Field, model_validator

from fedveil._report import remarks, turns
from fedveil._report.spending import KEYHOLDER, ROLES, Spending
from fedveil._report.stored import Privacy, Stored
from fedveil._run.needs import stored_needs
from fedveil._run.run_folder import DEPLOYED, stored_config
from fedveil_core.config import Config, Needs
from fedveil_core.errors import InputError
from fedveil_core.storage.files import read_json
from fedveil_core.storage.folders import DISCLOSURES, SUMMARY, keyholder_folder
from fedveil_server.checkpoint import ROUNDS

Point = tuple[float, float]


class Position(Stored):
    error_point: Point | None = None
    counterfactual_point: Point | None = None


class Entry(Position):
    """One client in one round."""

    status: str
    weight: float
    generator_weight: float | None = None
    attacker: bool | None = None
    reason: str = ""
    bytes_up: int = 0
    norm: float | None = None
    epsilon: float | None = None
    scores: dict[str, float | None] = Field(default_factory=dict)
    in_statistic: bool = False
    """Its update was an input to a coordinate-wise statistic, so its weight measures nothing."""

    @property
    def is_weighed(self) -> bool:
        return self.status in turns.JUDGED and not self.in_statistic


_NO_MEMBER = Entry(status="not-sampled", weight=0, reason="not on the roster")


class Distances(Stored):
    clients: list[str]
    matrix: list[list[float]]

    @model_validator(mode="after")
    def _is_square(self) -> Self:
        if {len(self.matrix), *map(len, self.matrix)} != {len(self.clients)}:
            raise ValueError("the matrix does not have a row and a column for each client")
        return self


class Round(Stored):
    round: int
    clients: dict[str, Entry] = Field(min_length=1)
    start: Position = Field(default=Position(), alias="global")
    counterfactual_distances: Distances | None = None
    test_accuracy: float | None = None
    validation_accuracy: float | None = None
    test_balanced_accuracy: float | None = None
    validation_balanced_accuracy: float | None = None
    test_loss: float | None = None
    validation_loss: float | None = None
    validity: float | None = None
    kept: str | None = None
    coordinate_wise: bool | None = None
    warnings: list[str] = Field(default_factory=list)
    wall_seconds: float
    seconds: dict[str, dict[str, float]]
    cpu_seconds: dict[str, dict[str, float]]
    peak_memory: dict[str, int]
    bytes: dict[str, int]
    key_bytes: int = 0
    expansion: float | None = None
    protocol: int | None = None

    @property
    def epsilon(self) -> float:
        """The most that any honest client has spent so far."""
        return max((e.epsilon or 0.0 for e in self.clients.values() if not e.attacker), default=0.0)


class Change(Stored):
    # A generator that diverged is a result to show, not damage.
    model_config = ConfigDict(allow_inf_nan=True)

    column: str
    before: str | float | None
    after: str | float | None


class Example(Stored):
    source: str | int = Field(alias="from")
    target: str | int = Field(alias="to")
    valid: bool
    changes: list[Change]


class Baselines(Stored):
    centralised: float
    validation_alone: float
    client_alone_mean: float


class Quality(Stored):
    validity: float | None = None
    proximity: float | None = None
    sparsity: float | None = None


class Uncovered(Stored):
    client: str
    accuracy: float | None = None
    weight: float
    fair_weight: float


class Metrics(Stored):
    balanced_accuracy: float
    macro_f1: float
    auc: float | None
    recall: dict[str, float | None]
    rows: dict[str, int]


class Synthetic(Stored):
    rows: int
    clients: int
    seconds: float
    bytes: int


class Twin(Spending):
    test_accuracy: float | None = None


class Trigger(Stored):
    target: str = Field(alias="class")
    kind: str
    size: float
    ratio: float
    success_before: float
    success_after: float


class Repair(Stored):
    suspected_class: str | None
    changed: bool
    triggers: list[Trigger]
    validation_accuracy_before: float
    validation_accuracy_after: float
    test_accuracy_before: float | None = None
    test_accuracy_after: float | None = None
    backdoor_success_before: float | None = None


class Summary(Stored):
    rounds_completed: int
    test_accuracy: float | None = None
    parameters: int | None = None
    plaintext_twin: Twin | None = None
    metrics: Metrics | None = None
    """Only for classification."""
    task_metrics: dict[str, float | None] = Field(default_factory=dict)
    """The loss and the task's own metrics."""
    measured_on: str = "test"
    epsilon: float | None = None
    encryption: str | None = None
    trust: str | None = None
    privacy: Privacy | None = None
    baselines: Baselines | None = None
    backdoor_success: float | None = None
    repair: Repair | None = None
    synthetic_validation: Synthetic | None = None
    uncovered: Uncovered | None = None
    client_accuracy: dict[str, float] | None = None
    counterfactuals: Quality | None = None
    counterfactual_examples: list[Example] | None = None
    notes: list[str] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _parts_the_metrics(cls, fields: Any) -> Any:
        if not isinstance(metrics := fields.get("metrics"), dict):
            return fields
        classifies = isinstance(metrics.get("recall"), dict)
        built_in = ["measured_on", *["accuracy", *Metrics.model_fields] * classifies]
        return fields | {
            "metrics": metrics if classifies else None,
            "task_metrics": {name: value for name, value in metrics.items() if name not in built_in},
            "measured_on": metrics.get("measured_on"),
        }


class Numbers(Stored):
    keyholder: int
    server: int


class Release(Stored):
    """A line of a key holder's disclosure log."""

    newest = 2
    format: int
    round: int
    attempt: int
    kind: str
    client: str | None
    numbers: Numbers

    @property
    def is_earlier(self) -> bool:
        """Whether it is of a protocol before that of one-time keys."""
        return self.format == 1


@dataclass(frozen=True)
class Run:
    """Until a run is `finished`, its `summary` holds only the planned privacy and the warnings so far."""

    config: Config
    needs: Needs
    rounds: list[Round]
    releases: dict[str, list[Release]]
    """By key holder."""
    summary: Summary
    finished: bool
    deployed: bool

    @cached_property
    def entries(self) -> dict[str, list[Entry]]:
        """Each client's entry in every round."""
        return {name: [each.clients[name] for each in self.rounds] for name in self.rounds[0].clients}

    @cached_property
    def records(self) -> list[turns.Record]:
        """The `rounds` as plain records, for the code that also builds summary.json."""
        return [each.model_dump(exclude={"counterfactual_distances"}) for each in self.rounds]

    @cached_property
    def spent(self) -> Spending:
        return Spending.of(self.records)

    @property
    def roles(self) -> list[str]:
        return [role for role in ROLES if role in self.spent.cpu_seconds or self.spent.sent(role)]

    @property
    def uploads(self) -> int:
        return sum(entry.status in ("ok", "dropped") for row in self.entries.values() for entry in row)

    @cached_property
    def earlier_rounds(self) -> int:
        """Up to this round, an earlier release encrypted the updates, with a protocol of its own."""
        rounds = [each.round for each in self.rounds if self.config.encrypted and each.protocol is None]
        logged = [each.round for log in self.releases.values() for each in log if each.is_earlier]
        return max(rounds + logged, default=0)

    @cached_property
    def attackers(self) -> set[str]:
        return {name for each in self.rounds for name, entry in each.clients.items() if entry.attacker}

    @cached_property
    def attackers_weight(self) -> turns.AttackersWeight:
        return turns.AttackersWeight.of(self.records, self.config)

    def party(self, role: str) -> str:
        several = len(self.config.keyholder_names) > 1
        return "key holder" + "s" * several if role == KEYHOLDER else role

    def title(self, name: str) -> str:
        return f"{name} (attacker)" if name in self.attackers else name


def read_run(folder: Path, latest: dict[str, Any] | None = None) -> Run:
    """`latest` is the record of a round that has ended, and may not be in the log yet."""
    config = stored_config(folder)
    rounds = Round.read_lines(folder / ROUNDS)
    if latest and latest["round"] == len(rounds) + 1:
        rounds.append(Round.parse(latest, "the latest round"))
    if deployed := (folder / DEPLOYED).exists():
        # Sites join and leave.
        names = dict.fromkeys(name for each in rounds for name in each.clients)
        for each in rounds:
            each.clients = {name: each.clients.get(name, _NO_MEMBER) for name in names}
    for number, each in enumerate(rounds, 1):
        if each.round != number:
            raise InputError(f"{folder / ROUNDS} is damaged: record {number} is of round {each.round}.")
        known, compared = rounds[0].clients.keys(), each.counterfactual_distances
        if each.clients.keys() != known or (compared and set(compared.clients) - known):
            raise InputError(f"{folder / ROUNDS} is damaged: round {number} has other clients than round 1.")
        if turns.is_coordinate_wise(vars(each), config):
            for entry in each.clients.values():
                entry.in_statistic = entry.weight > 0
    needs = stored_needs(folder, config)
    releases = {
        name: Release.read_lines(keyholder_folder(folder, name) / DISCLOSURES)
        for name in config.keyholder_names
    }
    if not (folder / SUMMARY).exists():
        so_far = _summary_so_far(config, rounds)
        return Run(config, needs, rounds, releases, so_far, finished=False, deployed=deployed)
    summary = Summary.parse(read_json(folder / SUMMARY), folder / SUMMARY)
    if summary.rounds_completed != len(rounds):
        raise InputError(
            f"{folder} is damaged: {SUMMARY} tells of {summary.rounds_completed} rounds, "
            f"and {ROUNDS} holds {len(rounds)}."
        )
    return Run(config, needs, rounds, releases, summary, finished=True, deployed=deployed)


def _summary_so_far(config: Config, rounds: list[Round]) -> Summary:
    # The accountant is slow to import, and a finished run does not need it.
    from fedveil_core.privacy import plan_privacy

    records, privacy = [each.model_dump(include={"clients", "warnings", "kept"}) for each in rounds], None
    for record in records:
        record["warnings"] += remarks.why_kept(record)
    warnings = remarks.recurring(records)
    if (plan := plan_privacy(config)) and (warning := remarks.without_noise(records)):
        warnings.insert(0, warning)
    elif plan:
        privacy = Privacy(**vars(plan), budget=plan.epsilon, private=not config.dp.reproducible)
        warnings = plan.warnings + warnings
    return Summary(rounds_completed=len(rounds), privacy=privacy, warnings=warnings)
