"""Encrypt, send, sum and open large updates, beside TenSEAL's vector API.

Each side encrypts, serialises and loads every update, adds them, masks the sum and has it decrypted. Ours
also sends in chunks with a digest, checks the form and weights the updates. Admission, which the peer lacks,
is reported apart.
"""

from functools import partial
from typing import Any

import numpy as np

from fedveil_bench.speed.bare import our_round
from fedveil_bench.speed.measuring import checked_error, fastest_of_each, timed
from fedveil_bench.speed.tenseal_peer import Peer, Setting
from fedveil_core.arrays import Floats
from fedveil_crypto.ckks.parameters import Parameters

_PEERS = {
    "tenseal": Setting(Parameters(4096, (60, 20), 28), mask=2.0**30),
    "tenseal_narrow_masks": Setting(Parameters(4096, (32, 20), 28), mask=4.0),
}
"""The first has wide masks, which hide well. The second has the shortest prime that is as accurate."""


def measure(clients: int = 8, parameters: int = 1_000_000, turns: int = 3) -> dict[str, Any]:
    """`ratio` is against the faster peer, and `upload_ratio` against the smaller."""
    updates = np.random.default_rng(0).normal(0, 0.01, (clients, parameters))
    ours, *peers = fastest_of_each(
        partial(_ours, updates), *(partial(_peer, updates, each) for each in _PEERS.values()), turns=turns
    )
    fastest = min(peer["seconds"] for peer in peers)
    return {
        "ratio": fastest / ours["seconds"],
        "ratio_with_admission": fastest / (ours["seconds"] + ours["admission_seconds"]),
        "upload_ratio": min(peer["upload_bytes"] for peer in peers) / ours["upload_bytes"],
        "fedveil": ours,
        **dict(zip(_PEERS, peers, strict=True)),
    }


def _ours(updates: Floats) -> dict[str, Any]:
    steps = our_round(updates, "fedavg", 0)
    return {"seconds": steps["upload_seconds"] + steps["opening_seconds"], **steps}


def _peer(updates: Floats, setting: Setting) -> dict[str, Any]:
    peer = Peer(setting)
    uploads, uploading = timed(lambda: [peer.upload(update) for update in updates])
    found, opening = timed(lambda: peer.mean(uploads))
    return {
        "seconds": uploading + opening,
        "upload_bytes": sum(map(len, uploads[0])),
        "error": checked_error("TenSEAL", found[: updates.shape[1]], updates.mean(axis=0), 1e-4),
    }
