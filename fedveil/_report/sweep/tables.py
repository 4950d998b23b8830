"""A sweep's tables: the overview, rules by attacks, every setup, and the cells that gave no result."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from fedveil._report import units
from fedveil._report.page import Block, Choice, Fact, Facts, Table, Text
from fedveil._report.sweep import naming
from fedveil._report.sweep.folder import Setup, Sweep
from fedveil_bench.sweep.results import UNTRAINED
from fedveil_bench.sweep.summaries import ACCURACY, GAP, Row

_MOST_WARNINGS = 8
_RULE_KEYS = ("aggregation.", "model.generator")
"""Only some rules need a generator, and they belong in one table with those that do not."""
_OPTIONAL = {
    "attacker_weight_share": "Attackers' weight",
    "backdoor_success": "Backdoor success",
    "uncovered_accuracy": "Uncovered client's accuracy",
}


def overview(sweep: Sweep) -> list[Block]:
    statuses = Counter(row.status for row in sweep.rows)
    finished = statuses.pop("ok", 0) + statuses[UNTRAINED]
    rest = ", ".join(f"{count} {status}" for status, count in statuses.items())
    cpu = sum(row.measures.get("cpu_seconds", 0) for row in sweep.rows)
    alarm = "failed" in statuses or UNTRAINED in statuses
    facts = [
        Fact("Finished runs", f"{finished:,} of {len(sweep.rows):,}", rest, alarm=alarm),
        Fact("Setups", f"{len(sweep.setups):,}", "each pooled over its seeds and folds"),
        Fact("CPU time", units.seconds(cpu), "of all parties in all runs"),
    ]
    found: list[Block] = [
        Facts(facts),
        Text(
            "Figures are means over a setup's runs, and ± gives the 95% t-interval, which needs two runs. "
            "Cells share the machine's cores, so costs are in CPU seconds, not wall time."
        ),
    ]
    if UNTRAINED in statuses:
        found.append(
            Text(
                f"{units.count(statuses[UNTRAINED], 'run')} ended with an untrained model, whose accuracy "
                "counts in the means. The last section says why.",
                "warning",
            )
        )
    if any(setup.group.private is False for setup in sweep.setups):
        found.append(
            Text("Setups marked NOT PRIVATE drew noise from the seed: their ε does not hold.", "warning")
        )
    notes = Counter(note for setup in sweep.setups for summary in setup.summaries for note in summary.notes)
    found += [Text(f"Note: {note}", "aside") for note, _ in notes.most_common(_MOST_WARNINGS)]
    warnings = Counter(w for setup in sweep.setups for summary in setup.summaries for w in summary.warnings)
    if warnings:
        rows = [[f"{count:,}", text] for text, count in warnings.most_common(_MOST_WARNINGS)]
        caption = (
            f"The commonest of {len(warnings)}; cells.jsonl has all." if len(warnings) > len(rows) else ""
        )
        found.append(Table("Warnings", ["Runs", "Warning"], rows, caption, numeric=[0]))
    return found


def rules_by_attacks(setups: Sequence[Setup]) -> list[Block]:
    """Tables for each combination of the other settings under which several attacks were run."""
    others = naming.differing(setups, lambda key: not key.startswith((*_RULE_KEYS, "attack.")))
    options = {
        title: _cross_tables(members)
        for title, members in naming.split(setups, others).items()
        if naming.differing(members, lambda key: key.startswith("attack."))
    }
    return [Choice("Setting", options)] if options else []


def summaries(setups: Sequence[Setup]) -> list[Block]:
    keys = naming.differing(setups)
    columns: dict[str, Callable[[Setup], str]] = {
        "Setup": lambda setup: naming.name(setup, keys),
        "Runs": _runs,
        "Accuracy, %": _accuracy,
        "Worst run, %": lambda setup: f"{100 * setup.accuracy.least:.1f}",
    }
    if any(setup.has(GAP) for setup in setups):
        columns["Gap to oracle, points"] = _gap
    for measure, title in _OPTIONAL.items():
        if any(setup.has(measure) for setup in setups):
            columns[title] = _share(measure)
    columns["CPU"] = lambda setup: units.seconds(setup.mean("cpu_seconds"))
    columns["Traffic"] = lambda setup: units.size(setup.mean("bytes"))
    numeric = range(1, len(columns))
    if any(setup.privacy for setup in setups):
        columns["Differential privacy"] = _privacy
    rows = [[cell(setup) for cell in columns.values()] for setup in setups]
    caption = "summary.csv has these numbers in full, with the other measures; results.csv has each run."
    if any(setup.has("attacker_weight_share") for setup in setups):
        caption += " Under a coordinate-wise rule such as the median, a weight says only who took part."
    return [Table("Every setup", list(columns), rows, caption, numeric)]


def unfinished(rows: Sequence[Row]) -> list[Block]:
    alike = defaultdict(list)
    for row in rows:
        if row.status != "ok":
            alike[row.status, naming.as_typed(row.error)].append(row.settings)
    listed = [
        [status, f"{len(cells):,}", naming.describe(cells[0], list(cells[0])), error]
        for (status, error), cells in alike.items()
    ]
    columns = ["Status", "Cells", "For example", "Reason"]
    return [Table("By reason", columns, listed, numeric=[1])] if listed else []


def _cross_tables(setups: list[Setup]) -> list[Block]:
    attack_keys = naming.differing(setups, lambda key: key.startswith("attack."))
    rule_keys = naming.differing(setups, lambda key: key.startswith(_RULE_KEYS))
    attacks = [attack or "default" for attack in naming.split(setups, attack_keys)]
    grid: dict[str, dict[str, Setup]] = defaultdict(dict)
    for setup in setups:
        attack = naming.describe(setup.group.settings, attack_keys) or "default"
        grid[naming.name(setup, rule_keys)][attack] = setup

    def table(
        title: str,
        grid: dict[str, dict[str, Setup]],
        cell: Callable[[Setup], str],
        worst: Callable[[list[Setup]], str],
        caption: str,
    ) -> Table:
        rows = [
            [
                rule,
                *(cell(row[attack]) if attack in row else units.MISSING for attack in attacks),
                worst(list(row.values())),
            ]
            for rule, row in grid.items()
        ]
        return Table(title, ["Rule", *attacks, "Worst mean"], rows, caption)

    caption = "A dash was not run, or did not finish."
    found: list[Block] = [table("Test accuracy, %", grid, _accuracy, _worst_accuracy, caption)]
    if any(setup.has(GAP) and not setup.is_oracle for setup in setups):
        caption = (
            "Each run minus the oracle's run with the same seed, data, protection and number of attackers. "
            "The oracle averages the honest clients alone."
        )
        rules = {rule: row for rule, row in grid.items() if not any(s.is_oracle for s in row.values())}
        found.append(table("Paired gap to the oracle, points", rules, _gap, _worst_gap, caption))
    if setups[0].privacy:
        weakest = max(setups, key=lambda setup: setup.epsilon or 0)
        found.append(Text(f"Differential privacy: {_privacy(weakest)}.", "aside"))
    return found


def _accuracy(setup: Setup) -> str:
    return setup.formatted(ACCURACY)


def _gap(setup: Setup) -> str:
    return setup.formatted(GAP, sign="+")


def _worst_accuracy(setups: list[Setup]) -> str:
    return f"{100 * min(setup.accuracy.mean for setup in setups):.1f}"


def _worst_gap(setups: list[Setup]) -> str:
    gaps = [gap for setup in setups if (gap := setup.mean(GAP)) is not None]
    return f"{100 * min(gaps):+z.1f}" if gaps else units.MISSING


def _share(measure: str) -> Callable[[Setup], str]:
    return lambda setup: units.percent(setup.mean(measure))


def _runs(setup: Setup) -> str:
    runs, missing = len(setup.group.runs), setup.group.missing
    text = f"{runs} of {runs + missing}" if missing else str(runs)
    return f"{text} ({setup.group.untrained} untrained)" if setup.group.untrained else text


def _privacy(setup: Setup) -> str:
    if setup.privacy is None:
        return "none"
    guarantee = f"ε = {units.number(setup.epsilon)} {setup.privacy.terms}"
    return guarantee if setup.group.private else f"NOT PRIVATE; with secret noise, {guarantee}"
