from types import SimpleNamespace

import numpy as np
import pytest

from fedveil_core.config import build_config
from fedveil_server.backends.plain import PlainCohort
from fedveil_server.cosines import cosines
from fedveil_server.round_context import RoundContext
from fedveil_server.rules import needs_of
from support.harness import Trial

TRAINED = 60
UNITS = np.eye(TRAINED)


def median_cosines(updates, pairs, round_number=1, secret=0, gradient=None):
    server = SimpleNamespace(buffer_place=slice(TRAINED, TRAINED))
    context = RoundContext(np.zeros(updates.shape[1]), server, round=round_number, secret=secret)
    cohort = PlainCohort(list("abcde"), [1] * 5, updates, context)
    if gradient is not None:
        cohort.observed = SimpleNamespace(gradient=gradient, along=updates @ gradient)
    return np.median(cosines(cohort, pairs=pairs)[~np.eye(5, dtype=bool)].reshape(5, 4), axis=1)


def test_pairs_give_the_cosines_and_sketches_approach_them_over_the_rounds():
    # Four updates share half of their squared length, and the fifth is that shared part reversed.
    updates = UNITS[0] + UNITS[1:6]
    updates[4] = -7 * UNITS[0]
    true = [0.5] * 4 + [-np.sqrt(0.5)]
    assert median_cosines(updates, True) == pytest.approx(true, abs=1e-4)
    sketched = np.mean([median_cosines(updates, False, number) for number in range(300)], axis=0)
    assert sketched == pytest.approx(true, abs=0.12)


@pytest.mark.parametrize("pairs", [True, False])
def test_pleasing_the_validation_rows_buys_no_agreement_and_zero_agrees_with_nobody(pairs):
    updates = 5 * UNITS[0] + np.outer([1, 1, 1, 1, -1], UNITS[1])
    assert median_cosines(updates, pairs, gradient=UNITS[0]) == pytest.approx([1, 1, 1, 1, -1], abs=1e-3)
    updates[4] = 0
    assert median_cosines(updates, pairs, gradient=UNITS[0])[4] == pytest.approx(0, abs=1e-6)


def test_the_directions_change_with_the_secret_and_the_round():
    draws = [(1, 0), (1, 0), (2, 0), (1, 2**200)]
    found = [tuple(median_cosines(UNITS[:5] + 0.1, False, *each)) for each in draws]
    assert found[0] == found[1] and len(set(found)) == 3


@pytest.mark.parametrize(
    ("settings", "distances", "products"),
    [
        ({}, True, 1),
        ({"planes.evaluation": "exact"}, True, 1),
        ({"encryption.keyholders": 2}, True, 1),
        ({"clients": 33}, True, 1),
        ({"clients": 34}, False, 9),
        ({"encryption.verify": True}, False, 9),
        ({"dp": {"mechanism": "update", "epsilon": 8.0, "noise_at": "keyholder"}}, False, 0),
    ],
    ids=str,
)
def test_shields_ask_for_pairs_or_a_sketch_and_for_neither_under_noise(settings, distances, products):
    needs = needs_of(build_config(settings))
    assert (needs.distances, needs.inner_products) == (distances, products)


@pytest.mark.parametrize("verify", [False, True])
def test_an_attacker_who_knows_the_validation_rows_is_sidelined_by_agreement(tmp_path, verify):
    settings = {
        "aggregation.rule": "fbs",
        "encryption.verify": verify,
        "data": {"name": "digits", "components": 16, "partition": "iid"},
        "attack.kind": "validation-aware",
        "clients": 6,
        "model.generator": False,
        "rounds": 4,
    }
    *honest, attacker = Trial(tmp_path, settings).run().records[-1]["clients"].values()
    assert attacker["scores"]["reputation"] > 0
    assert attacker["weight"] == 0 and "oppose the other clients" in attacker["reason"]
    assert [entry["scores"]["trust"] for entry in honest] == [1] * 5
