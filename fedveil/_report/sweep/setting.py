"""What a sweep was run on, whom its setups trust, and its config."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fedveil._report import units
from fedveil._report.page import Block, Table, Text
from fedveil._report.sweep import naming
from fedveil._report.sweep.folder import Plan, Setup

_MOST_VALUES = 4
_MOST_NAMES = 3


def described(plan: Plan) -> str:
    """The data, model, clients, attack and rounds, as far as they are known."""

    def any_of(key: str, without: str = "") -> str:
        values = [value for value in plan.values.get(key, []) if value != without]
        more = f"{len(values) - _MOST_VALUES} more"
        return " or ".join(values if len(values) <= _MOST_VALUES + 1 else [*values[:_MOST_VALUES], more])

    def counted(key: str, noun: str) -> str:
        return (found := any_of(key)) and f"{found} {noun}{'s' * (found != '1')}"

    attack = "no attack" if any_of("attack.kind") else ""
    if kinds := any_of("attack.kind", without="none"):
        attack = f"{counted('attack.clients', 'attacker') or 'attacked'} by {kinds}"
        if any_of("attack.start", without="1"):
            attack += f" from round {any_of('attack.start')}"
        attack += " or none" * ("none" in plan.values["attack.kind"])
    sampled = any_of("participation", without="1.0") and f" at participation {any_of('participation')}"
    parts = [
        (data := any_of("data.name")) and f"{data} data",
        (model := any_of("model.name")) and f"{model} model",
        (clients := counted("clients", "client")) and clients + sampled,
        attack,
        counted("rounds", "round"),
    ]
    return ", ".join(filter(None, parts))


def trust(setups: Sequence[Setup]) -> Iterator[Block]:
    keys = naming.differing(setups, lambda key: key.startswith(("encryption.", "dp.")))
    by_trust = defaultdict(list)
    for setup in setups:
        if sentence := setup.summaries[0].trust:
            by_trust[sentence].append(setup)
    if len(by_trust) == 1 and len(*by_trust.values()) == len(setups):
        yield Text(f"Who must be honest: {next(iter(by_trust))}")
    elif by_trust:
        rows = [[_some(members, setups, keys), sentence] for sentence, members in by_trust.items()]
        yield Table("Who must be honest", ["Setups", "Trust model"], rows, numeric=())


def config(plan: Plan) -> Iterator[Block]:
    if not plan.complete:
        yield Text(
            "This folder holds only the keys that the grid varies. Run the sweep's command again to add "
            "the others; it repeats no finished cell.",
            "aside",
        )
    rows = sorted(plan.values.items(), key=lambda item: len(item[1]) == 1)
    yield Table(
        "Keys, the varied ones first", ["Key", "Values"], [(k, "; ".join(v)) for k, v in rows], numeric=()
    )


def _some(members: list[Setup], setups: Sequence[Setup], keys: list[str]) -> str:
    """Names `members` by `keys` alone, if those tell them from the other `setups`."""
    if (
        naming.split(members, keys).keys()
        & naming.split([s for s in setups if s not in members], keys).keys()
    ):
        keys = naming.differing(setups)
    names = list(dict.fromkeys(naming.name(setup, keys) for setup in members))
    if len(names) > _MOST_NAMES + 1:
        names[_MOST_NAMES:] = [units.count(len(names) - _MOST_NAMES, "other")]
    return "; ".join(names)
