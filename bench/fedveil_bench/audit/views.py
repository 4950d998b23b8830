"""What one party has after a run. An attack is given one of these, and never the truth."""

from dataclasses import dataclass, field

from fedveil_core.arrays import Floats, Ints
from fedveil_core.config import Config
from fedveil_core.data.rows import Rows, Task


@dataclass(frozen=True)
class Mixture:
    """A sum of `contributors` updates to `model`; in the clear, a single update.

    `weights` and `generator_weights` are the clients' shares of its two parts, as far as the party knows.
    """

    round: int
    model: Floats
    value: Floats
    weights: dict[str, float]
    generator_weights: dict[str, float]
    contributors: int


@dataclass(frozen=True)
class Admission:
    """What admitting one encrypted update tells the server. `seed` expands to the two directions."""

    norm: float
    seed: bytes
    projections: Floats


@dataclass(frozen=True)
class RuleInputs:
    """What the key holder opened for the rule in one round. Whatever the rule did not ask for is None.

    Each array has a row for each of `clients`: its plane numbers as released, or its distances to the others.
    """

    clients: list[str]
    planes: Floats | None
    squared_distances: Floats | None
    counterfactual_distances: Floats | None


@dataclass(frozen=True)
class View:
    """The server's view, or that of an observer of the global models, who has no `samples` or `admissions`.

    `reference` are the validation rows: data like the clients', of which no client holds any.
    `admissions` are keyed by round and client, and `rule_inputs` by round. Only an encrypted run has them.
    """

    config: Config
    task: Task
    reference: Rows
    mixtures: list[Mixture]
    samples: dict[str, int]
    admissions: dict[tuple[int, str], Admission]
    rule_inputs: dict[int, RuleInputs] = field(default_factory=dict)


@dataclass(frozen=True)
class Reading:
    """What the key holder decrypts of one client's model in one round.

    Under `rows` that is (readouts, rows) `values`, the logits first, with the rows' `labels`.
    Under `sums` it is a few totals, and no labels.
    """

    round: int
    client: str
    values: Floats
    labels: Ints | None = None
    classes: int = 0


@dataclass(frozen=True)
class BlindedValues:
    """What the key holder sees of one round's statistic.

    `values` has shape (members, slots), and each column has its own order, sign, stretch and shift. `norms`
    and `squared_distances` are those of all admitted `clients`, of whom the rule may have left some out.
    """

    round: int
    values: Floats
    clients: list[str]
    norms: Floats
    squared_distances: Floats | None
