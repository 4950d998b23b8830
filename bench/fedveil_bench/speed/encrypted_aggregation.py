"""The encrypted sum and Bulyan's encrypted distances, beside TenSEAL's vector API.

Admission, which the peer lacks, is reported apart, and so is Bulyan's blinded coordinate-wise step.
"""

from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from fedveil_bench.bare_round import BareRound
from fedveil_bench.speed.measuring import checked_error, fastest_of_each, profiling_seal, ratios, timed
from fedveil_bench.speed.tenseal_peer import Peer
from fedveil_core.arrays import Floats
from fedveil_core.config import build_config
from fedveil_core.planes.reduction import squared_distances
from fedveil_crypto.ckks.parameters import Parameters
from fedveil_server.aggregation import aggregate_cohort
from fedveil_server.backends.plain import PlainCohort
from fedveil_server.rules import make_rule

_SUM_PEERS = {
    "tenseal": partial(Peer, Parameters(4096, (60, 20), 28), mask=2.0**30),
    "tenseal_narrow_masks": partial(Peer, Parameters(4096, (32, 20), 28), mask=4.0),
}
"""The first has wide masks, which hide well. The second has the shortest prime that is as accurate."""
_DISTANCE_PEERS = {
    "tenseal": partial(Peer, Parameters(4096, (45, 45, 19), 34), mask=2.0**21),
    "tenseal_narrow_masks": partial(Peer, Parameters(4096, (60, 20), 29), mask=4.0),
}
"""The first has our accuracy and masks as wide as ours. The second gives up both for a single prime."""


def measure_sum(clients: int = 8, parameters: int = 1_000_000, turns: int = 3) -> dict[str, Any]:
    """Each side encrypts, serialises and loads every update, adds them, masks the sum and has it decrypted.

    Ours also sends in chunks with a digest, checks the form and weights the updates.
    """
    updates = np.random.default_rng(0).normal(0, 0.01, (clients, parameters))

    def theirs(peer: Peer) -> dict[str, Any]:
        uploads, uploading = timed(lambda: [peer.upload(update) for update in updates])
        found, opening = timed(peer.mean, uploads)
        error = checked_error("TenSEAL", found[:parameters], updates.mean(axis=0), 1e-4)
        return {"seconds": uploading + opening, "upload_bytes": sum(map(len, uploads[0])), "error": error}

    ours = partial(timed_round, updates, "fedavg", 0, ["upload_seconds", "opening_seconds"])
    return _compare(ours, theirs, _SUM_PEERS, turns)


def measure_bulyan(clients: int = 11, parameters: int = 100_000, turns: int = 3) -> dict[str, Any]:
    """Each side goes from the serialised uploads to the opened distances. Ours also checks their form."""
    updates = np.random.default_rng(0).normal(0, 0.01, (clients, parameters))
    expected = squared_distances(updates)[np.triu_indices(clients, 1)]

    def theirs(peer: Peer) -> dict[str, Any]:
        uploads = [peer.upload(update) for update in updates]
        found, seconds = timed(peer.squared_distances, uploads)
        error = checked_error("TenSEAL", found, expected, 1e-3)
        return {"seconds": seconds, "upload_bytes": sum(map(len, uploads[0])), "distance_error": error}

    ours = partial(timed_round, updates, "bulyan", (clients - 3) // 4, ["distance_seconds"])
    result = _compare(ours, theirs, _DISTANCE_PEERS, turns)
    return {"ratio": result["ratio"], "distances_ratio": result["ratio"], **result}


def timed_round(updates: Floats, rule: str, tolerate: int, counted: Iterable[str]) -> dict[str, Any]:
    """Our side: all parties' CPU seconds by step, and as `seconds` the sum of the `counted` steps.

    Opening includes all of the key holder's part. The results are checked against the plaintext twin.
    """
    aggregation = {"rule": rule, "tolerate": tolerate}
    config = build_config({"clients": len(updates), "aggregation": aggregation, "encryption.workers": 0})
    steps: dict[str, float] = {}
    with closing(BareRound(config, updates.shape[1])) as bare:
        uploads, steps["upload_seconds"] = timed(lambda: [bare.upload(update) for update in updates])
        (cohort, drops), steps["admission_seconds"] = timed(bare.admit, updates, uploads)
        assert cohort is not None and not drops
        with profiling_seal() as profile:
            steps["distance_seconds"] = timed(cohort.squared_distances)[1] if rule == "bulyan" else 0.0
            outcome, steps["opening_seconds"] = timed(lambda: aggregate_cohort(make_rule(config), cohort))
    plain = PlainCohort(config.client_names, [1] * len(updates), updates)
    twin = aggregate_cohort(make_rule(config), plain)
    assert outcome.step is not None and twin.step is not None
    errors = {"error": checked_error("fedveil", outcome.step, twin.step, 1e-4)}
    if rule == "bulyan":
        found, expected = cohort.squared_distances(), plain.squared_distances()
        errors["distance_error"] = checked_error("a distance", found, expected, 1e-3)
    seconds = sum(steps[name] for name in counted)
    return {"seconds": seconds, **steps, "upload_bytes": uploads[0].ByteSize(), **errors, **profile}


def _compare(
    ours: Callable[[], Any], theirs: Callable[[Peer], Any], makers: dict[str, partial[Peer]], turns: int
) -> dict[str, Any]:
    own, *peers = fastest_of_each(ours, *(partial(theirs, make()) for make in makers.values()), turns=turns)
    compared = ratios(own, peers, ratio_with_admission=own["seconds"] + own["admission_seconds"])
    return {**compared, "fedveil": own, **dict(zip(makers, peers, strict=True))}
