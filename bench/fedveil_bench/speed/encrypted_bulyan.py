"""Encrypted Bulyan's pairwise distances, beside TenSEAL's vector API.

Each side starts from the serialised uploads, and ends with the opened distances. Ours also checks the form
of the uploads. Admission and Bulyan's blinded coordinate-wise step, which the peer lacks, are reported apart.
"""

from functools import partial
from typing import Any

import numpy as np

from fedveil_bench.speed.bare import our_round
from fedveil_bench.speed.measuring import checked_error, fastest_of_each, timed
from fedveil_bench.speed.tenseal_peer import Peer, Setting
from fedveil_core.arrays import Floats
from fedveil_core.planes.axes import squared_distances
from fedveil_crypto.ckks.parameters import Parameters

_PEERS = {
    "tenseal": Setting(Parameters(4096, (45, 45, 19), 34), mask=2.0**21),
    "tenseal_narrow_masks": Setting(Parameters(4096, (60, 20), 29), mask=4.0),
}
"""The first has our accuracy and masks as wide as ours. The second gives up both for a single prime."""


def measure(clients: int = 11, parameters: int = 100_000, turns: int = 3) -> dict[str, Any]:
    """`ratio` is against the faster peer, and `upload_ratio` against the smaller."""
    updates = np.random.default_rng(0).normal(0, 0.01, (clients, parameters))
    ours, *peers = fastest_of_each(
        partial(_ours, updates), *(partial(_peer, updates, each) for each in _PEERS.values()), turns=turns
    )
    fastest = min(peer["seconds"] for peer in peers)
    return {
        "ratio": fastest / ours["seconds"],
        "ratio_with_admission": fastest / (ours["seconds"] + ours["admission_seconds"]),
        "distances_ratio": fastest / ours["distance_seconds"],
        "upload_ratio": min(peer["upload_bytes"] for peer in peers) / ours["upload_bytes"],
        "fedveil": ours,
        **dict(zip(_PEERS, peers, strict=True)),
    }


def _ours(updates: Floats) -> dict[str, Any]:
    steps = our_round(updates, "bulyan", (len(updates) - 3) // 4)
    return {"seconds": steps["distance_seconds"], **steps}


def _peer(updates: Floats, setting: Setting) -> dict[str, Any]:
    peer = Peer(setting)
    uploads = [peer.upload(update) for update in updates]
    found, seconds = timed(lambda: peer.squared_distances(uploads))
    expected = squared_distances(updates)[np.triu_indices(len(updates), 1)]
    return {
        "seconds": seconds,
        "upload_bytes": sum(map(len, uploads[0])),
        "distance_error": checked_error("TenSEAL", found, expected, 1e-3),
    }
