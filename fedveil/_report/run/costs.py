"""Time by party and phase, bytes by link, memory, and the one-off cost of keys."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from statistics import median

from fedveil._report import charts, units
from fedveil._report.page import Beside, Block, Fact, Facts, Figure, Table
from fedveil._report.run.folder import Run

_ROLES = {"server": "server", "workers": "server's workers", "keyholder": "key holder"}

Seconds = dict[tuple[str, str], float]


def blocks(run: Run) -> Iterator[Block]:
    wall = _totals(each.seconds for each in run.rounds)
    cpu = _totals(each.cpu_seconds for each in run.rounds)
    traffic: Counter[str] = Counter()
    for each in run.rounds:
        traffic.update({" → ".join(map(_role, link.split("->"))): sent for link, sent in each.bytes.items()})
    rows = [[link, units.size(sent), units.size(sent / len(run.rounds))] for link, sent in traffic.items()]
    traffic_table = Table("Traffic over the whole run", ["Link", "Total", "A round, on average"], rows)
    yield Facts(list(_facts(run, cpu)))
    yield Beside([_time_figure(cpu), _traffic_figure(traffic)])
    yield Beside([_time_table(wall, cpu), Beside([traffic_table, _memory_table(run)])])


def _role(party: str) -> str:
    return _ROLES.get(party, "clients")


def _totals(rounds: Iterable[dict[str, dict[str, float]]]) -> Seconds:
    totals: Seconds = defaultdict(float)
    for parties in rounds:
        for party, phases in parties.items():
            for phase, seconds in phases.items():
                totals[_role(party), phase] += seconds
    return dict(totals)


def _facts(run: Run, cpu: Seconds) -> Iterator[Fact]:
    yield Fact("Median round", units.seconds(median(e.wall_seconds for e in run.rounds)), "of wall time")
    if expansions := [each.expansion for each in run.rounds if each.expansion]:
        yield Fact("Expansion", f"{median(expansions):,.1f}×", "an upload over its size as float32")
    if run.config.encrypted:
        seconds = units.seconds(sum(value for (_, phase), value in cpu.items() if phase == "keys"))
        detail = f"and {seconds} of CPU; once for each set, and counted below"
        yield Fact("Keys", units.size(sum(each.key_bytes for each in run.rounds)), detail)


def _memory_table(run: Run) -> Table:
    peaks: dict[str, int] = defaultdict(int)
    for each in run.rounds:
        for party, peak in each.peak_memory.items():
            peaks[_role(party)] = max(peaks[_role(party)], peak)
    if run.config.transport == "inprocess":
        peaks = {"all parties, in one process": max(peaks.values(), default=0)}
    names = {"clients": "the largest client"}
    rows = [[names.get(role, role), units.size(peak)] for role, peak in peaks.items() if peak]
    return Table("Peak memory", ["Party", "Resident"], rows)


def _time_figure(cpu: Seconds) -> Figure:
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": charts.label(phase),
            "y": [role for role, each in cpu if each == phase],
            "x": [value for (_, each), value in cpu.items() if each == phase],
            "marker": charts.fill(index),
        }
        for index, phase in enumerate(dict.fromkeys(phase for _, phase in cpu))
    ]
    axes = {"xaxis": charts.axis("CPU seconds", hoverformat=".3f"), "yaxis": {"autorange": "reversed"}}
    layout = {"barmode": "stack", **axes, "legend": {"traceorder": "normal"}}
    return Figure("CPU time by party and phase", bars, layout, height=320)


def _traffic_figure(traffic: Counter[str]) -> Figure:
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": list(traffic),
        "x": list(traffic.values()),
        "text": list(map(units.size, traffic.values())),
        "hoverinfo": "y+text",
        "marker": charts.fill(0),
    }
    xaxis = charts.axis("bytes as serialised", tickformat="~s", ticksuffix="B")
    return Figure("Bytes by link", [bars], {"xaxis": xaxis, "yaxis": {"autorange": "reversed"}}, height=320)


def _time_table(wall: Seconds, cpu: Seconds) -> Table:
    keys = sorted(wall | cpu, key=lambda key: (key[0] != "server", key[0]))
    return Table(
        "Time over the whole run",
        ["Party", "Phase", "Wall", "CPU"],
        [[*key, units.seconds(wall.get(key)), units.seconds(cpu.get(key))] for key in keys],
        numeric=(2, 3),
        caption="A party's “waiting” is time in which other parties work, and the clients' times are "
        "summed over clients, so wall times overlap and do not add up to the run's. CPU times do add up. A "
        "deployed server does not learn its clients' times.",
    )
