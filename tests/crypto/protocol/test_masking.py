"""What the key holder sees when it decrypts every slot."""

import numpy as np
import pytest
from scipy.stats import kstest
from tenseal import sealapi

from fedveil_crypto.circuits.aggregates import AggregateCircuit
from fedveil_crypto.circuits.distances import squared_distances
from fedveil_crypto.ckks import wire
from fedveil_crypto.ckks.packing import Layout
from fedveil_crypto.ckks.parameters import ONE_PRODUCT, KeyPlan
from fedveil_crypto.protocol import masking
from fedveil_crypto.randomness import SecureRandom
from support.harness import edit_residues, shared_ckks, shared_decryptor

CKKS, DECRYPTOR = shared_ckks(KeyPlan(ONE_PRODUCT)), shared_decryptor(KeyPlan(ONE_PRODUCT))
VALUES = np.random.default_rng(0).normal(size=CKKS.slots)


def hidden(slots):
    return np.median(np.abs(slots)) > 1e5


def test_a_sealed_total_shows_its_sum_and_no_slot():
    seen = DECRYPTOR.decrypt(masking.mask_total(CKKS, CKKS.encrypt(VALUES + 1j * VALUES, 1)))
    assert seen.real.sum() == pytest.approx(VALUES.sum(), abs=1e-4)
    assert hidden(seen.real) and hidden(seen.imag)
    assert abs(seen.imag.sum() - VALUES.sum()) > 1


def test_sealed_rows_show_their_sums_and_neither_partial_sums_nor_unused_blocks():
    seen = DECRYPTOR.decrypt(masking.mask_rows(CKKS, CKKS.encrypt(VALUES, 1), 32, 10)).reshape(-1, 32)
    assert seen.real[:10].sum(axis=1) == pytest.approx(VALUES.reshape(-1, 32)[:10].sum(axis=1), abs=1e-5)
    assert hidden(seen.real[:10, :31].sum(axis=1)) and hidden(seen.real[10:].sum(axis=1))
    assert hidden(seen.imag.sum(axis=1))


def test_a_sealed_block_total_shows_the_first_slots_sum_alone():
    seen = DECRYPTOR.decrypt(masking.mask_block_total(CKKS, CKKS.encrypt(VALUES, 1), 32)).real.reshape(-1, 32)
    assert seen[:, 0].sum() == pytest.approx(VALUES[::32].sum(), abs=1e-4)
    assert hidden(seen[:, 0]) and hidden(seen[:, 1:].sum(axis=0))


def coefficients(content):
    """The plaintext polynomial as the key holder can compute it: exact integers modulo two primes."""
    residues = np.frombuffer(DECRYPTOR.decrypt_residues(content), "<u8")
    # SEAL undoes the NTT only for a ciphertext, so the plaintext goes in as both of its polynomials.
    carrier = CKKS.load(
        wire.checked_ciphertext(content, CKKS.form(1, None))[: -2 * residues.nbytes] + 2 * residues.tobytes(),
        1,
        None,
    )
    sealapi.Evaluator(CKKS.seal).transform_from_ntt_inplace(carrier)
    body = wire.unwrapped(wire.to_bytes(carrier), 3 * residues.nbytes, "ciphertext")
    low, high = np.frombuffer(body[-residues.nbytes :], "<u8").reshape(2, -1).astype(object)
    p, q = CKKS.primes[:2]
    return (low + (high - low) * pow(p, -1, q) % q * p + p * q // 2) % (p * q) - p * q // 2


def bare_bits(integers, width):
    """The numbers of low bits that are not uniform. Bare ones are those of the noise, and so near zero."""
    near_zero = {
        bits: np.mean((integers + 2**bits // 4) % 2**bits < 2**bits // 2) for bits in range(2, width)
    }
    return [bits for bits, share in near_zero.items() if abs(share - 0.5) > 0.04]


ZERO = CKKS.encrypt(0.0, 1, 2.0**50)


@pytest.mark.parametrize("bound", [masking.MASK, 2.0**34, 2.0**58])
def test_a_bounded_mask_leaves_no_low_bits_bare(monkeypatch, bound):
    width = int(np.log2(bound * ZERO.scale)) - 8
    assert bare_bits(coefficients(masking.mask_total(CKKS, ZERO, bound)), width) == []
    monkeypatch.setattr(masking, "_cover_low_bits", lambda ckks, masked, mask: masked)
    assert bare_bits(coefficients(masking.mask_total(CKKS, ZERO, bound)), width) != []


def test_a_uniform_mask_covers_every_bit_of_the_modulus_and_comes_off_exactly():
    ciphertext = CKKS.encrypt(VALUES, 1)
    masked, mask = masking.mask_uniformly(CKKS, ciphertext)
    integers, modulus = coefficients(masked), CKKS.primes[0] * CKKS.primes[1]
    assert bare_bits(integers, 105) == []
    assert kstest(integers.astype(float) / modulus + 0.5, "uniform").pvalue > 1e-9
    unmasked = mask.remove(CKKS, DECRYPTOR.decrypt_residues(masked))
    assert unmasked == pytest.approx(VALUES, abs=1e-9)
    with pytest.raises(wire.Malformed, match="wrong length"):
        mask.remove(CKKS, b"short")


def test_an_integer_polynomial_is_encoded_exactly():
    integers = np.random.default_rng(0).integers(-(2**43), 2**43, 8192)
    moved = CKKS.add_plain(ZERO, CKKS.encode_integers(integers, 1, ZERO.scale))
    assert (coefficients(wire.to_bytes(moved)) - coefficients(wire.to_bytes(ZERO)) == integers).all()


def test_sealing_re_randomises_the_second_polynomial():
    ciphertext, seconds = CKKS.encrypt(VALUES), []
    for content in (wire.to_bytes(ciphertext), masking.mask_total(CKKS, ciphertext)):
        edit_residues(CKKS, content, lambda residues: seconds.append(residues[1].copy()))
    assert not (seconds[0] == seconds[1]).any()


def opened(masked, paired):
    slots = np.array([DECRYPTOR.decrypt(content) for content in masked])
    return slots.view(float) if paired else slots.real


def circuit(paired):
    return AggregateCircuit(CKKS, Layout.flat(CKKS.slots, CKKS.slots * (1 + paired)))


@pytest.mark.parametrize("paired", [False, True])
def test_a_weighted_sum_is_blinded_afresh_each_time(paired):
    chunk, values = wire.to_bytes(CKKS.encrypt(VALUES + 1j * VALUES)), np.repeat(VALUES, 1 + paired)
    varying = np.linspace(0, 1, len(values))
    results = [circuit(paired).blinded_sum([(chunk, 0.5), (chunk, varying), (chunk, 0.0)]) for _ in range(2)]
    first, second = (opened(masked, paired)[0] for masked, _ in results)
    assert hidden(first) and hidden(first - second) and hidden(DECRYPTOR.decrypt(results[0][0][0]).imag)
    assert results[0][1].undo(first) == pytest.approx((0.5 + varying) * values, abs=1e-5)


@pytest.mark.parametrize("paired", [False, True])
def test_a_masked_sum_agrees_with_its_twin_and_has_a_fresh_mask_each_time(paired):
    chunk, values = wire.to_bytes(CKKS.encrypt(VALUES + paired * 1j * VALUES)), np.repeat(VALUES, 1 + paired)
    varying = np.linspace(0, 1, len(values))
    (masked, mask), (again, _) = (
        circuit(paired).masked_sum([(chunk, 0.5), (chunk, varying)]) for _ in range(2)
    )
    assert hidden(DECRYPTOR.decrypt(masked) - DECRYPTOR.decrypt(again))
    slots = mask.remove(CKKS, DECRYPTOR.decrypt_residues(masked))
    assert (slots.view(float) if paired else slots.real) == pytest.approx((0.5 + varying) * values, abs=1e-8)


@pytest.mark.parametrize("paired", [False, True])
def test_each_coordinate_has_its_own_permutation_sign_stretch_and_shift(paired):
    chunks = [wire.to_bytes(CKKS.encrypt(np.full(CKKS.slots, v + 1j * v))) for v in (0, 1, 3)]
    masked, blinding = circuit(paired).shuffled(chunks, 2)
    seen = opened(masked, paired)
    true = blinding.undo(seen).round(3)
    assert (np.sort(true, axis=0) == [[0], [1], [3]]).all()
    assert np.unique(true, axis=1, return_counts=True)[1] / true.shape[1] == pytest.approx(
        [1 / 6] * 6, abs=0.05
    )
    assert np.mean(true[0, ::2] == true[0, 1::2]) == pytest.approx(1 / 3, abs=0.07)
    assert np.mean(blinding.stretch > 0) == pytest.approx(0.5, abs=0.06)
    assert np.abs(blinding.stretch).max() > 30 * np.abs(blinding.stretch).min()
    assert hidden(np.diff(seen[0]))


@pytest.mark.parametrize("paired", [False, True])
def test_the_distance_between_the_very_same_ciphertexts_is_zero(paired):
    upload, other = ([wire.to_bytes(CKKS.encrypt(v + paired * 1j * v))] for v in (VALUES, VALUES + 0.5))
    masked = squared_distances(
        CKKS,
        *Layout.flat(CKKS.slots, CKKS.slots * (1 + paired)).spans(1),
        {0: upload, 1: upload, 2: other},
        [(0, 1), (0, 2)],
        np.full(3, 100.0),
    )
    assert opened(masked, False).sum(axis=1) == pytest.approx([0, CKKS.slots * (1 + paired) / 4], abs=1e-3)


@pytest.mark.parametrize("paired", [False, True])
def test_two_clients_whose_ciphertexts_cancel_do_not_trip_seal(paired):
    ciphertext = CKKS.encrypt(VALUES + paired * 1j * VALUES)
    chunks, values = (
        [wire.to_bytes(each) for each in (ciphertext, CKKS.negate(ciphertext))],
        np.repeat(VALUES, 1 + paired),
    )
    masked, blinding = circuit(paired).blinded_sum([(chunks[0], 0.5), (chunks[1], 0.5), (chunks[0], 1.0)])
    assert blinding.undo(opened(masked, paired)[0]) == pytest.approx(values, abs=1e-5)
    masked, blinding = circuit(paired).shuffled(chunks, 1)
    assert blinding.undo(opened(masked, paired)).max(axis=0) == pytest.approx(np.abs(values), abs=1e-5)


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
