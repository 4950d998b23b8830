"""`Cohort.inner_products` against NumPy's matrix product."""

import math
from contextlib import closing

import numpy as np
import pytest

import fedveil
from fedveil_bench.admission.forgeries import add_garbage, fraction
from fedveil_bench.bare_round import BareRound
from fedveil_core.config import build_config
from fedveil_crypto.circuits.inner_products import ProductCircuit
from fedveil_crypto.ckks.packing import Layout
from fedveil_crypto.ckks.parameters import ONE_PRODUCT, KeyPlan
from fedveil_crypto.protocol.admission import LARGEST_NORM, encrypt_update
from fedveil_server.backends.plain import PlainCohort
from fedveil_server.guards.bounds import ImpossibleResult
from support.harness import shared_ckks, shared_decryptor

pytestmark = pytest.mark.usefixtures("shared_keys")


def admitted(updates, rule="Undeclared", tamper=None):
    settings = {"clients": len(updates), "aggregation.rule": f"support.rules:{rule}", "encryption.workers": 0}
    with closing(BareRound(build_config(settings), updates.shape[1])) as bare:
        uploads = [bare.upload(update) for update in updates]
        if tamper:
            uploads[0].ciphertexts[0] = tamper(bare.ckks, uploads[0].ciphertexts[0])
        cohort, drops = bare.admit(updates, uploads)
    assert not drops
    return cohort


@pytest.mark.parametrize(
    ("rule", "clients", "size"),
    [("Undeclared", 5, 3), ("Undeclared", 2, 2 * 8192 + 5), ("WithPlanes", 2, 99)],
)
def test_products_match_for_vectors_of_any_length_and_with_zero_chunks(rule, clients, size):
    random = np.random.default_rng(0)
    updates = random.normal(size=(clients, size)) * np.logspace(-2, 1, clients)[:, None]
    lengths = np.array([1, 1e-200, 0, 0, 0, 1e200, 1])[:, None]
    units = random.normal(size=(7, size))
    units[6, :-1] = 0
    units /= np.linalg.norm(units, axis=1, keepdims=True)
    for cohort in admitted(updates, rule), PlainCohort(["a"] * clients, [1] * clients, updates):
        products = cohort.inner_products(units * lengths)
        assert (np.abs(products - updates @ (units * lengths).T) <= 1.5e-5 * lengths.T).all()


def test_garbage_that_admission_misses_does_not_reach_a_product(even_factors):
    def halves(ckks, content):
        return add_garbage(ckks, content, fraction(ckks, np.arange(8192) % 2, 2), 0)

    products = admitted(np.array([[3.0, 4.0], [1.0, 0.0]]), tamper=halves).inner_products([[1, 1]])
    assert products == pytest.approx(np.array([[7], [1]]), abs=1e-4)


@pytest.mark.parametrize("count", [1, 2, 5, 16, 19])
def test_merged_products_travel_as_one_polynomial_and_a_coefficient_each(count):
    plan, layout, random = (
        KeyPlan(ONE_PRODUCT, merged=16),
        Layout.flat(4096, 8200),
        np.random.default_rng(count),
    )
    ckks, vectors = shared_ckks(plan), random.normal(size=(count, 8200)) / 100
    # The longest update that can be admitted, along the first vector: the largest product that there is.
    vectors[0] /= np.linalg.norm(vectors[0])
    update = -LARGEST_NORM * vectors[0]
    upload, circuit = encrypt_update(ckks, layout, update), ProductCircuit(ckks, plan.merged)
    parts, again = circuit.products(layout, [upload, upload], vectors)
    assert sum(len(bytes(part)) for part in parts) == 8 * (count + 8192 * math.ceil(count / 16))
    opened = [shared_decryptor(plan).decrypt_shortened(bytes(part), len(part.leading)) for part in parts]
    assert np.concatenate(opened) == pytest.approx(vectors @ update, abs=1e-4)
    assert (parts[0].second != again[0].second).all()


def test_the_key_holder_keeps_the_declared_quota_whatever_the_server_allows():
    cohort = admitted(np.eye(2), "Projecting")
    cohort.inner_products(np.ones((2, 2)))
    with pytest.raises(fedveil.FedveilError, match="quota for inner-products"):
        cohort.inner_products(np.ones((2, 2)))


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        (np.ones(2), r"shape \(count, 2\), and was given \(2,\)"),
        (np.ones((1, 3)), r"was given \(1, 3\)"),
        ([[np.nan, 1]], "NaN"),
        (np.ones((4, 2)), "has 3 left(?s:.*)uses_inner_products"),
    ],
)
def test_bad_vectors_are_refused_by_their_fault(vectors, message):
    cohort = PlainCohort(["a", "b"], [1, 1], np.eye(2))
    cohort.allow_inner_products(3)
    with pytest.raises(fedveil.FedveilError, match=message):
        cohort.inner_products(vectors)
    assert cohort.inner_products(np.ones((0, 2))).shape == (2, 0)


def test_a_product_over_the_admitted_norm_is_not_used():
    cohort = PlainCohort(["a", "b"], [1, 1], np.eye(2))
    cohort.norms = np.array([1, 0.9])
    with pytest.raises(ImpossibleResult, match="of b came out larger"):
        cohort.inner_products(np.eye(2))
