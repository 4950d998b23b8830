"""The data of the round explorer: both planes, the distance matrix, and each round's clients."""

import math
from collections.abc import Iterator
from typing import Any

from fedveil._report import charts, units
from fedveil._report.page import Block, Text, Widget
from fedveil._report.run.folder import Entry, Point, Run
from fedveil_core.config.plugins import is_reference

_OWN_STYLES = 10
"""With more clients than this, a legend of them all is no longer readable."""
_MOST_DISTANCES = 1_000_000
"""Matrices grow with the square of the clients, so beyond this many numbers only some rounds keep theirs."""

_PLANES = {
    "error_point": {
        "title": "Error plane",
        "x": "error on the lower half of the classes",
        "y": "error on the upper half of the classes",
        "caption": "Each axis is the mean of 1 − the probability of the true class, over the validation rows "
        "of those classes. A perfect model lies at the origin of the absolute view.",
    },
    "counterfactual_point": {
        "title": "Counterfactual plane",
        "x": "movement along component 1",
        "y": "movement along component 2",
        "caption": "Each axis is the mean movement of the counterfactuals toward their target class, along "
        "one of the validation rows' first two principal components.",
    },
}
_LOSS_PLANE = {
    "title": "Error plane",
    "x": "loss on the easier half of the rows",
    "y": "loss on the harder half of the rows",
    "caption": "Each axis is the mean loss over half of the validation rows. The initial model's losses "
    "decide which rows are the harder ones.",
}
_SCORES = {
    "correction": "how clearly the update corrects the global model's errors on the validation rows",
    "reputation": "its running record of that, from −1 to 1",
    "agreement": "how far its updates go the other clients' way",
    "advance": "how far its updates go on in the direction of the model's recent steps",
    "trust": "the factor on its weight, from 0 to 1, which the worst of its records decides",
    "plausibility": "the running trust in its generator, from −1 to 1",
    # Runs of earlier releases have these.
    "separation": "how clearly it sets a rare class apart",
    "teaching": "its running record of doing so",
    "accord": "the factor that agreement puts on its weight",
    "shortfall": "how far its counterfactuals fall short of their target class",
    "error": "how near the client lies to the error plane's origin, from 0 to 1",
    "counterfactual": "how close its counterfactuals are to the other clients'",
    "shield": "its share of all clients' scores, as a mean over the rounds",
    "krum": "the sum of squared distances to its nearest neighbours, where lower is better",
}
"""Those of the built-in rules."""


def blocks(run: Run) -> list[Block]:
    planes = [plane for field in _PLANES if (plane := _plane(run, field))]
    entries = [entry for each in run.rounds for entry in each.clients.values()]
    scores = list(dict.fromkeys(key for entry in entries for key in entry.scores))
    split = any(entry.generator_weight is not None for entry in entries)
    distances = _distances(run)
    data = {
        "clients": [_client(run, index, name) for index, name in enumerate(run.entries)],
        "planes": planes,
        "distances": distances,
        "distanceScale": charts.BLUES,
        "columns": ["Weight", *(["Generator weight"] if split else []), "Update norm", *scores],
        "caption": _caption(run, scores, split),
        "rounds": [
            {
                "kept": each.kept,
                "weighted": [int(each.clients[name].weight > 0) for name in run.entries],
                "rows": [_row(each.clients[name], scores, split) for name in run.entries],
            }
            for each in run.rounds
        ],
    }
    return [*_explanation(run, len(planes), len(distances)), Widget("explorer", data)]


def _explanation(run: Run, planes: int, matrices: int) -> Iterator[Text]:
    if not planes:
        why = "Rules other than Shields record them only with planes.record = true."
        if run.needs.planes:
            why = "Under encryption, a small model gets none, as they would give much of an update away."
            why *= run.config.encrypted and any(not each.kept for each in run.rounds)
        yield Text(f"This run recorded no planes. {why}".strip(), "aside")
        return
    how = "is approximated to first order" if run.needs.first_order else "runs"
    yield Text(
        f"Every client's model {how} on the server's validation rows, and becomes one point on each plane. "
        "Lines lead through the earlier rounds. A hollow marker had no weight in this round, and the "
        "star is the global model that the round started from."
    )
    if planes == 1 and run.config.classifies:
        yield Text("The model has no generator, so there is no counterfactual plane.", "aside")
    if run.needs.first_order:
        yield Text(
            "No client's model was run: its outputs were extrapolated from the global model's gradients. "
            "The longer an update, the further its points may lie from the true ones. There is no distance "
            "matrix.",
            "aside",
        )
    elif run.needs.disclosure == "sums":
        estimated = "the clients' error points are an estimate from mean margins"
        yield Text(f'With planes.disclosure = "sums", {estimated}. There is no distance matrix.', "aside")
    if matrices < (logged := sum(each.counterfactual_distances is not None for each in run.rounds)):
        kept = f"{matrices} of the {logged} distance matrices"
        yield Text(f"To stay small, this page holds {kept}; rounds.jsonl has all.", "aside")


def _caption(run: Run, scores: list[str], split: bool) -> str:
    text = "Weight is the client's share of the round's aggregate"
    text += ", and generator weight its share of the generator's" * split
    text += ". The norm is the length of its update."
    if is_reference(run.config.aggregation.rule):
        return text + " The other numbers are the scores that your rule returned." * bool(scores)
    meanings = [f"{score} is {_SCORES[score]}" for score in scores if score in _SCORES]
    return text + f" Of the rule's scores, {'; '.join(meanings)}." * bool(meanings)


def _client(run: Run, index: int, name: str) -> dict[str, Any]:
    """Clients of one `group` share a style and an entry in the legend."""
    few = len(run.entries) <= _OWN_STYLES
    if name in run.attackers:
        symbol = ("x", "cross", "hourglass")[sorted(run.attackers).index(name) % 3] if few else "x"
        group, style = "attackers", {"color": charts.VERMILION, "symbol": symbol}
    else:
        group, style = "honest clients" if run.attackers else "clients", charts.marker(index if few else 0)
    label = charts.label(run.title(name))
    naming: dict[str, Any] = {"name": run.title(name), "label": label, "group": label if few else group}
    naming["attacker"] = name in run.attackers
    return naming | {"color": style["color"], "symbol": style["symbol"]}


def _plane(run: Run, field: str) -> dict[str, Any] | None:
    points = [[_rounded(getattr(entry, field)) for entry in entries] for entries in run.entries.values()]
    starts = [_rounded(getattr(each.start, field)) for each in run.rounds]
    named = _PLANES[field] if run.config.classifies else _LOSS_PLANE
    plane: dict[str, Any] = {**named, "points": points, "global": starts}
    if run.needs.first_order:
        # An exported figure has no title, so an axis says it too.
        plane["title"] += " to first order"
        plane["x"] += " (to first order)"
    return plane if any(map(any, points)) else None


def _rounded(point: Point | None) -> list[float] | None:
    return None if point is None else [float(f"{value:.7g}") for value in point]


def _distances(run: Run) -> list[dict[str, Any]]:
    """Each matrix as its rows below the diagonal, at evenly spaced rounds that end with the last."""
    logged = [(each.round, found) for each in run.rounds if (found := each.counterfactual_distances)]
    numbers = sum(math.comb(len(found.clients), 2) for _, found in logged)
    stride = max(1, math.ceil(numbers / _MOST_DISTANCES))
    indices = {name: index for index, name in enumerate(run.entries)}
    return [
        {
            "round": number,
            "clients": [indices[name] for name in found.clients],
            "below": [row[:place] for place, row in enumerate(found.matrix)],
        }
        for number, found in logged[::-stride][::-1]
    ]


def _row(entry: Entry, scores: list[str], split: bool) -> list[str] | None:
    if entry.status == "not-sampled":
        return None
    weights = [entry.weight, entry.generator_weight] if split else [entry.weight]
    numbers = [entry.norm, *map(entry.scores.get, scores)]
    shown = [units.percent(weight if entry.is_weighed else None) for weight in weights]
    status = "in the statistic" if entry.in_statistic else entry.status
    return [status, *shown, *map(units.number, numbers), entry.reason]
