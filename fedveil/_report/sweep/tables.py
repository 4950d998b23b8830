"""A sweep's tables: the overview, rules by attacks, every setup, and the cells that gave no result."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from fedveil._report import turns, units
from fedveil._report.page import Block, Choice, Columns, Fact, Facts, Table, Text
from fedveil._report.sweep import naming, setting
from fedveil._report.sweep.folder import METRICS, Setup, as_typed, scale
from fedveil_bench.sweep.results import LOSS, METRIC, RECALL, UNTRAINED
from fedveil_bench.sweep.summaries import ACCURACY, GAP, GAPS, RULE, Row

_INTERVALS = "± gives the 95% t-interval; one that had to be cut, as at 100%, is in brackets."
_MOST_REMARKS = 8
_MOST_CLASSES = 20
_MOST_SETUPS = 40
_RULE_KEYS = ("aggregation.", "model.generator")
"""Only some rules need a generator, and they belong in one table with those that do not."""
_OPTIONAL = {
    GAP: "Accuracy gap to oracle, points",
    "backdoor_success": "Backdoor success, %",
    "backdoor_success_before_repair": "Backdoor success before repair, %",
    "test_accuracy_before_repair": "Accuracy before repair, %",
    "uncovered_accuracy": "Uncovered client's accuracy, %",
}
_SCORES = {
    "honest_score": "Honest clients",
    "lowest_honest_score": "Lowest honest client",
    "uncovered_score": "Uncovered client",
    "attacker_score": "Attackers",
}
_MODELS = {
    "centralised_accuracy": "Centralised, %",
    "client_alone_accuracy": "A client alone, %",
    "validity": "Validity, %",
    "proximity": "Proximity",
    "sparsity": "Sparsity",
    "training_flops": "FLOPs to train on a row",
    "inference_flops": "FLOPs to apply",
}


def overview(rows: Sequence[Row], setups: Sequence[Setup], *, live: bool) -> Iterator[Block]:
    statuses = Counter(row.status for row in rows)
    if "pending" in statuses and not live:
        yield Text("This sweep has stopped, and is not finished. Its command resumes it.", "warning")
    finished = statuses.pop("ok", 0) + statuses[UNTRAINED]
    rest = ", ".join(f"{count} {status}" for status, count in statuses.items())
    cpu = sum(row.measures.get("cpu_seconds", 0) for row in rows)
    alarm = "failed" in statuses or UNTRAINED in statuses
    facts = [
        Fact("Finished runs", f"{finished:,} of {len(rows):,}", rest, alarm=alarm),
        Fact("Setups", f"{len(setups):,}", "each pooled over its seeds and folds"),
        Fact("CPU time", units.seconds(cpu), "of all parties in all runs"),
    ]
    yield Facts(facts)
    yield Text(
        f"Figures are means over a setup's runs. With two runs or more, {_INTERVALS} "
        "Cells share the machine's cores, so costs are in CPU seconds, not wall time."
    )
    if setups:
        yield from setting.trust(setups)
    if UNTRAINED in statuses:
        ended = f"{units.count(statuses[UNTRAINED], 'run')} ended with an untrained model"
        yield Text(f"{ended}, whose accuracy counts in the means. A section below says why.", "warning")
    if any(setup.group.private is False for setup in setups):
        yield Text("Setups marked NOT PRIVATE drew noise from the seed: their ε does not hold.", "warning")
    runs = [summary for setup in setups for summary in setup.summaries]
    for kind, texts in (("Warning", [run.warnings for run in runs]), ("Note", [run.notes for run in runs])):
        if counts := Counter(chain(*texts)):
            top = [[f"{count:,}", text] for text, count in counts.most_common(_MOST_REMARKS)]
            caption = f"The commonest of {len(counts)}; cells.jsonl has all." * (len(counts) > len(top))
            yield Table(f"{kind}s", ["Runs", kind], top, caption, [0])


def rules_by_attacks(setups: Sequence[Setup], metric: str) -> list[Block]:
    """Tables for each combination of the other settings under which several attacks were run."""
    others = naming.differing(setups, lambda key: not key.startswith((*_RULE_KEYS, "attack.")))
    options = {
        title: list(_cross_tables(members, metric))
        for title, members in naming.split(setups, others).items()
        if naming.differing(members, lambda key: key.startswith("attack."))
    }
    return [Choice("Setting", options)] if options else []


def _metric_columns(setups: Sequence[Setup]) -> Columns:
    """The metrics of classification, and the loss and own metrics of any other task."""
    titles = {measure: f"{naming.heading(title)}, %" for measure, title in METRICS.items()}
    if not all(setup.classifies for setup in setups):
        titles |= {LOSS: "Loss", GAPS[LOSS]: "Loss above the oracle's", **_prefixed(setups, METRIC)}
    return _columns(setups, titles)


def for_the_terminal(setups: Sequence[Setup]) -> Block:
    if not 0 < len(setups) <= _MOST_SETUPS:
        return Text(f"The report has the metrics of {units.count(len(setups), 'setup')}.")
    columns = {"Setup": naming.names(setups), **_metric_columns(setups)}
    return Table.of(f"Means on the {naming.measured_on(setups)} rows", columns, _INTERVALS)


def summaries(setups: Sequence[Setup]) -> Iterator[Block]:
    weights = list(map(_attackers_weight, setups))
    attacked = set(weights) != {units.MISSING}
    worst = [f"{100 * s.estimates[ACCURACY].least:.1f}" if s.classifies else units.MISSING for s in setups]
    columns = {
        "Setup": naming.names(setups),
        "Runs": [_runs(setup) for setup in setups],
        **_metric_columns(setups),
        **({"Worst run's accuracy, %": worst} if set(worst) != {units.MISSING} else {}),
        **_columns(setups, _OPTIONAL),
        **({"Attackers' weight": weights} if attacked else {}),
        "CPU": [units.seconds(setup.mean("cpu_seconds")) for setup in setups],
        "Traffic": [units.size(setup.mean("bytes")) for setup in setups],
    }
    numeric = range(1, len(columns))
    if any(setup.privacy for setup in setups):
        columns["Differential privacy"] = [_privacy(setup) for setup in setups]
    caption = "summary.csv has these numbers in full, with the other measures; results.csv has each run."
    caption += " The attackers' weight is a mean over the rounds with an attack." * attacked
    if turns.UNDEFINED in weights:
        caption += " It is not defined where they were inputs to a statistic such as the median."
    yield Table.of("Every setup", columns, caption, numeric)
    classes = {key: f"Class {name}" for key, name in _prefixed(setups, RECALL).items()}
    if len(classes) > _MOST_CLASSES:
        yield Text(f"summary.csv has the recall of each of the {len(classes):,} classes.", "aside")
    else:
        yield from _by_setup("Recall by class, %", setups, classes)
    caption = (
        "The standing that the rule gave each kind of client, as a mean over rounds. Under fbs a score "
        "is a reputation from −1 to 1; under fbs-paper the clients' scores sum to 1. The uncovered client is "
        "an honest one whose kind of rows the server lacks. A low score is not an accusation."
    )
    yield from _by_setup("Scores by kind of client", setups, _SCORES, caption)
    yield from _by_setup("Baselines, counterfactuals and FLOPs", setups, _MODELS)


def unfinished(rows: Sequence[Row]) -> list[Block]:
    alike = defaultdict(list)
    for row in rows:
        if row.status != "ok":
            alike[row.status, as_typed(row.error)].append(row.settings)
    listed = [
        [status, f"{len(cells):,}", naming.describe(cells[0], list(cells[0])), error]
        for (status, error), cells in alike.items()
    ]
    columns = ["Status", "Cells", "For example", "Reason"]
    return [Table("By reason", columns, listed, numeric=[1])] if listed else []


def _cross_tables(setups: list[Setup], metric: str) -> Iterator[Block]:
    attack_keys = naming.differing(setups, lambda key: key.startswith("attack."))
    rule_keys = naming.differing(setups, lambda key: key.startswith(_RULE_KEYS))
    attacks = [attack or "default" for attack in naming.split(setups, attack_keys)]
    grid: dict[str, dict[str, Setup]] = defaultdict(dict)
    for setup in setups:
        attack = naming.describe(setup.group.settings, attack_keys) or "default"
        grid[naming.name(setup, rule_keys)][attack] = setup

    def table(title: str, rules: Iterable[str], measure: str, caption: str) -> Table:
        rows = []
        for rule in rules:
            row = grid[rule]
            cells = [row[attack].formatted(measure) if attack in row else units.MISSING for attack in attacks]
            means = [mean for setup in row.values() if (mean := setup.mean(measure)) is not None]
            rows.append([rule, *cells, scale(measure).shown(min(means)) if means else units.MISSING])
        return Table(title, ["Rule", *attacks, "Worst mean"], rows, caption)

    title = f"{naming.heading(naming.metric(setups, metric))}, %"
    yield table(title, grid, metric, "A dash was not run, or did not finish.")
    if any(setup.has(GAPS[metric]) and not setup.is_oracle for setup in setups):
        caption = (
            "Each run minus the oracle's run with the same seed, data, protection and number of attackers. "
            "The oracle averages the honest clients alone."
        )
        rules = [rule for rule, row in grid.items() if not any(setup.is_oracle for setup in row.values())]
        yield table("Paired gap to the oracle, points", rules, GAPS[metric], caption)
    if setups[0].privacy:
        weakest = max(setups, key=lambda setup: setup.epsilon or 0)
        yield Text(f"Differential privacy: {_privacy(weakest)}.", "aside")


def _prefixed(setups: Sequence[Setup], prefix: str) -> dict[str, str]:
    """The measures that begin with `prefix`, each with the rest of its name."""
    return {key: key.removeprefix(prefix) for s in setups for key in s.estimates if key.startswith(prefix)}


def _columns(setups: Sequence[Setup], titles: dict[str, str]) -> Columns:
    """A column for each measure in `titles` that any of the setups has."""
    measures = [measure for measure in titles if any(setup.has(measure) for setup in setups)]
    return {titles[measure]: [setup.formatted(measure) for setup in setups] for measure in measures}


def _by_setup(title: str, setups: Sequence[Setup], titles: dict[str, str], caption: str = "") -> list[Table]:
    """A table of the setups that have any measure in `titles`, if there are such."""
    having = {
        s: name for s, name in zip(setups, naming.names(setups), strict=True) if any(map(s.has, titles))
    }
    columns = {"Setup": list(having.values())} | _columns(list(having), titles)
    return [Table.of(title, columns, caption)] if having else []


def _attackers_weight(setup: Setup) -> str:
    undefined = [run.attacker_statistic_rounds for run in setup.summaries]
    weight = setup.mean("attacker_weight_share")
    if weight is None:
        return turns.UNDEFINED if any(undefined) else units.MISSING if None in undefined else "no attack"
    if None in undefined:
        # Earlier releases stored a mean over all rounds, whatever the rule.
        in_statistic = weight and setup.setting(RULE) in turns.COORDINATE_WISE_RULES
        return turns.UNDEFINED if in_statistic else f"{units.percent(weight)} over all rounds"
    count = setup.estimates["attacker_weight_share"].count
    return units.percent(weight) + f" ({units.count(count, 'run')})" * (count < len(undefined))


def _runs(setup: Setup) -> str:
    runs, missing = len(setup.group.runs), setup.group.missing
    text = f"{runs} of {runs + missing}" if missing else str(runs)
    return f"{text} ({setup.group.untrained} untrained)" if setup.group.untrained else text


def _privacy(setup: Setup) -> str:
    if setup.privacy is None:
        return "none"
    guarantee = f"ε = {units.number(setup.epsilon)} {setup.privacy.terms}"
    return guarantee if setup.group.private else f"NOT PRIVATE; with secret noise, {guarantee}"
