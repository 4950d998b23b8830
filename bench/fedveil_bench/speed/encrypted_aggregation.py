"""The encrypted sum and Bulyan's encrypted distances, beside TenSEAL's vector API.

Admission, which the peer lacks, is reported apart, and so is Bulyan's blinded coordinate-wise step.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fedveil_bench.speed.measuring import checked_error, fastest_of_each, ratios, timed
from fedveil_bench.speed.tenseal_peer import Peer, Setting
from fedveil_bench.speed.timed_round import timed_round
from fedveil_core.planes.reduction import squared_distances
from fedveil_crypto.ckks.parameters import Parameters

_SUM_PEERS = {
    "tenseal": Setting(Parameters(4096, (60, 20), 28), mask=2.0**30),
    "tenseal_narrow_masks": Setting(Parameters(4096, (32, 20), 28), mask=4.0),
}
"""The first has wide masks, which hide well. The second has the shortest prime that is as accurate."""
_DISTANCE_PEERS = {
    "tenseal": Setting(Parameters(4096, (45, 45, 19), 34), mask=2.0**21),
    "tenseal_narrow_masks": Setting(Parameters(4096, (60, 20), 29), mask=4.0),
}
"""The first has our accuracy and masks as wide as ours. The second gives up both for a single prime."""


def measure_sum(clients: int = 8, parameters: int = 1_000_000, turns: int = 3) -> dict[str, Any]:
    """Each side encrypts, serialises and loads every update, adds them, masks the sum and has it decrypted.

    Ours also sends in chunks with a digest, checks the form and weights the updates.
    """
    updates = np.random.default_rng(0).normal(0, 0.01, (clients, parameters))

    def ours() -> dict[str, Any]:
        steps = timed_round(updates, "fedavg", 0)
        return {"seconds": steps["upload_seconds"] + steps["opening_seconds"], **steps}

    def theirs(peer: Peer) -> dict[str, Any]:
        uploads, uploading = timed(lambda: [peer.upload(update) for update in updates])
        found, opening = timed(lambda: peer.mean(uploads))
        error = checked_error("TenSEAL", found[:parameters], updates.mean(axis=0), 1e-4)
        return {"seconds": uploading + opening, "upload_bytes": sum(map(len, uploads[0])), "error": error}

    return _compare(ours, theirs, _SUM_PEERS, turns)


def measure_bulyan(clients: int = 11, parameters: int = 100_000, turns: int = 3) -> dict[str, Any]:
    """Each side goes from the serialised uploads to the opened distances. Ours also checks their form."""
    updates = np.random.default_rng(0).normal(0, 0.01, (clients, parameters))
    expected = squared_distances(updates)[np.triu_indices(clients, 1)]

    def ours() -> dict[str, Any]:
        steps = timed_round(updates, "bulyan", (clients - 3) // 4)
        return {"seconds": steps["distance_seconds"], **steps}

    def theirs(peer: Peer) -> dict[str, Any]:
        uploads = [peer.upload(update) for update in updates]
        found, seconds = timed(lambda: peer.squared_distances(uploads))
        error = checked_error("TenSEAL", found, expected, 1e-3)
        return {"seconds": seconds, "upload_bytes": sum(map(len, uploads[0])), "distance_error": error}

    result = _compare(ours, theirs, _DISTANCE_PEERS, turns)
    return {"ratio": result["ratio"], "distances_ratio": result["ratio"], **result}


def _compare(
    ours: Callable[[], Any], theirs: Callable[[Peer], Any], settings: dict[str, Setting], turns: int
) -> dict[str, Any]:
    own, *peers = fastest_of_each(ours, *(partial(theirs, Peer(s)) for s in settings.values()), turns=turns)
    compared = ratios(own, peers, ratio_with_admission=own["seconds"] + own["admission_seconds"])
    return {**compared, "fedveil": own, **dict(zip(settings, peers, strict=True))}
