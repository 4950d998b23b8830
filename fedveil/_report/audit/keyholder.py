"""The sections on what the key holder could learn."""

from fedveil._report.audit import estimates
from fedveil._report.audit.estimates import NOT_MEASURED, TPR, Audit, interval, rate
from fedveil._report.page import Block, Table, Text


def planes(audit: Audit) -> list[Block]:
    rows = [
        [
            name,
            f"{view['numbers_per_client_and_round']:,}",
            interval(view["membership"]),
            rate(view["membership"]),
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
            ["planes.disclosure", "Plane numbers seen per client and round", "AUC", TPR],
            rows,
            caption=estimates.rate_caption(audit["keyholder"]["rows"]["membership"]),
        ),
    ]


def statistic(audit: Audit) -> list[Block]:
    if "statistic" not in audit:
        return [Text(f"What the key holder sees of a statistic: {NOT_MEASURED}", "aside")]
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
        *estimates.study_tables(audit["statistic"], "Rule", titles, views),
    ]
