"""What the key holder sees when it decrypts every slot."""

import numpy as np
import pytest
from tenseal import sealapi

from fedveil_crypto.circuits import masking
from fedveil_crypto.circuits.reencryption import Reencrypted, to_slots, wide_mask
from fedveil_crypto.circuits.shuffling import shuffled
from fedveil_crypto.ckks import wire
from fedveil_crypto.ckks.parameters import ONE_PRODUCT, KeyPlan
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
    DECRYPTOR._decryptor.decrypt(CKKS.load(content, 1, None), plain := sealapi.Plaintext())
    residues = wire.plaintext_residues(plain)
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
    assert (
        bare_bits(coefficients(masking.add_mask(CKKS, ZERO, masking.random_mask(CKKS.slots, bound))), width)
        == []
    )
    monkeypatch.setattr(masking, "_cover_low_bits", lambda ckks, masked, mask: masked)
    assert (
        bare_bits(coefficients(masking.add_mask(CKKS, ZERO, masking.random_mask(CKKS.slots, bound))), width)
        != []
    )


def test_an_integer_polynomial_is_encoded_exactly():
    integers = np.random.default_rng(0).integers(-(2**43), 2**43, 8192)
    moved = CKKS.add_plain(ZERO, CKKS.encode_integers(integers, 1, ZERO.scale))
    assert (coefficients(wire.to_bytes(moved)) - coefficients(wire.to_bytes(ZERO)) == integers).all()


def test_sealing_re_randomises_the_second_polynomial():
    ciphertext, seconds = CKKS.encrypt(VALUES), []
    for content in (wire.to_bytes(ciphertext), masking.mask_total(CKKS, ciphertext)):
        edit_residues(CKKS, content, lambda residues: seconds.append(residues[1].copy()))
    assert not (seconds[0] == seconds[1]).any()


def test_the_mask_for_a_re_encryption_has_its_width_and_leaves_no_low_bits_bare():
    mask = wide_mask(b"seed", 8192)
    assert mask.std() == pytest.approx(2**50, rel=0.05) and bare_bits(mask, 50) == []


def member(values):
    [slots] = to_slots(values, ONE_PRODUCT, None)
    return Reencrypted([DECRYPTOR.encrypt(slots, 0)], b"", len(values), 0)


def opened(masked):
    return np.array([DECRYPTOR.decrypt(content) for content in masked]).view(float)


def test_each_coordinate_has_its_own_permutation_sign_stretch_and_shift():
    masked, blinding = shuffled(CKKS, [member(np.full(8192, value)) for value in (0.0, 1.0, 3.0)], 2)
    seen = opened(masked)
    true = blinding.undo(seen).round(3)
    assert (np.sort(true, axis=0) == [[0], [1], [3]]).all()
    assert np.unique(true, axis=1, return_counts=True)[1] / 8192 == pytest.approx([1 / 6] * 6, abs=0.05)
    assert np.mean(true[0, ::2] == true[0, 1::2]) == pytest.approx(1 / 3, abs=0.07)
    assert np.mean(blinding.stretch > 0) == pytest.approx(0.5, abs=0.06)
    assert np.abs(blinding.stretch).max() > 30 * np.abs(blinding.stretch).min()
    assert hidden(np.diff(seen[0]))


def test_the_very_same_ciphertext_twice_does_not_trip_seal():
    masked, blinding = shuffled(CKKS, [member(VALUES)] * 2, 1)
    assert blinding.undo(opened(masked))[:, : len(VALUES)] == pytest.approx(np.tile(VALUES, (2, 1)), abs=1e-5)
