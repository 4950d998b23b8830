"""Encrypt a 32→32→2 quadratic predictor and evaluate it on 256 rows, beside TenSEAL's vector API.

Each side encrypts and serialises the model, loads and evaluates it, and masks and serialises the outputs.
Ours also checks the upload's form and takes its real part. Nobody's time includes making keys, preparing the
rows, admission or decrypting.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fedveil_bench.speed.measuring import checked_error, fastest_of_each, profiling_seal, ratios, timed
from fedveil_bench.speed.tenseal_peer import Peer
from fedveil_bench.speed.tenseal_predictor import MASK, PARAMETERS, PackedPredictor, Problem
from fedveil_core.planes.readouts import Readout
from fedveil_crypto.circuits.evaluator import Evaluator, EvaluatorSetup
from fedveil_crypto.ckks.packing import Layout
from fedveil_crypto.ckks.parameters import ROWS, KeyPlan
from fedveil_crypto.ckks.scheme import Ckks
from fedveil_crypto.keyholder.decryptor import Decryptor
from fedveil_crypto.protocol.admission import encrypt_update
from fedveil_crypto.protocol.masking import unpair

_PLAN = KeyPlan(ROWS, "rows", 32)
_TOLERANCE = 1e-4
_PACKINGS = {"tenseal_by_2": (2, 1), "tenseal_by_4": (4, 1), "tenseal_by_8": (8, 4), "tenseal_by_16": (16, 4)}
"""Columns in a ciphertext, from the fastest packings to the first whose upload is no larger than ours."""


def measure(
    rows: int = 256, inputs: int = 32, hidden: int = 32, classes: int = 2, turns: int = 7
) -> dict[str, Any]:
    """`ratio` is against the fastest packing, and `upload_ratio` against the smallest."""
    problem = Problem(rows, inputs, hidden, classes)
    decryptor, peer = Decryptor(_PLAN), Peer(PARAMETERS, MASK)
    peer.context.generate_galois_keys()
    ours, ten_classes, *peers = fastest_of_each(
        _ours(problem, decryptor),
        _ours(Problem(rows, inputs, hidden, 10), decryptor),
        *(partial(_peer, problem, PackedPredictor(peer, problem, *each)) for each in _PACKINGS.values()),
        turns=turns,
    )
    compared = ratios(ours, peers, first_call_ratio=ours["first_call_seconds"])
    sides = {"fedveil": ours, "fedveil_10_classes": ten_classes, **dict(zip(_PACKINGS, peers, strict=True))}
    return {**compared, **sides}


def _ours(problem: Problem, decryptor: Decryptor) -> Callable[[], dict[str, Any]]:
    (rows, inputs), (classes, hidden) = problem.x.shape, problem.w2.shape
    plan, layout = _PLAN, Layout.quadratic(_PLAN, inputs, hidden, classes, generator=False)
    client = Ckks(plan.parameters, decryptor.public_keys)
    server = Evaluator(EvaluatorSetup(plan, decryptor.public_keys, layout, {"predictor": problem.x}))
    model = np.concatenate([part.ravel() for part in (problem.w1, problem.b1, problem.w2, problem.b2)])
    readouts = [Readout("predictor", np.tile(unit, (rows, 1)), np.zeros(rows)) for unit in np.eye(classes)]

    def evaluate() -> tuple[list[bytes], list[bytes]]:
        upload = encrypt_update(client, layout, model / 2)
        return upload, server.plane_rows(upload, model / 2, readouts)

    # The first call also encodes the diagonals, which a run does once for all clients and rounds.
    first_call = timed(evaluate)[1]

    def turn() -> dict[str, Any]:
        with profiling_seal() as profile:
            (upload, masked), seconds = timed(evaluate)
        slots = np.array([decryptor.decrypt(content) for content in masked])
        sums = slots.reshape(math.ceil(classes / 2), -1, plan.width).sum(axis=2)
        logits = unpair(sums[:, :rows], classes).T
        return {
            "seconds": seconds,
            "first_call_seconds": first_call,
            "upload_bytes": sum(map(len, upload)),
            "error": checked_error("fedveil", logits, problem.logits, _TOLERANCE),
            **profile,
        }

    return turn


def _peer(problem: Problem, predictor: PackedPredictor) -> dict[str, Any]:
    upload, encrypting = timed(predictor.upload)
    outputs, evaluating = timed(predictor.evaluate, upload)
    error = checked_error("TenSEAL", predictor.logits(outputs), problem.logits, _TOLERANCE)
    return {"seconds": encrypting + evaluating, "upload_bytes": sum(map(len, upload)), "error": error}
