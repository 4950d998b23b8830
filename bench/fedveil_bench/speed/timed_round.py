"""Our side of the benchmarks of encrypted aggregation: one timed round, checked against plaintext."""

from contextlib import closing
from typing import Any

from fedveil_bench.bare_round import BareRound
from fedveil_bench.speed.measuring import checked_error, timed
from fedveil_bench.speed.seal_profile import profiling_seal
from fedveil_core.arrays import Floats
from fedveil_core.config import build_config
from fedveil_server.aggregation import aggregate_cohort
from fedveil_server.backends.plain import PlainCohort
from fedveil_server.rules import make_rule


def timed_round(updates: Floats, rule: str, tolerate: int) -> dict[str, Any]:
    """CPU seconds of all parties by step. Aggregating includes all of the key holder's part, and opening."""
    aggregation = {"rule": rule, "tolerate": tolerate}
    config = build_config({"clients": len(updates), "aggregation": aggregation, "encryption.workers": 0})
    with closing(BareRound(config, updates.shape[1])) as bare:
        uploads, uploading = timed(lambda: [bare.upload(update) for update in updates])
        (cohort, drops), admitting = timed(lambda: bare.admit(updates, uploads))
        assert cohort is not None and not drops
        with profiling_seal() as profile:
            distances = timed(cohort.squared_distances)[1] if rule == "bulyan" else 0.0
            outcome, opening = timed(lambda: aggregate_cohort(make_rule(config), cohort))
    plain = PlainCohort(config.client_names, [1] * len(updates), updates)
    twin = aggregate_cohort(make_rule(config), plain)
    assert outcome.step is not None and twin.step is not None
    errors = {"error": checked_error("fedveil", outcome.step, twin.step, 1e-4)}
    if rule == "bulyan":
        errors["distance_error"] = checked_error(
            "a distance", cohort.squared_distances(), plain.squared_distances(), 1e-3
        )
    return {
        "upload_seconds": uploading,
        "admission_seconds": admitting,
        "distance_seconds": distances,
        "opening_seconds": opening,
        "upload_bytes": uploads[0].ByteSize(),
        **errors,
        **profile,
    }
