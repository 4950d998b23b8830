"""The table for a paper: each setup's metric, ε, CPU time and traffic, beside the unprotected setup's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_lowercase

from fedveil._report import units
from fedveil._report.sweep import naming, setting
from fedveil._report.sweep.folder import Plan, Setup
from fedveil_bench.sweep.summaries import RULE

_IN_PROTECTION = (
    "encryption.scheme",
    "encryption.keyholders",
    "dp.mechanism",
    "dp.epsilon",
    "dp.noise_at",
    "dp.reproducible",
)
"""The keys that the columns Protection and ε stand for."""
_PROBLEM = ("data.", "clients", "participation", "rounds", "model.", "attack.", RULE)
"""A setup is never compared with one that differs in these."""
_HEADINGS = {
    RULE: "Rule",
    "attack.kind": "Attack",
    "clients": "Clients",
    "data.name": "Data",
    "data.sites": "Sites",
    "model.name": "Model",
    "rounds": "Rounds",
    "training.learning_rate": "Learning rate",
}
_MECHANISMS = {"dp-sgd": "DP-SGD", "update": "update DP"}
_UNITS = {"dp-sgd": "row", "update": "client"}


@dataclass(frozen=True)
class CostTable:
    """All strings are plain text. The columns from `first_number` on align right."""

    caption: str
    columns: list[str]
    groups: list[list[list[str]]]
    """The rows that share an unprotected setup, which leads them."""
    first_number: int
    notes: list[str]

    @property
    def rows(self) -> list[list[str]]:
        return [row for group in self.groups for row in group]


def cost_table(setups: Sequence[Setup], plan: Plan) -> CostTable:
    plain = [setup for setup in setups if not setup.protected]
    bases = _unprotected(setups, plain) if plain else dict.fromkeys(setups)
    groups: dict[Setup | None, list[Setup]] = {}
    for setup in setups:
        groups.setdefault(bases[setup], []).append(setup)
    keys = naming.differing(setups, lambda key: key not in _IN_PROTECTION, with_tuning=True)
    # A key that goes with the protection, as DP-SGD's own learning rate does, gets a footnote.
    tuned = [
        k for k in keys if plain and not k.startswith(_PROBLEM) and not naming.differing(plain, k.__eq__)
    ]
    footnotes = {setup: _changes(setup, base or plain[0], tuned) for setup, base in bases.items() if plain}
    texts = dict.fromkeys(filter(None, footnotes.values()))
    letters = {text: ascii_lowercase[at % 26] * (1 + at // 26) for at, text in enumerate(texts)}
    own_columns = [key for key in keys if key not in tuned]

    def cells(setup: Setup) -> dict[str, str]:
        letter, base = letters.get(footnotes.get(setup, "")), bases[setup]
        return {
            **{_HEADINGS.get(key, key): _value(setup, key) for key in own_columns},
            "Protection": _protection(setup) + f" ({letter})" * bool(letter),
            f"{naming.heading(naming.metric(setups, plan.metric))}, %": _metric(setup, plan.metric),
            **({"ε": _epsilon(setup)} if any(each.privacy for each in setups) else {}),
            "CPU time": units.seconds(setup.mean("cpu_seconds")) + _multiple(setup, base, "cpu_seconds"),
            "Traffic": units.size(setup.mean("bytes")) + _multiple(setup, base, "bytes"),
        }

    ordered = [sorted(group, key=lambda setup: setup.protected) for group in groups.values()]
    rows = [[list(cells(setup).values()) for setup in group] for group in ordered]
    caption = ": ".join(filter(None, ("What privacy costs", setting.described(plan))))
    notes = _notes(setups, plan.metric, bases) + [f"({sign}) With {text}." for text, sign in letters.items()]
    return CostTable(f"{caption}.", list(cells(setups[0])), rows, len(own_columns) + 1, notes)


def _unprotected(setups: Sequence[Setup], plain: list[Setup]) -> dict[Setup, Setup | None]:
    """For each setup, the `plain` one, without encryption or DP, that solves the same problem, or None.

    A key on which all unprotected setups agree does not count, so a protection may bring its own
    learning rate.
    """
    keys = naming.differing(plain, lambda key: not key.startswith(("encryption.", "dp.")), with_tuning=True)
    keys += naming.differing(setups, lambda key: key.startswith(_PROBLEM))

    def problem(setup: Setup) -> tuple[str, ...]:
        return tuple(setup.group.settings[key] for key in keys)

    by_problem = {problem(setup): setup for setup in reversed(plain)}
    return {setup: by_problem.get(problem(setup)) if setup.protected else setup for setup in setups}


def _value(setup: Setup, key: str) -> str:
    return naming.shown(key, setup.group.settings[key]) or "unset"


def _changes(setup: Setup, base: Setup, keys: list[str]) -> str:
    changes = [f"{key} = {_value(setup, key)}" for key in keys if _value(setup, key) != _value(base, key)]
    return units.listed(changes + ["first-order planes"] * (setup.first_order and not base.first_order))


def _multiple(setup: Setup, base: Setup | None, measure: str) -> str:
    if base is None:
        return ""
    return " (1×)" if base is setup else f" ({units.multiple(setup.mean(measure), base.mean(measure))})"


def _protection(setup: Setup) -> str:
    parts = []
    if setup.summaries[0].encryption:
        parts.append("CKKS" + f", {setup.keyholders} holders" * (setup.keyholders > 1))
    if setup.privacy:
        parts.append(_MECHANISMS.get(setup.privacy.mechanism, setup.privacy.mechanism))
    return " + ".join(parts) or "none"


def _metric(setup: Setup, metric: str) -> str:
    group, text = setup.group, setup.formatted(metric)
    remarks = [f"{len(group.runs)} of {len(group.runs) + group.missing} runs"] * bool(group.missing)
    remarks += [f"{group.untrained} untrained"] * bool(group.untrained)
    return f"{text} ({', '.join(remarks)})" if remarks else text


def _epsilon(setup: Setup) -> str:
    if setup.privacy is None or setup.epsilon is None:
        return units.MISSING
    # Two digits, and upward, since rounding down would claim more privacy than there is.
    step = 10.0 ** (math.floor(math.log10(setup.epsilon or 1)) - 1)
    epsilon = units.number(math.ceil(round(setup.epsilon / step, 6)) * step)
    if not setup.group.private:
        return f"NOT PRIVATE (noise for {epsilon})"
    return f"{epsilon} ({_UNITS.get(setup.privacy.mechanism)}){'†' * setup.privacy.at_keyholders}"


def _notes(setups: Sequence[Setup], metric: str, bases: dict[Setup, Setup | None]) -> list[str]:
    counts = sorted({len(setup.group.runs) for setup in setups})
    runs = units.count(counts[-1], "run") if len(counts) == 1 else f"{counts[0]} to {counts[-1]} runs"
    notes = [f"Means over {runs}, with 95% t-intervals." if counts[-1] > 1 else "One run for each row."]
    if any("[" in setup.formatted(metric) for setup in setups):
        notes.append("An interval in brackets is cut at 0 or 100%.")
    notes.append("CPU time and traffic are those of all parties over a whole run, keys included.")
    if any(bases.values()):
        notes.append("× is the multiple of the same setup without protection.")
    if not all(bases.values()):
        notes.append("A cost has no multiple if its setup has not been run without protection.")
    private = [setup.privacy for setup in setups if setup.privacy and setup.group.private]
    if private:
        deltas = " or ".join(dict.fromkeys(f"{privacy.delta:g}" for privacy in private))
        protected = dict.fromkeys(f"{each.protects} ({_UNITS.get(each.mechanism)})" for each in private)
        notes.append(f"ε is at δ = {deltas}, for {' or '.join(protected)}.")
    if any(privacy.at_keyholders for privacy in private):
        notes.append("† A weaker trust model: key holders add the noise, so ε holds only if one is honest.")
    if any(setup.group.private is False for setup in setups):
        notes.append("NOT PRIVATE: the noise follows from the seed, so no ε holds.")
    return notes
