"""The sections on what the server could learn."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedveil._report import charts, units
from fedveil._report.audit import estimates
from fedveil._report.audit.estimates import INTERVALS, NOT_MEASURED, TPR, VIEWS, Audit, interval
from fedveil._report.page import Beside, Block, Figure, Table, Text

_SERVER, _BASELINE = VIEWS.values()


def reconstruction(audit: Audit) -> list[Block]:
    settings, digits, references = audit["settings"], audit["digits"], audit["reconstruction_references"]
    others = units.count(settings["cohort"] - 1, "other client")
    views = VIEWS | {
        "baseline_unnamed": f"{_BASELINE}, not saying whose digit it is",
        "among_batches": f"{_SERVER}, when the others hold {settings['batch']} digits each",
        "among_batches_baseline": f"{_BASELINE}, likewise",
    }
    return [
        Text(
            f"A client holds one public digit and takes one step on it, in a round with {others}. The attack "
            "must say which digit that client holds. Cosines are taken after subtracting the mean digit."
        ),
        Beside(
            [
                _digits("The others hold one digit each", digits["original"], digits["reconstructed"]),
                _digits(
                    f"The others hold {settings['batch']} each", digits["original"], digits["among_batches"]
                ),
            ]
        ),
        _by_protection(audit, "reconstruction", "Cosine with the client's digit", views),
        Text(
            f"Without any update, another digit scores {interval(references['another_digit'])}, and the "
            f"mean of the true class {interval(references['mean_of_true_class'])}. Without the centring, "
            f"the mean digit itself would score {interval(references['mean_digit_uncentred'])}.",
            "aside",
        ),
    ]


def membership(audit: Audit) -> list[Block]:
    results = audit["details"]["membership"]
    rates = [[label, *(estimates.rate(run[key]) for run in results.values())] for key, label in VIEWS.items()]
    return [
        Text(
            "For each client, the attack gets labelled candidate rows, half of which the client trained on. "
            "The AUC is the chance that it ranks a member above a non-member. The true-positive rate is the "
            "share of members that it finds while accusing at most 1% of the non-members; guessing finds 1%."
        ),
        _by_protection(audit, "membership", "AUC", VIEWS),
        Table(TPR, ["View", *results], rates, estimates.rate_caption(results["none"]["server"])),
    ]


def update_estimation(audit: Audit) -> list[Block]:
    views = VIEWS | {
        "server_as_sent": f"{_SERVER}, against the update as sent, noise included",
        "server_uncentred": f"{_SERVER}, uncentred",
        "baseline_uncentred": f"{_BASELINE}, uncentred",
    }
    return [
        Text(
            "The attack estimates each client's mean update over the run; under encryption, from aggregates, "
            "weights and the numbers that it gets about each client. The truth is the update without DP-SGD, "
            "and the mean over clients is subtracted from both, which leaves what is particular to the "
            "client."
        ),
        _by_protection(audit, "update_estimation", "Cosine with the client's mean update", views),
    ]


def rule_inputs(audit: Audit) -> list[Block]:
    if "rule_inputs" not in audit:
        return [Text(NOT_MEASURED, "aside")]
    views = {"server": _SERVER, "baseline": "Without those numbers", "plaintext": "Without encryption"}
    titles = {
        "class_shares": "Which classes a client holds (cosine)",
        "likeness": "Which clients hold alike classes (rank correlation)",
        "update_estimation": "A client's mean update (cosine)",
    }
    return [
        Text(
            "A robust rule gets numbers about single clients: plane numbers by sums or by rows under fbs, "
            "and pairwise distances under multi-krum. In a small federation on digits, the server trains "
            "shadow clients on its validation rows to learn what those numbers mean. Each attack is repeated "
            "on the same run without them, and with the updates in the clear. Guessing scores 0."
        ),
        *estimates.study_tables(audit["rule_inputs"], "The rule gets", titles, views),
    ]


def _by_protection(audit: Audit, attack: str, title: str, views: Mapping[str, str]) -> Table:
    results = audit["details"][attack]
    rows = [
        [label, *(interval(run[key]) for run in results.values()), f"{results['none'][key]['trials']:,}"]
        for key, label in views.items()
    ]
    return Table(title, ["View", *results, "Trials"], rows, INTERVALS)


def _digits(title: str, originals: list[Any], reconstructions: Mapping[str, list[Any]]) -> Figure:
    """One picture: a row of digits for the originals, and one for each protection."""
    rows = {"original": originals, **reconstructions}
    tiles = np.array(list(rows.values()), dtype=float)
    tiles = np.pad(tiles, ((0, 0), (0, 0), (0, 1), (0, 1)), constant_values=np.nan)
    count, _, height, _ = tiles.shape
    picture = {
        "type": "heatmap",
        "z": tiles.transpose(0, 2, 1, 3).reshape(count * height, -1),
        "zmin": 0,
        "zmax": 16,
        "colorscale": [[0, "#eef1f5"], [1, charts.BLACK]],
        "showscale": False,
        "hoverinfo": "skip",
    }
    bare = {"showgrid": False, "zeroline": False, "constrain": "domain"}
    names = {"tickvals": (np.arange(count) + 0.5) * height - 1, "ticktext": list(map(charts.label, rows))}
    layout = {
        "xaxis": bare | {"visible": False},
        "yaxis": bare | names | {"autorange": "reversed", "scaleanchor": "x"},
    }
    caption = (
        "The server's reconstructions of one client from each of the first rounds, not chosen for quality. "
        "Faint ones are drawn with more contrast."
    )
    return Figure(title, [picture], layout, caption, height=340)
