"""The sections on what the server and the key holder could learn."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedveil._report import charts, units
from fedveil._report.page import Beside, Block, Figure, Table, Text

Audit = Mapping[str, Any]
"""The contents of audit.json, or a part of them."""

VIEWS = {"server": "The server", "baseline": "Global models alone"}
_HOLDER = {"keyholder": "The key holder"}
_RATE = "True positives at 1% false positives"
_NO_RATE = "A dash was not measured: under 100 non-members are too few to resolve 1%."


def reconstruction(audit: Audit) -> Iterator[Block]:
    settings, digits, references = audit["settings"], audit["digits"], audit["reconstruction_references"]
    others = units.count(settings["cohort"] - 1, "other client")
    yield Text(
        f"A client holds one public digit and takes one step on it, in a round with {others}. The attack "
        "must say which digit that client holds. Cosines are taken after subtracting the mean digit."
    )
    one = _digits("The others hold one digit each", digits["original"], digits["reconstructed"])
    many = _digits(f"The others hold {settings['batch']} each", digits["original"], digits["among_batches"])
    yield Beside([one, many])
    runs, unnamed = audit["details"]["reconstruction"], {"baseline_unnamed": "Likewise, not saying whose"}
    yield scores("Reconstruction of a record (cosine)", "Protection", runs, VIEWS | unnamed)
    variants = {
        "unclipped": "The server, without training.clip",
        "among_batches": f"The server, if the others hold {settings['batch']} digits",
        "among_batches_baseline": "Global models alone, likewise",
    }
    yield scores("Reconstruction in other settings (cosine)", "Protection", runs, variants)
    yield Text(
        f"Without any update, another digit scores {interval(references['another_digit'])}, and the "
        f"mean of the true class {interval(references['mean_of_true_class'])}. Without the centring, "
        f"the mean digit itself would score {interval(references['mean_digit_uncentred'])}.",
        "aside",
    )


def membership(audit: Audit) -> Iterator[Block]:
    runs = audit["details"]["membership"]
    yield Text(
        "For each client, the attack gets labelled candidate rows, half of which the client trained on. "
        "The AUC is the chance that it ranks a member above a non-member. The true-positive rate is the "
        "share of members that it finds while accusing at most 1% of the non-members; guessing finds 1%."
    )
    yield scores("Membership of training rows (AUC)", "Protection", runs, VIEWS)
    rows = [[name, *(_rate(run[view]) for view in VIEWS)] for name, run in runs.items()]
    yield Table(_RATE, ["Protection", *VIEWS.values()], rows, _NO_RATE * (units.MISSING in rows[0]))


def update_estimation(audit: Audit) -> Iterator[Block]:
    runs = audit["details"]["update_estimation"]
    yield Text(
        "The attack estimates each client's mean update over the run; under encryption, from aggregates, "
        "weights and the numbers that it gets about each client. The truth is the update without DP-SGD, "
        "and the mean over clients is subtracted from both, which leaves what is particular to the client."
    )
    yield scores("Estimation of a client's update (cosine)", "Protection", runs, VIEWS)
    variants = {
        "server_as_sent": "The server, against the noisy update",
        "server_uncentred": "The server, uncentred",
        "baseline_uncentred": "Global models alone, uncentred",
    }
    yield scores("Other scores, with no filter for DP noise", "Protection", runs, variants)


def rule_inputs(audit: Audit) -> Iterator[Block]:
    if "rule_inputs" not in audit:
        return
    yield Text(
        "A robust rule gets numbers about single clients: plane numbers under fbs, which are exact by sums "
        "or by rows, or first-order, and distances, which are all that multi-krum gets. In a federation of "
        "quadratic models on digits, the server trains shadow clients on its validation rows to learn what "
        "those numbers mean. Each attack is repeated on the same run without them, and with the updates in "
        "the clear. Guessing scores 0."
    )
    titles = {
        "class_shares": "Which classes a client holds (cosine)",
        "likeness": "Which clients hold alike classes (rank correlation)",
        "update_estimation": "A client's mean update (cosine)",
    }
    views = {"server": "The server", "baseline": "Without those numbers", "plaintext": "Without encryption"}
    yield from by_attack(titles, "The rule gets", audit["rule_inputs"], views)


def keyholder(audit: Audit) -> Iterator[Block]:
    yield Text(
        "In a small fbs federation of quadratic models on digits, each client also holds some of the "
        "validation rows. The key holder must say which, from what it decrypts for the planes. Sums and "
        "first-order planes give it no number for any one row, so this attack has nothing to rank."
    )
    rows = [
        [
            name,
            f"{run['numbers_per_client_and_round']:,}",
            interval(run["membership"]),
            _rate(run["membership"]),
        ]
        for name, run in audit["keyholder"].items()
    ]
    columns = ["Planes", "Numbers for each client and round", "AUC", _RATE]
    yield Table("The key holder: membership of validation rows", columns, rows)
    if "statistic" not in audit:
        return
    yield Text(
        "In the runs that measure plane numbers, the key holder compares what it sees of different "
        "clients, to tell which of them hold alike classes. Guessing scores 0."
    )
    titles = {"likeness": "The key holder: which clients are alike (rank correlation)"}
    yield from by_attack(titles, "The rule gets", audit["rule_inputs"], _HOLDER)
    yield Text(
        "For a median or for Bulyan, the key holder decrypts five clients' values of every parameter, "
        "shuffled, stretched and shifted. It tries to undo that, with what it knows of the updates."
    )
    titles = {
        "attribution": "A statistic: whose value is which (share of values)",
        "spread": "A statistic: on which parameters the clients disagree (rank correlation)",
        "update_estimation": "A statistic: a client's update, less the mean (cosine)",
    }
    yield from by_attack(titles, "Rule", audit["statistic"], _HOLDER | {"baseline": "Guessing"})


def scores(title: str, heading: str, runs: Audit, views: Mapping[str, str]) -> Table:
    """A row for each of the `runs`, and a column for each of the `views` that any of them has."""
    held = [view for view in views if any(view in run for run in runs.values())]
    rows = [[name, *(interval(run.get(view)) for view in held)] for name, run in runs.items()]
    return Table(title, [heading, *(views[view] for view in held)], rows)


def by_attack(
    titles: Mapping[str, str], heading: str, runs: Audit, views: Mapping[str, str]
) -> Iterator[Table]:
    """The `scores` of each attack in `titles`."""
    for attack, title in titles.items():
        yield scores(title, heading, {name: run[attack] for name, run in runs.items()}, views)


def interval(estimate: Audit | None, form: str = "z.2f") -> str:
    if estimate is None:
        return units.MISSING
    low, high = estimate["interval"]
    return f"{estimate['value']:{form}} [{low:{form}}, {high:{form}}]"


def _rate(membership: Audit) -> str:
    return interval(membership.get("tpr_at_1_percent"), ".1%")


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
    yaxis = bare | names | {"autorange": "reversed", "scaleanchor": "x"}
    caption = (
        "The server's reconstructions of one client from each of the first rounds, not chosen for quality. "
        "Faint ones are drawn with more contrast."
    )
    return Figure(title, [picture], {"xaxis": bare | {"visible": False}, "yaxis": yaxis}, caption, height=340)
