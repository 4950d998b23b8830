"""What the terms allow follows from the config alone, whatever a server has checked."""

from dataclasses import replace

import numpy as np
import pytest

from fedveil_core.config import Needs
from fedveil_core.config.advice import changed
from fedveil_core.errors import FedveilError
from fedveil_core.statistics import Statistic
from fedveil_crypto.protocol.noise import shuffle_weights
from fedveil_crypto.protocol.terms import Terms
from support.by_hand import SIZE, Parties, some_updates

NOISY = {"dp.mechanism": "update", "dp.sigma": 5.0, "dp.noise_at": "keyholder"}


def test_the_terms_differ_wherever_the_noise_does():
    config = Parties(NOISY | {"dp.mechanism": "dp-sgd", "training.steps": 1}, needs=Needs()).config
    terms, other = (
        Terms.of(each, Needs(), SIZE, SIZE)
        for each in (config, changed(config, {"data.validation": "synthetic"}))
    )
    assert "data.validation" in terms.mismatch(other.text, "them", "us")


def test_no_update_drops_out_of_a_shuffle_beside_a_huge_one():
    assert shuffle_weights(np.array([1e6, 4e-4, 0])).tolist() == [2**30, 1, 0]


def test_zero_updates_give_no_cover_in_a_shuffle():
    parties = Parties({"encryption.keyholders": 2, "aggregation.rule": "median"})
    cohort = parties.cohort(some_updates() * np.array([[1], [1], [0]]))
    with pytest.raises(FedveilError, match="min_cohort"):
        cohort.open_statistic(np.arange(3), Statistic("median"))


@pytest.mark.parametrize("depth", [99, 100])
def test_unknown_fields_in_one_header_do_not_spoil_the_round(depth):
    parties = Parties(needs=Needs())
    uploads = dict(parties.send(some_updates()))
    nested = uploads["client-1"].update + b"\x7b" * depth + b"\x7c" * depth
    cohort, drops = parties.admit(
        (uploads | {"client-1": replace(uploads["client-1"], update=nested)}).items()
    )
    assert len(cohort) == 3 and not drops
