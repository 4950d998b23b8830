"""Class statistics, their votes and the rows drawn from them, against closed forms."""

import numpy as np
import pytest
from scipy.fft import dctn

from fedveil_client.classification.attacks.statistics import false_statistics
from fedveil_core.classification.synthetic.moments import ClassStatistics, Space
from fedveil_core.classification.synthetic.votes import NORM, Ballot
from fedveil_core.config.schema import AttackConfig
from fedveil_core.data.cosines import low_frequencies
from fedveil_core.data.rows import Rows
from fedveil_core.voting import middle_votes
from fedveil_crypto.randomness import SecureRandom

SPACE = Space((2,), 3)
BALLOT = Ballot(SPACE)
ROUNDING = 1 / 128


def holding(*means):
    """None stands for a class that the client lacks."""
    values = np.array([[mean or 0.0] * 2 for mean in means])
    return ClassStatistics(np.array([mean is not None for mean in means]), values, np.array([1.0, 0, 1]))


def combined(clients, key=b"votes"):
    votes = np.array([BALLOT.cast(each, SecureRandom(key + bytes([at]))) for at, each in enumerate(clients)])
    return BALLOT.count(middle_votes(len(clients), 2)(votes.reshape(2 * len(clients), -1)))


def test_the_statistics_are_the_class_means_and_the_pooled_covariance():
    random, y = np.random.default_rng(0), np.repeat([0, 1, 2], [30, 20, 2])
    x = random.normal(size=(52, 2)) + y[:, None]
    found = SPACE.statistics(SPACE.sums(Rows(x, y)))
    pooled = sum((np.sum(y == c) - 1) * np.cov(x[y == c].T) for c in range(3)) / (52 - 3)
    assert found.held.tolist() == [True, True, False]
    np.testing.assert_allclose(found.means[:2], [x[y == c].mean(axis=0) for c in (0, 1)])
    np.testing.assert_allclose(found.covariance, pooled[SPACE.pairs])


@pytest.mark.parametrize("shape", [(3,), (200,), (3, 16, 16)])
def test_no_row_moves_the_clipped_sums_by_more_than_one(shape):
    space, random = Space(shape, 2), np.random.default_rng(0)
    one_hot = np.eye(np.prod(shape))[0].reshape(shape)
    rows = [1e9 * one_hot, random.normal(size=shape), np.full(shape, np.inf), np.full(shape, np.nan)]
    norms = [np.linalg.norm(space.sums(Rows(row[None], np.array([1])), clipped=True)) for row in rows]
    assert 0.8 < max(norms) <= 1 + 1e-12


def test_drawn_rows_have_the_statistics_and_no_class_that_is_left_out():
    wanted = ClassStatistics(
        np.array([True, False, True]), np.arange(6.0).reshape(3, 2), np.array([2, -1, 1.0])
    )
    space = Space((2,), 3, centre=100, scale=10)
    found = space.statistics(space.sums(space.draw(wanted, 20_000, np.random.default_rng(0))))
    assert found.held.tolist() == [True, False, True]
    np.testing.assert_allclose(found.means[::2], wanted.means[::2], atol=0.05)
    np.testing.assert_allclose(found.covariance, wanted.covariance, atol=0.06)


def test_low_frequencies_are_those_of_the_cosine_transform():
    image = np.random.default_rng(0).normal(size=(3, 12, 10))
    basis, _ = low_frequencies(image.shape, 80)
    np.testing.assert_allclose(
        basis @ image.ravel(), dctn(image, norm="ortho")[:, :5, :5].ravel(), atol=1e-12
    )


def test_clients_who_lack_a_class_do_not_drag_its_mean():
    holders = [holding(1.0, mean, None) for mean in (4.0, 5.0, 5.0, 90.0)]
    found = combined(holders + [holding(1.0, None, None)] * 9)
    assert found.held.tolist() == [True, True, False]
    np.testing.assert_allclose(found.means[:2], [[1, 1], [5, 5]], rtol=ROUNDING)


def test_two_liars_cannot_move_a_mean_beyond_four_honest_holders():
    honest = [holding(mean, -mean, None) for mean in (1.0, 2.0, 3.0, 4.0)] + [holding(None, None, 1.0)] * 4
    lie = false_statistics(holding(2.0, -2.0, 0.5), AttackConfig(kind="statistics"))
    assert np.abs(lie.means).min() > 100
    found = combined([*honest, lie, lie])
    assert found.held.all()
    assert ((found.means[0] >= 1) & (found.means[0] <= 4) & (np.abs(found.means[1] + 2.5) <= 1.5)).all()
    np.testing.assert_allclose(found.covariance, [1, 0, 1], rtol=ROUNDING)


@pytest.mark.parametrize(("holders", "held"), [(4, True), (3, False)])
def test_two_attackers_can_push_out_only_a_class_of_under_four_honest_holders(holders, held):
    clients = [holding(1.0, 1.0, 2.0)] * holders + [holding(1.0, 1.0, None)] * (8 - holders)
    votes = [BALLOT.cast(each, SecureRandom(bytes([at]))) for at, each in enumerate(clients)]
    votes += [np.full(BALLOT.size, 1000.0)] * 2
    found = BALLOT.count(middle_votes(10, 2)(np.array(votes).reshape(20, -1)))
    assert found.held.tolist() == [True, True, held]


def test_the_mean_of_two_holders_does_not_identify_their_fractions():
    released = [
        combined([holding(1.0, first, None), holding(1.0, second, None)]).means[1, 0]
        for first, second in [(7 / 23, 19 / 41), (10 / 33, 13 / 28), (17 / 56, 25 / 54)]
    ]
    assert len(set(released)) == 1


def test_a_lone_holders_mean_is_left_out_and_covered():
    clients = [holding(1.0, 1.0, 2.0)] + [holding(1.0, 1.0, None)] * 7
    found = [combined(clients, bytes([key])) for key in range(30)]
    assert not any(each.held[2] for each in found)
    assert np.mean([each.means[2] > 0 for each in found]) == pytest.approx(0.5, abs=0.2)


def test_neither_the_norm_nor_a_projection_shows_which_classes_a_client_holds():
    direction = np.random.default_rng(0).normal(size=BALLOT.size)
    for statistics in (holding(1.0, 1.0, 1.0), holding(1.0, None, None)):
        uploads = np.array([BALLOT.cast(statistics, SecureRandom(bytes([key]))) for key in range(200)])
        np.testing.assert_allclose(np.linalg.norm(uploads, axis=1), NORM)
        projections = uploads @ direction / (NORM * np.sqrt(np.mean(direction**2)))
        assert abs(projections.mean()) < 0.25 and 0.8 < projections.std() < 1.2
