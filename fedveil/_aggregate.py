"""`fedveil.aggregate`: one rule on bare updates, in the clear or through the whole encrypted protocol."""

import warnings
from contextlib import closing

import numpy as np
from numpy.typing import ArrayLike

from fedveil_bench.bare_round import BareRound
from fedveil_core.arrays import Floats
from fedveil_core.config import build_config
from fedveil_core.errors import InputError
from fedveil_server.aggregation import aggregate_cohort
from fedveil_server.backends.plain import PlainCohort
from fedveil_server.cohort import OpenableCohort
from fedveil_server.rules import Rule, make_rule, require_enough_clients


def aggregate(
    updates: ArrayLike,
    rule: str = "fedavg",
    *,
    tolerate: int = 1,
    encrypted: bool = False,
    min_cohort: float = 2,
    neighbours: int = 7,
    keep: int = 5,
    trim: float = 0.2,
    max_norm: float = 1e4,
) -> Floats:
    """Combine an (n, d) array of updates into (d,), by a rule that needs no model.

    The other arguments are the config keys of the same names. An update that is NaN, infinite or of a norm
    over `max_norm` is dropped with a warning, and the result is that of the others. With `encrypted`, the
    updates pass CKKS encryption, admission and a key holder, all in this process.
    """
    matrix = _as_matrix(updates)
    settings = {"rule": rule, "tolerate": tolerate, "neighbours": neighbours, "keep": keep, "trim": trim}
    config = build_config(
        {
            "clients": len(matrix),
            "aggregation": {**settings, "max_norm": max_norm},
            "encryption": {"scheme": "ckks" if encrypted else "none", "min_cohort": min_cohort, "workers": 0},
        }
    )
    chosen = make_rule(config)
    if chosen.uses_planes or chosen.knows_attackers:
        raise InputError(
            f"{rule} needs a whole federation, not bare updates.\nUse fedveil.run, or a rule such as bulyan."
        )

    with np.errstate(over="ignore", invalid="ignore"):
        sound = np.sqrt(np.einsum("ij,ij->i", matrix, matrix)) <= max_norm
    counted_as = f"there are {sound.sum()} updates"
    if not sound.all():
        dropped = f"NaN, infinite or over max_norm = {max_norm:g}: rows {np.flatnonzero(~sound).tolist()}"
        warnings.warn(f"dropped as {dropped}", RuntimeWarning, stacklevel=2)
        matrix, counted_as = matrix[sound], f"{counted_as} after dropping those that are {dropped}"
    if not len(matrix):
        raise InputError(f"there is nothing to aggregate: {counted_as}.")
    # Updates that were dropped must not stop a rule that has a fallback for the rest.
    enough = len(matrix) >= chosen.min_useful_updates and len(sound) >= chosen.min_clients
    require_enough_clients(chosen, len(sound) if enough else len(matrix), counted_as, config.min_cohort)
    names = config.client_names[: len(matrix)]
    if encrypted:
        with closing(BareRound(config, matrix.shape[1])) as bare:
            return _open(chosen, _admit(bare, matrix))
    return _open(chosen, PlainCohort(names, [1] * len(names), matrix))


def _admit(bare: BareRound, updates: Floats) -> OpenableCohort:
    cohort, drops = bare.admit(updates, [bare.upload(update) for update in updates])
    for name, drop in drops.items():
        warnings.warn(f"dropped {name}: {drop.reason}", RuntimeWarning, stacklevel=3)
    if cohort is None:
        raise InputError("there is nothing to aggregate: no update passed admission.")
    return cohort


def _open(rule: Rule, cohort: OpenableCohort) -> Floats:
    outcome = aggregate_cohort(rule, cohort)
    if outcome.step is None:
        raise InputError(f"nothing was opened: {outcome.kept}.")
    for warning in outcome.decision.warnings:
        warnings.warn(warning, RuntimeWarning, stacklevel=3)
    return outcome.step


def _as_matrix(updates: ArrayLike) -> Floats:
    try:
        matrix = np.asarray(updates)
    except ValueError:
        raise InputError("updates must be an (n, d) array, and these differ in length.") from None
    if matrix.dtype.kind not in "fiub":
        raise InputError(f"updates must be real numbers, not {matrix.dtype}.")
    if matrix.ndim != 2 or not matrix.size:
        raise InputError(
            f"updates must be an (n, d) array with a row for each client, not of shape {matrix.shape}."
        )
    return matrix.astype(np.float64, copy=False)
