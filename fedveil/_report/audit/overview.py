"""An audit's headline figures, and the settings of its federations."""

from collections.abc import Iterator

from fedveil._report import charts, units
from fedveil._report.audit.attacks import VIEWS, Audit
from fedveil._report.page import Beside, Block, Choice, Figure, Listing, Table, Text

_FEDERATIONS = {
    "many_rounds": "Membership and updates",
    "single_record": "Reconstruction",
    "keyholder": "Key holder",
    "rule_inputs": "Plane numbers and distances",
    "statistic": "Statistic",
}


def subtitle(audit: Audit) -> str:
    config, privacy = audit["settings"]["many_rounds"], audit["privacy"]
    return (
        f"{config['data.name']}, {units.count(config['clients'], 'client')}, "
        f"{units.count(config['rounds'], 'round')}, {config['aggregation.rule']}, seed {config['seed']}; "
        f"DP-SGD at ε = {privacy['epsilon']:.3g} and δ = {privacy['delta']:g}"
    )


def blocks(audit: Audit) -> Iterator[Block]:
    yield Text(
        "A failed attack is no proof of privacy. Each figure is what one attack achieved, and a better "
        "attack may achieve more. Only differential privacy bounds all attacks, and DP-SGD only in what "
        "they learn about one row.",
        "warning",
    )
    if audit["format"] == 1:
        yield Text(
            "This audit is of an earlier protocol, whose keys served many uploads, and it lacks the studies "
            "that were added since. Run it again for the protocol of one-time keys.",
            "warning",
        )
    yield from (Text(f"Warning: {warning}", "warning") for warning in audit["warnings"])
    yield Text(
        "Each attack uses only what one party received. Higher means more leakage, and brackets hold 95% "
        "intervals. Encryption cannot hide what the global models alone give away."
    )
    bars = [
        _bars(audit, "reconstruction", "Reconstruction of a record", "cosine", chance=0),
        _bars(audit, "membership", "Membership", "AUC", chance=0.5),
        _bars(audit, "update_estimation", "Estimation of a client's update", "cosine", chance=0),
    ]
    yield Beside(bars)
    rows = [[name, units.percent(value)] for name, value in audit["test_accuracy"].items()]
    caption = "The audit holds out up to half of each client's rows, as non-members."
    yield Table("What each protection costs", ["Protection", "Test accuracy"], rows, caption)


def settings(audit: Audit) -> Iterator[Block]:
    """Each study's config, with both protections."""
    options = {}
    for name, title in _FEDERATIONS.items():
        if config := audit["settings"].get(name):
            keys = {"noise σ₀": units.number(audit["privacy"]["sigma"][name]), **config}
            options[title] = [Listing("\n".join(f"{key} = {value}" for key, value in keys.items()))]
    yield Choice("Federation", options)


def _bars(audit: Audit, attack: str, title: str, unit: str, *, chance: float) -> Figure:
    results, traces = audit["details"][attack], []
    for index, (view, name) in enumerate(VIEWS.items()):
        values, intervals = ([run[view][key] for run in results.values()] for key in ("value", "interval"))
        bars = {"type": "bar", "name": name, "x": list(map(charts.label, results)), "y": values}
        traces.append(bars | {"error_y": charts.whiskers(values, intervals), "marker": charts.fill(index)})
    layout = {"yaxis": charts.axis(unit), "shapes": [charts.horizontal_line(chance)]}
    return Figure(title, traces, layout, "Guessing scores the dotted line.", height=320)
