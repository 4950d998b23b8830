import numpy as np
import pytest

from fedveil_crypto.randomness import SecureRandom


def test_secure_draws_differ_unless_keyed_and_have_the_stated_law():
    assert (SecureRandom().uniform(8) != SecureRandom().uniform(8)).all()
    assert (SecureRandom(b"k").uniform(8) == SecureRandom(b"k").uniform(8)).all()
    normal = SecureRandom(b"k").normal(200_000)
    assert (normal.mean(), normal.var(), (normal**4).mean()) == pytest.approx((0, 1, 3), abs=0.08)


def test_secure_integers_are_uniform_also_where_draws_are_rejected():
    assert np.bincount(SecureRandom(b"k").residues(5, 50_000).astype(int)) / 1e4 == pytest.approx(
        [1] * 5, abs=0.04
    )
    assert set(SecureRandom(b"k").integers(4, 100)) == {-2, -1, 0, 1}
