"""Accuracy against ε, CPU time and bytes, each with its Pareto front."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from fedveil._report import charts, units
from fedveil._report.page import Block, Choice, Figure, Text
from fedveil._report.sweep import naming
from fedveil._report.sweep.folder import Setup
from fedveil_bench.sweep.summaries import RULE

_OWN_STYLES = 20
"""With more setups than this, the legend lists rules."""

Cost = Callable[[Setup], float | None]


def blocks(setups: Sequence[Setup]) -> list[Block]:
    problem = naming.differing(setups, lambda key: key == "clients" or key.startswith(("data.", "attack.")))
    problems = sorted(naming.split(setups, problem).items(), key=lambda item: -len(item[1]))
    return [
        Text(
            "Up and to the left is better. The grey line is the Pareto front: the setups that no other beats "
            "on both axes. Only setups with the same data, clients and attack are compared. The oracle "
            "cannot be deployed, so it is never on the front."
        ),
        Choice("Data and attack", {title: _figures(members, title) for title, members in problems}),
    ]


def pareto_front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """The (cost, accuracy) points that no other matches on one and beats on the other, cheapest first."""
    front: list[tuple[float, float]] = []
    for cost, accuracy in sorted(points, key=lambda point: (point[0], -point[1])):
        if not front or accuracy > front[-1][1]:
            front.append((cost, accuracy))
    return front


def _figures(setups: list[Setup], problem: str) -> list[Block]:
    suffix = f" ({problem})" if problem else ""
    # ε means something else at another δ or for another unit, so each has a figure of its own.
    guarantees = {setup.privacy.terms: setup.privacy.mechanism for setup in setups if setup.privacy}
    return [
        *(_against_epsilon(setups, terms, f" under {name}{suffix}") for terms, name in guarantees.items()),
        _figure(
            setups,
            f"Accuracy against CPU time{suffix}",
            lambda setup: setup.mean("cpu_seconds"),
            charts.axis("CPU seconds of a run, all parties"),
            units.seconds,
        ),
        _figure(
            setups,
            f"Accuracy against bytes{suffix}",
            lambda setup: setup.mean("bytes"),
            charts.axis("bytes of a run, all links", tickformat="~s"),
            units.size,
        ),
    ]


def _against_epsilon(setups: list[Setup], terms: str, suffix: str) -> Figure:
    def epsilon(setup: Setup) -> float | None:
        return setup.epsilon if setup.privacy and setup.privacy.terms == terms else None

    return _figure(
        setups,
        f"Accuracy against ε{suffix}",
        epsilon,
        charts.axis(f"ε {terms}"),
        lambda value: f"ε = {units.number(value)} {terms}",
        without_dp=max((s.accuracy.mean for s in setups if not s.privacy and not s.is_oracle), default=None),
    )


def _figure(
    setups: list[Setup],
    title: str,
    cost: Cost,
    xaxis: dict[str, Any],
    shown: Callable[[float | None], str],
    without_dp: float | None = None,
) -> Figure:
    keys = naming.differing(setups)
    placed = [(value, setup) for setup in setups if (value := cost(setup)) is not None]
    data = [_front(placed)]
    series = naming.split(setups, keys if len(setups) <= _OWN_STYLES else [RULE])
    for index, (title_of_series, members) in enumerate(series.items()):
        if here := [setup for setup in members if cost(setup) is not None]:
            name = naming.name(here[0], keys) if len(members) == 1 else title_of_series or "setups"
            data.append(
                _series(index, name, here, cost, [(naming.name(s, keys), shown(cost(s))) for s in here])
            )
    layout: dict[str, Any] = {
        "xaxis": xaxis | _scale([value for value, _ in placed]),
        "yaxis": charts.axis(
            "test accuracy", tickformat=".1~%", range=_accuracy_range([s for _, s in placed], without_dp)
        ),
        "legend": {"orientation": "v", "x": 1.02, "y": 1, "yref": "paper", "yanchor": "top"},
        "showlegend": True,
    }
    if without_dp is not None:
        line = charts.horizontal_line(without_dp, color=charts.BLACK)
        layout["shapes"] = [line | {"name": "best without DP", "showlegend": True}]
    scale = " The horizontal axis is logarithmic." if layout["xaxis"].get("type") == "log" else ""
    caption = f"Bars are 95% t-intervals.{scale}"
    return Figure(title, data, layout, caption, height=max(380, 110 + 19 * len(data)))


def _front(placed: list[tuple[float, Setup]]) -> dict[str, Any]:
    front = pareto_front([(value, setup.accuracy.mean) for value, setup in placed if not setup.is_oracle])
    return {
        "name": "Pareto front",
        "x": [cost for cost, _ in front],
        "y": [accuracy for _, accuracy in front],
        "mode": "lines+markers",
        "line": {"color": charts.GREY, "shape": "hv", "width": 1.5},
        "marker": {"symbol": "circle-open", "size": 20, "line": {"width": 1.5}},
        "hoverinfo": "skip",
    }


def _series(
    index: int, name: str, setups: list[Setup], cost: Cost, hints: list[tuple[str, str]]
) -> dict[str, Any]:
    marker = charts.marker(index, 11)
    margins = [setup.accuracy.margin for setup in setups]
    return {
        "name": charts.label(name),
        "x": list(map(cost, setups)),
        "y": [setup.accuracy.mean for setup in setups],
        "mode": "markers",
        "marker": marker,
        "error_y": {"array": margins, "color": marker["color"], "thickness": 1, "width": 3},
        "text": ["<br>".join(map(charts.label, hint)) for hint in hints],
        "hovertemplate": "%{text}<br>accuracy %{y:.1%}<extra></extra>",
    }


def _scale(values: list[float]) -> dict[str, Any]:
    """Logarithmic once the values span an order of magnitude."""
    if values and min(values) > 0 and (decades := math.log10(max(values) / min(values))) >= 1:
        return {"type": "log", "dtick": 1 if decades > 3 else "D2", "minorloglabels": "complete"}
    return {"rangemode": "tozero"}


def _accuracy_range(setups: list[Setup], without_dp: float | None) -> list[float]:
    """The axis covers the intervals, cut to between 0 and 1, as those from few runs reach far beyond."""
    ends = [s.accuracy.mean + sign * (s.accuracy.margin or 0) for s in setups for sign in (-1, 1)]
    ends += [] if without_dp is None else [without_dp]
    low, high = max(0, min(ends, default=0)), min(1, max(ends, default=1))
    room = 0.05 * (high - low) + 0.002
    return [low - room, high + room]
