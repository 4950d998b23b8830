"""An audit's report.html, made from its audit.json alone."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedveil._report import charts, units
from fedveil._report.page import Beside, Block, Figure, Listing, Section, Table, Text, write_page
from fedveil._report.stored import FORMAT
from fedveil_core.errors import InputError
from fedveil_core.storage.files import read_json, require_format

Audit = Mapping[str, Any]

_SERVER, _BASELINE = "The server", "Global models alone"
_INTERVALS = "Brackets hold 95% intervals."
_TPR = "True positives at 1% false positives"
_NOT_MEASURED = "An earlier fedveil made this audit, and did not measure this. Run the audit again to get it."


def write_audit_report(folder: Path) -> Path:
    path = folder / "audit.json"
    audit = read_json(path)
    require_format(audit.get("format"), FORMAT, path)
    try:
        subtitle = _subtitle(audit)
        sections = [
            Section("Overview", _overview(audit)),
            Section("Reconstruction", _reconstruction(audit)),
            Section("Membership", _membership(audit)),
            Section("Update estimation", _update_estimation(audit)),
            Section("Plane numbers and distances", _rule_inputs(audit)),
            Section("Key holder", [*_key_holder(audit), *_statistic(audit)]),
            Section("Settings", _settings(audit)),
        ]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: a field is missing or wrong ({error}).") from None
    return write_page(folder, "Privacy audit", subtitle, sections)


def _subtitle(audit: Audit) -> str:
    config, privacy = audit["settings"]["many_rounds"], audit["privacy"]
    return (
        f"{config['data.name']}, {units.count(config['clients'], 'client')}, "
        f"{units.count(config['rounds'], 'round')}, {config['aggregation.rule']}, seed {config['seed']}; "
        f"DP-SGD at ε = {privacy['epsilon']:.3g} and δ = {privacy['delta']:g}"
    )


def _overview(audit: Audit) -> list[Block]:
    return [
        Text(
            "A failed attack is no proof of privacy. Each figure is what one attack achieved, and a better "
            "attack may achieve more. Only differential privacy bounds all attacks, and DP-SGD only in what "
            "they learn about one row.",
            "warning",
        ),
        *(Text(warning, "warning") for warning in audit["warnings"]),
        Text(
            "Each attack uses only what one party received. Higher means more leakage; the dotted line is "
            "what guessing scores. Encryption cannot hide what the global models alone give away."
        ),
        Beside(
            [
                _bars(audit, "reconstruction", "Reconstruction of a record", "cosine", chance=0),
                _bars(audit, "membership", "Membership", "AUC", chance=0.5),
                _bars(audit, "update_estimation", "Estimation of a client's update", "cosine", chance=0),
                Table(
                    "What each protection costs",
                    ["Protection", "Test accuracy"],
                    [[name, units.percent(value)] for name, value in audit["test_accuracy"].items()],
                    numeric=[1],
                    caption="The audit holds out up to half of each client's rows, as non-members.",
                ),
            ]
        ),
    ]


def _reconstruction(audit: Audit) -> list[Block]:
    settings, digits, references = audit["settings"], audit["digits"], audit["reconstruction_references"]
    others = units.count(settings["cohort"] - 1, "other client")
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
        _estimates(
            audit,
            "reconstruction",
            "Cosine with the client's digit",
            {
                "server": _SERVER,
                "baseline": _BASELINE,
                "baseline_unnamed": f"{_BASELINE}, not saying whose digit it is",
                "among_batches": f"{_SERVER}, when the others hold {settings['batch']} digits each",
                "among_batches_baseline": f"{_BASELINE}, likewise",
            },
        ),
        Text(
            f"Without any update, another digit scores {_estimate(references['another_digit'])}, and the "
            f"mean of the true class {_estimate(references['mean_of_true_class'])}. Without the centring, "
            f"the mean digit itself would score {_estimate(references['mean_digit_uncentred'])}.",
            "aside",
        ),
    ]


def _membership(audit: Audit) -> list[Block]:
    observers, results = {"server": _SERVER, "baseline": _BASELINE}, audit["details"]["membership"]
    rates = [[label, *(_rate(run[key]) for run in results.values())] for key, label in observers.items()]
    return [
        Text(
            "For each client, the attack gets labelled candidate rows, half of which the client trained on. "
            "The AUC is the chance that it ranks a member above a non-member. The true-positive rate is the "
            "share of members that it finds while accusing at most 1% of the non-members; guessing finds 1%."
        ),
        _estimates(audit, "membership", "AUC", observers),
        Table(
            _TPR,
            ["View", *results],
            rates,
            range(1, len(results) + 1),
            _rate_caption(results["none"]["server"]),
        ),
    ]


def _update_estimation(audit: Audit) -> list[Block]:
    return [
        Text(
            "The attack estimates each client's mean update over the run; under encryption, from aggregates, "
            "weights and the numbers that it gets about each client. The truth is the update without DP-SGD, "
            "and the mean over clients is subtracted from both, which leaves what is particular to the "
            "client."
        ),
        _estimates(
            audit,
            "update_estimation",
            "Cosine with the client's mean update",
            {
                "server": _SERVER,
                "baseline": _BASELINE,
                "server_as_sent": f"{_SERVER}, against the update as sent, noise included",
                "server_uncentred": f"{_SERVER}, uncentred",
                "baseline_uncentred": f"{_BASELINE}, uncentred",
            },
        ),
    ]


def _rule_inputs(audit: Audit) -> list[Block]:
    if "rule_inputs" not in audit:
        return [Text(_NOT_MEASURED, "aside")]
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
        *_study_tables(audit["rule_inputs"], "The rule gets", titles, views),
    ]


def _statistic(audit: Audit) -> list[Block]:
    if "statistic" not in audit:
        return [Text(f"What the key holder sees of a statistic: {_NOT_MEASURED}", "aside")]
    titles = {
        "attribution": "Whose value is which (share of values)",
        "spread": "On which parameters the clients disagree (rank correlation)",
        "update_estimation": "A client's update, less the mean (cosine)",
    }
    views = {"keyholder": "The key holder", "baseline": "Guessing"}
    return [
        Text(
            "For a median or for Bulyan, the key holder decrypts five clients' values of every parameter, "
            "shuffled, stretched and shifted. It tries to undo that, with the norms and distances that "
            "it knows."
        ),
        *_study_tables(audit["statistic"], "Rule", titles, views),
    ]


def _study_tables(
    runs: Mapping[str, Any], heading: str, titles: Mapping[str, str], views: Mapping[str, str]
) -> Iterator[Table]:
    """A table for each attack in `titles`, with a row for each run and a column for each of `views`."""
    for attack, title in titles.items():
        rows = [[name, *(_estimate(run[attack][view]) for view in views)] for name, run in runs.items()]
        yield Table(title, [heading, *views.values()], rows, range(1, len(views) + 1), _INTERVALS)


def _key_holder(audit: Audit) -> list[Block]:
    rows = [
        [
            name,
            f"{view['numbers_per_client_and_round']:,}",
            _estimate(view["membership"]),
            _rate(view["membership"]),
        ]
        for name, view in audit["keyholder"].items()
    ]
    return [
        Text(
            "In a small fbs federation on digits, each client also holds some of the validation rows. The "
            "key holder must say which, from what it decrypts for the planes. Sums give it no number for any "
            "one row, so this attack has nothing to rank."
        ),
        Table(
            "Membership of validation rows",
            ["planes.disclosure", "Plane numbers seen per client and round", "AUC", _TPR],
            rows,
            numeric=[1, 2, 3],
            caption=_rate_caption(audit["keyholder"]["rows"]["membership"]),
        ),
    ]


def _settings(audit: Audit) -> list[Block]:
    titles = {
        "many_rounds": "Membership and updates",
        "single_record": "Reconstruction",
        "keyholder": "Key holder",
    }
    later = {"rule_inputs": "Plane numbers and distances", "statistic": "Statistic"}
    titles |= {name: title for name, title in later.items() if name in audit}
    configs = [audit["settings"][name] for name in titles]
    keys = sorted({key for config in configs for key in config})
    differing = [key for key in keys if len({str(config.get(key)) for config in configs}) > 1]
    rows = [[key, *(_setting(config.get(key)) for config in configs)] for key in differing]
    rows.append(["noise σ₀", *(units.number(audit["privacy"]["sigma"][name]) for name in titles)])
    return [
        Table("Where the federations differ", ["Key", *titles.values()], rows),
        Text("What they share, apart from the protection that is varied:"),
        Listing("\n".join(f"{key} = {configs[0][key]}" for key in keys if key not in differing)),
    ]


def _setting(value: Any) -> str:
    return units.number(value) if value is None or isinstance(value, float) else str(value)


def _estimate(estimate: Mapping[str, Any]) -> str:
    value, low, high = (round(number, 2) + 0.0 for number in (estimate["value"], *estimate["interval"]))
    return f"{value:.2f} [{low:.2f}, {high:.2f}]"


def _rate(membership: Mapping[str, Any]) -> str:
    if not (rate := membership.get("tpr_at_1_percent")):
        return units.MISSING
    return "{:.1%} [{:.1%}, {:.1%}]".format(rate["value"], *rate["interval"])


def _rate_caption(membership: Mapping[str, Any]) -> str:
    if "tpr_at_1_percent" not in membership:
        return f"{_TPR}: {_NOT_MEASURED}"
    if (rate := membership["tpr_at_1_percent"]) is None:
        return "There are under 100 non-members, too few to resolve 1% false positives."
    return f"{_INTERVALS} The threshold is set on {rate['non_members']:,} non-members."


def _estimates(audit: Audit, attack: str, title: str, observers: Mapping[str, str]) -> Table:
    results = audit["details"][attack]
    rows = [
        [label, *(_estimate(run[key]) for run in results.values()), f"{results['none'][key]['trials']:,}"]
        for key, label in observers.items()
    ]
    columns = ["View", *results, "Trials"]
    return Table(title, columns, rows, numeric=range(1, len(columns)), caption=_INTERVALS)


def _bars(audit: Audit, attack: str, title: str, unit: str, *, chance: float) -> Figure:
    results, traces = audit["details"][attack], []
    for index, (observer, name) in enumerate((("server", _SERVER), ("baseline", _BASELINE))):
        values = np.array([run[observer]["value"] for run in results.values()], dtype=float)
        low, high = np.array([run[observer]["interval"] for run in results.values()], dtype=float).T
        traces.append(
            {
                "type": "bar",
                "name": name,
                "x": [charts.label(protection) for protection in results],
                "y": values,
                "error_y": {"array": high - values, "arrayminus": values - low, "thickness": 1.2},
                "marker": charts.fill(index),
            }
        )
    guessing = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": chance, "y1": chance}
    layout = {"yaxis": charts.axis(unit), "shapes": [guessing | {"line": {"dash": "dot", "width": 1.5}}]}
    return Figure(title, traces, layout, _INTERVALS.replace("Brackets hold", "Whiskers are"), height=320)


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
