"""The Costs page: the total beside an unprotected run, then each party, each phase, each link and memory."""

from collections.abc import Iterator
from itertools import pairwise

from fedveil._report import charts, projection, spending, units
from fedveil._report.page import Beside, Block, Figure, Table, Text
from fedveil._report.run.comparison import Comparison
from fedveil._report.run.folder import Run
from fedveil._report.spending import CLIENTS, KEYHOLDER, SERVER, WORKERS

_DUTIES = {
    CLIENTS: "train on their own rows, and upload their updates",
    SERVER: "judges and adds up the updates, with its worker processes",
    KEYHOLDER: "a third party with keys and no data, which helps the server to open its results",
}
_PHASES = {
    "keys": "the key holders make and announce their keys, and the others check them",
    "training": "local training, with any clipping and noise",
    "encryption": "encrypting an update and proving its norm, or encrypting it again for a circuit",
    "admission": "checking that each upload is well formed and not too large",
    "planes": "judging each client's model on the validation rows; an encrypted one stays encrypted",
    "distances": "comparing the updates with one another",
    "aggregation": "applying the rule, and forming the new model",
    "waiting": "idle while others work; its CPU time goes on messages",
}


def blocks(run: Run) -> Iterator[Block]:
    if comparison := Comparison.of(run):
        yield from (Text(comparison.sentence(), "lead"), comparison.figure())
    else:
        yield Text(_uncompared(run), "lead")
    yield _party_table(run, comparison)
    yield from _phases(run)
    yield Beside([_traffic_table(run), _memory_table(run)])


def projected(run: Run) -> list[Block]:
    holders = len(run.config.keyholder_names) * run.config.encrypted
    earlier = run.earlier_rounds >= len(run.rounds)
    rows = {"this run": [projection.workload(run.spent, run.uploads, holders, earlier=earlier)]}
    if comparison := Comparison.of(run):
        name = "without protection" if comparison.twin else "without encryption (estimate)"
        rows[name] = [projection.workload(comparison.plain, run.uploads, 0)]
    unknown = "The clients' computing is left out, as a deployed server does not learn it."
    return projection.blocks(rows, unknown * run.deployed)


def _uncompared(run: Run) -> str:
    own = run.spent
    time = f"{units.seconds(own.seconds)} of wall" if run.deployed else f"{units.seconds(own.cpu())} of CPU"
    total = f"It took {time} time and sent {units.size(own.sent())}{'' if run.finished else ' so far'}."
    if not run.config.protected:
        return f"This run has no encryption and no differential privacy, so it paid nothing for them. {total}"
    return (
        f"This run has differential privacy and no encryption. {total} The noise adds no traffic; its time "
        "is a part of the clients' training, and was not measured apart."
    )


def _party_table(run: Run, comparison: Comparison | None) -> Table:
    own, roles, count = run.spent, run.roles, len(run.entries)
    columns = {
        "Party": [run.party(role) for role in roles],
        "CPU time": [units.seconds(own.cpu(r)) if r in own.cpu_seconds else "not known" for r in roles],
    }
    caption = "CPU time is the time that a party's processor cores worked, over the whole run."
    if comparison and comparison.twin:
        columns["Without protection"] = [units.seconds(comparison.plain.cpu(role) or None) for role in roles]
        columns["Share of the added time"] = [
            units.percent(comparison.added_shares()[role]) for role in roles
        ]
        caption += " The added time is that of each phase beyond the same phase without protection."
    columns["Sent"] = [units.size(own.sent(role)) for role in roles]
    columns["Received"] = [units.size(own.received(role)) for role in roles]
    columns["What it does"] = [_DUTIES[role] for role in roles]
    caption += (
        f" The {count} clients are added up: the average one sent {units.size(own.sent(CLIENTS) / count)}"
    )
    worked = f" and worked for {units.seconds(own.cpu(CLIENTS) / count)}."
    caption += ". A deployed server does not learn their times." if run.deployed else worked
    if run.config.encrypted and (holders := len(run.config.keyholder_names)) > 1:
        caption += f" The {holders} key holders are added up too."
    return Table.of("Who paid", columns, caption, range(1, len(columns) - 1))


def _phases(run: Run) -> Iterator[Block]:
    """A figure and a table, in the order of a round."""
    cpu, wall = run.spent.cpu_seconds, spending.by_role(run.records, "seconds")
    found = dict.fromkeys(phase for own in cpu.values() for phase in own)
    phases = [phase for phase in _PHASES | found if phase in found]
    bars = [
        charts.bar(
            run.party(role), index, list(map(charts.label, phases)), [cpu[role].get(p, 0) for p in phases]
        )
        for index, role in enumerate(run.roles)
        if role in cpu
    ]
    axes = {"xaxis": charts.axis("CPU seconds", hoverformat=".3f"), "yaxis": {"autorange": "reversed"}}
    yield Figure("CPU time by party and phase", bars, charts.STACKED | axes, height=320)
    rows = [
        [
            phase,
            run.party(role),
            *(units.seconds(clock.get(role, {}).get(phase)) for clock in (cpu, wall)),
            _PHASES.get(phase, ""),
        ]
        for phase in phases
        for role in run.roles
        if phase in cpu.get(role, {})
    ]
    for above, row in pairwise(rows):
        row[-1] = "" if row[0] == above[0] else row[-1]
    caption = (
        "CPU times add up to the run's. Wall time is time on the clock: parties overlap and the clients' "
        "times are added up, so it does not."
    )
    yield Table("Phases", ["Phase", "Party", "CPU time", "Wall time", "What happens"], rows, caption, (2, 3))


def _traffic_table(run: Run) -> Table:
    totals = {" → ".join(map(run.party, spending.ends(link))): size for link, size in run.spent.bytes.items()}
    totals["all links"] = run.spent.sent()
    if keys := sum(each.key_bytes for each in run.rounds):
        totals["of which public keys"] = keys
    rows = [[name, units.size(total), units.size(total / len(run.rounds))] for name, total in totals.items()]
    caption = "Bytes of the messages, without TLS."
    if run.config.encrypted and (expansion := run.rounds[-1].expansion):
        caption += f" An upload is {units.multiple(expansion, 1)} the size of the update as float32."
    return Table("Traffic", ["Link", "Whole run", "A round, on average"], rows, caption)


def _memory_table(run: Run) -> Table:
    peaks = spending.peak_memory(run.records)
    if run.config.transport == "inprocess" and not run.deployed:
        workers = peaks.pop(WORKERS, 0)
        peaks = {"all parties, in one process": max(peaks.values(), default=0), WORKERS: workers}
    names = {WORKERS: "server's workers, together", CLIENTS: "the largest client"}
    rows = [[names.get(role, run.party(role)), units.size(peak)] for role, peak in peaks.items() if peak]
    return Table("Peak memory", ["Party", "Memory"], rows, "The most resident memory, libraries included.")
