"""What a log of rounds warns of, in the words of the summary, the report and a server's own log."""

from collections import Counter
from collections.abc import Sequence

from fedveil._report.turns import Record


def recurring(records: Sequence[Record]) -> list[str]:
    """The rounds' commonest warnings."""
    counts = Counter(warning for record in records for warning in record["warnings"])
    return [f"{warning} ({count} of {len(records)} rounds)" for warning, count in counts.most_common(5)]


def without_noise(records: Sequence[Record]) -> str | None:
    """For a run under DP, names the honest clients that gave an update and no ε."""
    names = {
        name
        for record in records
        for name, entry in record["clients"].items()
        if entry["status"] == "ok" and entry.get("epsilon") is None and not entry["attacker"]
    }
    warning = f"{', '.join(sorted(names))} reported no ε, and so trained without differential privacy"
    return warning if names else None


def why_kept(record: Record) -> list[str]:
    """One remark if the round kept the model, and none otherwise."""
    return [f"the model was kept, as {record['kept']}"] if record["kept"] else []


def problems(record: Record) -> list[str]:
    """What went wrong in one round."""
    found = why_kept(record) + record["warnings"]
    return found + [
        f"{name}, {entry['status']}: {entry['reason']}"
        for name, entry in record["clients"].items()
        if entry["status"] not in ("ok", "not-sampled", "removed")
    ]
