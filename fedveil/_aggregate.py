"""`fedveil.aggregate`: one rule on bare updates, in the clear or through the whole encrypted protocol."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedveil._layers import Layers, as_array, is_layered
from fedveil_bench.bare_round import BareRound
from fedveil_core.arrays import Floats
from fedveil_core.config import Config, build_config
from fedveil_core.config.advice import changed, refuse_conflicts
from fedveil_core.errors import InputError, as_input_error
from fedveil_core.statistics import Statistic
from fedveil_server.aggregation import Outcome, aggregate_cohort
from fedveil_server.backends.plain import PlainCohort
from fedveil_server.cohort import OpenableCohort, capped_samples
from fedveil_server.rules import Rule, make_rule, require_enough_clients
from fedveil_server.rules.classic import FedAvg
from fedveil_server.rules.fltrust import FlTrust


def aggregate(
    updates: ArrayLike | Sequence[Sequence[Any] | Mapping[Any, Any]],
    rule: str = "fedavg",
    *,
    weights: ArrayLike | None = None,
    tolerate: int = 1,
    encrypted: bool = False,
    min_cohort: float | None = None,
    neighbours: int = 7,
    keep: int = 5,
    trim: float = 0.2,
    max_norm: float = 1e4,
) -> Any:
    """Combine the clients' updates into one, by a rule that needs no model.

    An (n, d) array gives a float64 array of shape (d,). A list that has, for each client, a state dict, a
    list of arrays or tensors, or Flower's `ArrayRecord` gives an answer with the first client's types,
    dtypes, shapes and key order. The rule takes all floating-point layers as one vector. Layers of whole
    numbers beside them, such as `num_batches_tracked`, have no say in that, and are combined in the clear
    and rounded.

    `weights` are the clients' sample counts. `fedavg` takes them as they are, and a robust rule that weighs
    by rows caps them at four times the median.

    The other arguments are the config keys of the same names. An update that is NaN, infinite or of a norm
    over `max_norm` is dropped with a warning, and the result is that of the others. With `encrypted`, the
    updates pass CKKS encryption, admission and a key holder, all in this process.
    """
    layers = Layers.of(updates) if is_layered(updates) else None
    matrix = _as_matrix(updates) if layers is None else layers.matrix
    samples = _as_samples(weights, len(matrix))
    settings = {"rule": rule, "tolerate": tolerate, "neighbours": neighbours, "keep": keep, "trim": trim}
    config = build_config(
        {
            "clients": len(matrix),
            "aggregation": {**settings, "max_norm": max_norm},
            "encryption": {"scheme": "ckks" if encrypted else "none", "min_cohort": min_cohort, "workers": 0},
        }
    )
    chosen = make_rule(config)
    if chosen.uses_planes or chosen.knows_attackers or isinstance(chosen, FlTrust):
        raise InputError(
            f"{rule} needs a whole federation, not bare updates.\nUse fedveil.run, or a rule such as bulyan."
        )

    if layers is not None:
        layers.set_constants_aside(max_norm)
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
    counted = changed(config, {"clients": len(sound) if enough else len(matrix)})

    def check(tried: Config) -> None:
        require_enough_clients(make_rule(tried), tried, counted_as)

    refuse_conflicts(counted, check, _as_argument)
    names = config.client_names[: len(matrix)]
    with ExitStack() as stack:
        if encrypted:
            any_size = changed(config, {"encryption.allow_small_model": True})
            cohort = _admit(stack.enter_context(closing(BareRound(any_size, matrix.shape[1]))), matrix)
        else:
            cohort = PlainCohort(names, [1] * len(names), matrix)
        admitted = np.flatnonzero(sound)[np.isin(names, cohort.names)]
        averages = isinstance(chosen, FedAvg)
        cohort.samples = samples[admitted] if averages else capped_samples(samples[admitted])
        outcome = _open(chosen, cohort)
    if layers is None:
        return outcome.step
    assert outcome.step is not None
    members, statistic = admitted[outcome.weights > 0], outcome.decision.statistic
    if averages:
        return layers.restore(outcome.step, members, partial(np.average, axis=0, weights=samples[members]))
    # A robust rule has not seen the counters, so one client could ruin their mean.
    statistic = statistic if statistic and statistic.fits(len(members)) else Statistic("median")
    return layers.restore(outcome.step, members, statistic)


def _as_samples(weights: ArrayLike | None, count: int) -> Floats:
    with as_input_error("weights must be numbers"):
        samples = np.ones(count) if weights is None else np.asarray(weights, dtype=float)
    if samples.shape != (count,) or not (np.isfinite(samples) & (samples > 0)).all():
        raise InputError(f"weights must be {count} finite numbers above zero, one for each update.")
    return samples


def _as_argument(key: str, value: Any) -> str:
    return f"{value} updates" if key == "clients" else f"{key.rpartition('.')[2]} = {value}"


def _admit(bare: BareRound, updates: Floats) -> OpenableCohort:
    bare.begin(1)
    cohort, drops = bare.admit(dict(zip(bare.names, map(bare.upload, bare.names, updates), strict=False)))
    for name, drop in drops.items():
        warnings.warn(f"dropped {name}: {drop.reason}", RuntimeWarning, stacklevel=3)
    if cohort is None:
        raise InputError("there is nothing to aggregate: no update passed admission.")
    return cohort


def _open(rule: Rule, cohort: OpenableCohort) -> Outcome:
    outcome = aggregate_cohort(rule, cohort)
    if outcome.step is None:
        raise InputError(f"nothing was opened: {outcome.kept}.")
    for warning in outcome.decision.warnings:
        warnings.warn(warning, RuntimeWarning, stacklevel=3)
    return outcome


def _as_matrix(updates: Any) -> Floats:
    if isinstance(updates, Mapping):
        raise InputError("updates must be a list with an entry for each client. Give list(updates.values()).")
    try:
        listed = isinstance(updates, list | tuple)
        matrix = np.asarray([as_array(update) for update in updates]) if listed else as_array(updates)
    except ValueError:
        raise InputError(
            "updates must be an (n, d) array, and these differ in length.\n"
            "For layers, give each client's as a list of arrays or tensors, or as a dict."
        ) from None
    except (TypeError, RuntimeError) as error:
        raise InputError(f"updates must be real numbers in an ordinary array or tensor: {error}") from None
    if matrix.dtype.kind not in "fiub":
        hint = " For a model, give model.state_dict() or list(model.parameters())."
        raise InputError(f"updates must be real numbers, not {matrix.dtype}.{hint * matrix.dtype.hasobject}")
    if matrix.ndim != 2 or not matrix.size:
        raise InputError(
            f"updates must be an (n, d) array with a row for each client, not of shape {matrix.shape}."
        )
    return matrix.astype(np.float64, copy=False)
