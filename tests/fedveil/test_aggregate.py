import numpy as np
import pytest
from scipy.optimize import minimize

import fedveil

pytestmark = pytest.mark.usefixtures("shared_keys")

RULES = ["fedavg", "median", "trimmed-mean", "krum", "multi-krum", "bulyan", "bulyan-trimmed", "rfa"]
RULES += ["arc", "caf"]
random = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("rule", "values", "expected"),
    [
        ("fedavg", [0, 1, 3, 8], 3),
        ("median", [0, 1, 3, 80], 2),
        ("trimmed-mean", [0, 1, 3, 8, 80], 4),
        # With two neighbours the scores are 10, 5, 13, 74 and 11113.
        ("krum", [0, 1, 3, 8, 80], 1),
        ("multi-krum", [0, 1, 3, 8, 80], 3),
        # Repeated Krum picks 3, 7, 1, 12 and 0. The three nearest their median, 3, are 3, 1 and 0.
        ("bulyan", [0, 1, 3, 7, 12, 20, 100], 4 / 3),
        # The five nearest the mean, 20, are kept; without their ends, 7, 12 and 17 are left.
        ("bulyan-trimmed", [0, 1, 3, 7, 12, 17, 20, 100], 12),
        ("rfa", [0, 1, 3, 8, 80], 3),
    ],
)
def test_cases_worked_by_hand(rule, values, expected):
    assert fedveil.aggregate(np.outer(values, [1, -2]), rule=rule) == pytest.approx(
        [expected, -2 * expected], abs=1e-5
    )


def test_rfa_minimises_the_sum_of_distances():
    points = random.normal(size=(9, 3)) + 20 * np.eye(9, 3)
    best = minimize(lambda z: np.linalg.norm(points - z, axis=1).sum(), np.zeros(3), tol=1e-10).x
    assert fedveil.aggregate(points, rule="rfa") == pytest.approx(best, abs=1e-4)


UPDATES = {
    "random": random.normal(size=(8, 50)) * np.array([[1]] * 7 + [[100]]),
    "small": 1e-3 * random.normal(size=(8, 50)),
    "identical": np.tile(random.normal(size=50), (8, 1)),
    "zero": np.zeros((8, 50)),
    "constant": np.outer(np.arange(8), np.ones(50)),
    "two camps": np.repeat(random.normal(size=(2, 50)), [5, 3], axis=0),
}


def both(updates, rule):
    return (fedveil.aggregate(updates, rule=rule, encrypted=flag, min_cohort=1) for flag in (False, True))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("kind", UPDATES)
def test_encrypted_rules_agree_with_plaintext(rule, kind):
    plain, encrypted = both(UPDATES[kind], rule)
    if (rule, kind) == ("rfa", "constant"):
        # Every point between the two middle ones is a geometric median.
        assert 3 < encrypted[0] < 4 and np.ptp(encrypted) < 1e-4
    else:
        assert encrypted == pytest.approx(plain, abs=1e-4)


@pytest.mark.parametrize(
    ("rule", "length"), [*((rule, 3 * 8192 + 1) for rule in RULES), ("multi-krum", 8192)]
)
def test_encrypted_rules_agree_across_many_ciphertexts(rule, length):
    plain, encrypted = both(np.random.default_rng(1).normal(0, 0.1, (8, length)), rule)
    # Where two values nearly tie for Bulyan's last place, encryption's error may choose the other.
    assert np.mean(np.abs(encrypted - plain) >= 1e-4) <= 1e-3 * (rule == "bulyan")


@pytest.mark.parametrize(
    ("rule", "updates"),
    [
        pytest.param("bulyan", random.integers(-3, 4, (7, 4000)), id="integers"),
        pytest.param("bulyan", random.normal(0, 0.05, (7, 4000)).round(2), id="rounded"),
        pytest.param("median", random.normal(0, 0.01, (8, 100)) + 999 * np.eye(8, 1), id="one near the cap"),
        pytest.param("rfa", random.normal(1, 0.02, (8, 50)), id="common offset"),
    ],
)
def test_ties_and_large_norms_do_not_part_the_twins(rule, updates):
    plain, encrypted = both(updates, rule)
    assert np.abs(encrypted - plain).max() < 1e-4


def test_noise_on_the_norm_drops_no_update_that_is_clipped_to_the_cap():
    updates = UPDATES["random"] / np.linalg.norm(UPDATES["random"], axis=1, keepdims=True) * (1 - 1e-9)
    assert fedveil.aggregate(updates, encrypted=True, max_norm=1) == pytest.approx(
        updates.mean(axis=0), abs=1e-4
    )


def test_plaintext_krum_tells_close_updates_apart_under_a_large_offset():
    updates = random.normal(1000, 0.001, (8, 50)) + 0.1 * np.eye(8, 1)
    assert fedveil.aggregate(updates, rule="krum").mean() == pytest.approx(1000, abs=0.01)


@pytest.mark.parametrize(("rule", "encrypted"), [*((rule, False) for rule in RULES), ("bulyan", True)])
def test_a_nan_infinite_or_huge_update_is_dropped_and_harms_no_one(rule, encrypted):
    good = UPDATES["random"]
    mixed = np.insert(good, [0, 3, 3, 8], np.outer([np.nan, np.inf, 1e300, 1e6], np.ones(50)), axis=0)
    with pytest.warns(RuntimeWarning, match=r"rows \[0, 4, 5, 11\]"):
        found = fedveil.aggregate(mixed, rule=rule, encrypted=encrypted)
    assert found == pytest.approx(fedveil.aggregate(good, rule=rule), abs=1e-4)


@pytest.mark.parametrize(
    ("updates", "arguments", "message"),
    [
        (np.ones((10, 2)), {"rule": "bulyan", "tolerate": 2}, "needs at least 11 clients, and there are 10"),
        (np.ones((8, 2)), {"rule": "krum", "encrypted": True}, "min_cohort = 1"),
        (np.ones((8, 2)), {"rule": "fbs"}, "needs a whole federation"),
        (np.ones((8, 2)), {"rule": "medain"}, 'Did you mean "median"'),
        (np.ones(8), {}, r"not of shape \(8,\)"),
        ([[1, 2], [3]], {}, "differ in length"),
        ([[1j]], {}, "real numbers"),
    ],
)
def test_bad_arguments_are_named(updates, arguments, message):
    with pytest.raises(fedveil.InputError, match=message):
        fedveil.aggregate(updates, **arguments)


def test_weights_count_in_full_under_fedavg_and_follow_their_updates_past_a_dropped_one():
    with pytest.warns(RuntimeWarning, match="dropped"):
        step = fedveil.aggregate([[np.nan], [0.0], [1.0], [2.0]], weights=[7, 1, 1, 98])
    assert step == pytest.approx([1.97])


def test_a_robust_rule_caps_a_weight_that_would_outvote_all_others():
    updates = np.append(np.linspace(0, 1, 9), 100)[:, None]
    assert fedveil.aggregate(updates, "rfa", weights=[1] * 9 + [1e9]) < 1.5


@pytest.mark.parametrize("weights", [[1, 2], [1, 0, 1], [1, np.nan, 1], "abc"])
def test_bad_weights_are_named(weights):
    with pytest.raises(fedveil.InputError, match="weights must be"):
        fedveil.aggregate(np.eye(3), weights=weights)
