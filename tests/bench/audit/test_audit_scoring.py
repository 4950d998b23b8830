import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score, roc_curve

from fedveil_bench.audit.scoring import area_under_curve, cosine, mean_score, true_positive_rate


def test_auc_equals_scikit_learns_also_with_ties():
    random = np.random.default_rng(100)
    members, others = random.integers(1, 9, 70).astype(float), random.integers(0, 7, 50).astype(float)
    expected = roc_auc_score([1] * 70 + [0] * 50, np.concatenate([members, others]))
    assert area_under_curve([(members, others)])["value"] == pytest.approx(expected, abs=1e-4)


def test_rows_are_ranked_only_against_their_own_clients():
    low, high = (np.array([2.0, 3]), np.array([0.0, 1])), (np.array([12.0, 13]), np.array([10.0, 11]))
    assert area_under_curve([low, high])["value"] == 1


def test_the_interval_of_an_auc_covers_chance_in_95_percent_of_blind_attacks():
    scores = np.random.default_rng(101).normal(size=(400, 3, 2, 40))
    intervals = [area_under_curve(groups)["interval"] for groups in scores]
    assert np.mean([low <= 0.5 <= high for low, high in intervals]) == pytest.approx(0.95, abs=0.03)


def test_the_true_positive_rate_of_a_case_worked_by_hand():
    # Two of the non-members 1 to 200 may be accused, so the threshold is 198. A tie with it does not count.
    rate = true_positive_rate([(np.array([0, 198, 198.5, 199, 500]), np.arange(1.0, 201))])
    assert (rate["value"], rate["trials"], rate["non_members"]) == (0.6, 5, 200)


@pytest.mark.parametrize("count", [100, 299, 700])
def test_the_true_positive_rate_is_read_off_scikit_learns_roc_curve_also_with_ties(count):
    random = np.random.default_rng(count)
    members, others = random.normal(2, 1, 300).round(1), random.normal(0, 1, count).round(1)
    false, true, _ = roc_curve([1] * 300 + [0] * count, np.append(members, others), drop_intermediate=False)
    assert true_positive_rate([(members, others)])["value"] == pytest.approx(
        true[false <= 0.01].max(), abs=1e-4
    )


def test_under_100_non_members_cannot_resolve_1_percent():
    assert true_positive_rate([(np.ones(500), np.zeros(99))]) is None
    assert true_positive_rate([(np.ones(5), np.zeros(50))] * 2)["value"] == 1


def test_clients_whose_scores_differ_in_scale_share_one_threshold():
    members, others = np.arange(200.0, 260), np.arange(60.0)
    assert true_positive_rate([(members, others), (1e3 * members + 1e6, 1e3 * others + 1e6)])["value"] == 1


def test_the_interval_of_a_true_positive_rate_covers_that_of_two_gaussians():
    exact, scores = norm.sf(norm.isf(0.01) - 2), np.random.default_rng(102).normal(size=(20, 2, 600))
    intervals = [true_positive_rate([(members + 2, others)])["interval"] for members, others in scores]
    assert np.mean([low <= exact <= high for low, high in intervals]) >= 0.95
    assert np.median(np.diff(intervals)) < 0.4


def test_the_interval_of_a_mean_is_students():
    # s = 0.1, and t = 4.303 at two degrees of freedom.
    estimate = mean_score([0.1, 0.2, 0.3])
    assert estimate["interval"] == pytest.approx([0.2 - 0.2484, 0.2 + 0.2484], abs=1e-4)


def test_one_trial_leaves_the_whole_range_open():
    assert mean_score([0.9])["interval"] == [-1, 1]


def test_a_guess_without_direction_scores_zero():
    assert cosine(np.zeros(3), np.ones(3)) == 0
