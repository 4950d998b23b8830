"""Whatever one client sends or withholds, every rule goes on training."""

import numpy as np
import pytest

import fedveil
from fedveil._run.display import _round_line
from fedveil_core.config import build_config
from fedveil_core.config.schema import RULES
from fedveil_server.aggregation import aggregate_cohort
from fedveil_server.backends.plain import PlainCohort
from fedveil_server.round_context import RoundContext
from fedveil_server.rules import make_rule
from fedveil_server.rules.classic import FedAvg
from support.harness import Recorder, Trial

SMALLEST = {
    "bulyan": 7,
    "bulyan-trimmed": 8,
    "krum": 5,
    "multi-krum": 5,
    "trimmed-mean": 4,
    "arc": 5,
    "caf": 5,
}
"""The fewest clients that a rule accepts and that leave one to spare. Others take one more than the floor."""

LAST_UPDATE = {
    "silent or dropped": lambda honest: None,
    "zero": lambda honest: 0 * honest[0],
    "tiny": lambda honest: 1e-3 * honest[0],
    "huge": lambda honest: 9e3 * honest[0] / np.linalg.norm(honest[0]),
    "duplicate": lambda honest: honest[0],
    "central": lambda honest: honest.mean(axis=0),
}


def rule_named(name, clients, min_cohort=None, **settings):
    encryption = {"min_cohort": min_cohort} if min_cohort else {"scheme": "none"}
    aggregation = {"rule": name, **settings}
    return make_rule(build_config({"clients": clients, "aggregation": aggregation, "encryption": encryption}))


def cohort_of(updates, rows=None, context=None, min_cohort=None):
    """With `min_cohort`, the plaintext twin of an encrypted cohort."""
    names = [f"client-{number + 1}" for number in range(len(updates))]
    cohort = PlainCohort(names, rows or [1] * len(names), np.array(updates, dtype=float), context)
    cohort.min_cohort = min_cohort or 1
    return cohort


@pytest.fixture(scope="module")
def first_round(tmp_path_factory):
    """Seven clients' real updates, and by rule, the model and validation rows that they belong to."""
    recorder = Recorder()
    settings = {"clients": 7, "encryption.scheme": "none", "data.partition": "iid", "model.hidden": 4}
    server = Trial(tmp_path_factory.mktemp("stalls"), settings, recorder).run().parties.server
    context = server.context_for(server.initial_model, 1)
    contexts = dict.fromkeys(RULES, context) | {"fbs-paper": RoundContext(context.model, context.validation)}
    return np.array(list(recorder.updates.values())), contexts


@pytest.mark.parametrize("floor", [None, 2, 3])
@pytest.mark.parametrize("name", RULES)
def test_no_update_and_no_row_count_of_one_client_stalls_a_rule(first_round, name, floor):
    updates, context = first_round[0], first_round[1][name]
    clients, min_cohort = SMALLEST.get(name, (floor or 2) + 1), floor and (1 if name == "krum" else floor)
    # Under DP noise, updates are nearly orthogonal, and all are nearer to zero than to one another.
    noise = np.random.default_rng(0).normal(0, 2 * updates.std(), updates.shape)
    for honest in (updates[: clients - 1], (updates + noise)[: clients - 1]):
        shortest = np.linalg.norm(honest, axis=1).min()
        for kind, make in LAST_UPDATE.items():
            for claimed in (1, 10**6):
                sent = [*honest] if make(honest) is None else [*honest, make(honest)]
                rows = [*range(100, 99 + clients), claimed][: len(sent)]
                cohort = cohort_of(sent, rows, context, min_cohort)
                outcome = aggregate_cohort(rule_named(name, clients, min_cohort), cohort)
                assert outcome.kept is None, (kind, claimed)
                length = np.linalg.norm(outcome.step) / outcome.notes.get("size", 1) / shortest
                assert length > 0.15, (kind, claimed)
                # These three do not claim to withstand a huge update.
                assert length < 4 or name in ("fedavg", "oracle", "fbs-paper"), (kind, claimed)


@pytest.mark.parametrize("trust", [1, 0.2, 0.05, 1e-3])
@pytest.mark.parametrize(
    "rows", [[100] * 3, [1000, 1000, 10], [1000, 10, 10], [900, 900, 900, 20, 5]], ids=str
)
def test_one_client_cannot_stall_a_sum_that_uneven_sites_could_open_alone(rows, trust):
    class Trusting(FedAvg):
        def decide(self, cohort):
            return fedveil.Decision(cohort.samples * [*np.ones(len(rows)), trust])

    for norm in [0, *np.logspace(-4, 3.5, 16)]:
        for claimed in (1, 30, 400, 10**6):
            cohort = cohort_of(np.diag([*np.ones(len(rows)), norm]), [*rows, claimed], min_cohort=3)
            outcome = aggregate_cohort(Trusting(build_config()), cohort)
            assert outcome.kept is None, (norm, claimed)
            assert outcome.step[:-1].sum() > 0.2, (norm, claimed)
            assert outcome.weights[-1] or len(rows) in outcome.decision.reasons


@pytest.mark.parametrize("keep", [2, 3])
def test_a_zero_update_takes_no_place_that_min_cohort_needs(keep):
    updates = [np.zeros(50), *np.random.default_rng(0).normal(size=(8, 50))]
    rule = rule_named("bulyan-trimmed", 9, keep, keep=keep)
    outcome = aggregate_cohort(rule, cohort_of(updates, min_cohort=keep))
    assert outcome.kept is None and outcome.weights[0] == 0


def misbehaving(tmp_path, name, factor, claimed=None, **settings):
    trial = Trial(tmp_path, {"clients": SMALLEST.get(name, 4), "aggregation.rule": name, **settings})
    client = trial.clients["client-1"]
    honest = client.trainer.update
    client.trainer.update = lambda model, number: factor * honest(model, number)
    client.samples = claimed or client.samples
    return trial.run()


@pytest.mark.parametrize(
    ("name", "fallback", "asked"),
    [
        ("bulyan", "trimmed-mean of the 5 most central updates", {"distances", "statistic"}),
        ("multi-krum", "multi-krum with one more neighbour", {"distances", "aggregate"}),
    ],
)
def test_a_nan_brings_in_a_fallback_that_is_logged_and_opens_nothing_new(
    tmp_path, shared_keys, name, fallback, asked
):
    plain, encrypted = (
        misbehaving(tmp_path, name, np.nan, **{"encryption.scheme": scheme}) for scheme in ("none", "ckks")
    )
    assert np.abs(plain.model - plain.parties.server.initial_model).max() > 1e-2
    assert encrypted.model == pytest.approx(plain.model, abs=1e-4)
    (record,) = encrypted.records
    assert record["fallback"] == fallback
    assert fallback in _round_line(record, encrypted.config)
    assert {entry["kind"] for entry in encrypted.disclosures} == {"admission", *asked}
    # A full cohort would show the key holder five clients' values, of 4,096 slots each.
    assert max(entry["numbers"]["keyholder"] for entry in encrypted.disclosures) <= 5 * 4096


@pytest.mark.parametrize(("name", "min_cohort"), [("rfa", None), ("krum", 1)])
def test_a_zero_update_with_inflated_rows_stalls_no_encrypted_round(tmp_path, shared_keys, name, min_cohort):
    trial = misbehaving(tmp_path, name, 0, 10**6, **{"encryption.min_cohort": min_cohort})
    norms = [entry["norm"] for entry in trial.records[0]["clients"].values()]
    assert np.linalg.norm(trial.model - trial.parties.server.initial_model) > 0.15 * min(norms[1:])


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        # By four neighbours, 100 is the least central. The others without their ends are 1, 3 and 7.
        ("bulyan", [0, 1, 3, 7, 12, 100], 11 / 3),
        ("bulyan", [1, 3, 8, 100], 11 / 2),
        ("bulyan-trimmed", [0, 1, 3, 7, 12, 50, 100], 11 / 3),
        # With two neighbours the scores are 10, 5, 13 and 18820.
        ("krum", [1, 2, 4, 100], 2),
        ("multi-krum", [1, 2, 4, 100], 7 / 3),
        ("multi-krum", [1, 2, 100], 3 / 2),
    ],
)
def test_fallbacks_worked_by_hand(name, values, expected):
    updates = np.array([*values, *[np.nan] * (SMALLEST[name] - len(values))])[:, None]
    with pytest.warns(RuntimeWarning) as caught:
        assert fedveil.aggregate(updates, name) == pytest.approx([expected])
    assert "stood in" in str(caught[-1].message)


@pytest.mark.parametrize(
    ("name", "settings"),
    [*((name, {}) for name in SMALLEST), ("bulyan-trimmed", {"keep": 2, "neighbours": 12})],
)
@pytest.mark.parametrize("f", [1, 2, 3])
def test_every_cohort_from_2f_plus_1_withstands_f_colluders(name, settings, f):
    random, rule = np.random.default_rng(f), rule_named(name, 20, tolerate=f, **settings)
    for size in range(2 * f + 1, rule.min_clients):
        # The colluders agree exactly, and come first, which wins ties.
        updates = [*np.full((f, 5), 1000), *random.normal(3, 1, (size - f, 5))]
        assert aggregate_cohort(rule, cohort_of(updates)).step == pytest.approx([3] * 5, abs=4)
    assert rule.min_useful_updates == 2 * f + 1


@pytest.mark.parametrize("min_cohort", [None, 1.5, 4])
@pytest.mark.parametrize("name", RULES)
def test_min_useful_updates_is_the_smallest_cohort_that_changes_the_model(first_round, name, min_cohort):
    updates, context = first_round[0], first_round[1][name]
    outcomes = (
        aggregate_cohort(
            rule_named(name, 7, min_cohort), cohort_of(updates[:size], None, context, min_cohort)
        )
        for size in range(1, 8)
    )
    fewest = next((size + 1 for size, outcome in enumerate(outcomes) if outcome.step is not None), 8)
    assert rule_named(name, 7, min_cohort).min_useful_updates == fewest


def test_a_users_rule_needs_its_min_clients_and_gets_no_fallback():
    class Picky(fedveil.Rule):
        min_clients = 4

        def decide(self, cohort):
            return fedveil.Decision(cohort.samples)

    rule = Picky(build_config())
    assert rule.min_useful_updates == 4
    assert "needs 4 updates" in aggregate_cohort(rule, cohort_of(np.eye(3))).kept


def test_rfa_passes_over_honest_short_updates_without_handing_attackers_the_majority():
    updates = [[0, 0], [0, 1e-3], [1, 0], [-5e3, 5e3], [-5e3, -5e3]]
    assert np.linalg.norm(aggregate_cohort(rule_named("rfa", 5), cohort_of(updates)).step) < 4


def test_rfa_keeps_the_rows_of_a_large_client_with_an_ordinary_update():
    outcome = aggregate_cohort(rule_named("rfa", 3), cohort_of(np.eye(3), [30, 10, 10]))
    assert outcome.step == pytest.approx([1, 0, 0], abs=1e-4)
