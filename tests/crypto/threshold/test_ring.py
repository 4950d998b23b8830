"""The polynomial arithmetic, against whole numbers and against SEAL."""

import math
import struct

import numpy as np
import pytest
from tenseal import sealapi

from fedveil_crypto.ckks import wire
from fedveil_crypto.randomness import SecureRandom
from fedveil_crypto.threshold import noise, ring, shares
from fedveil_crypto.threshold.encoding import Encoding
from fedveil_crypto.threshold.ring import PRIMES, N, Q
from fedveil_crypto.threshold.uploads import load
from support.joint import Joint, some_updates

PLACES = [0, 1, N // 2 - 1, N // 2, N - 1]


def by_hand(x, y, place, prime):
    """One coefficient of x·y modulo X^N + 1, in Python's integers."""
    x, y = x.tolist(), y.tolist()
    return sum(x[i] * y[place - i] * (1 if i <= place else -1) for i in range(N)) % prime


@pytest.mark.parametrize("extreme", [False, True])
def test_a_product_with_the_longest_factor_that_a_proof_admits_is_exact(extreme):
    random = SecureRandom(b"factors")
    x, small = ring.uniform(random), noise.gaussian(random, 2**26 / math.sqrt(N), N)
    if extreme:
        x[:], small[:] = np.array(PRIMES)[:, None] // 2 - 2**14, 2**26 // 128
    product = ring.reduce(ring.multiply(ring.limb_spectra(x), ring.spectrum(small)))
    for row in (0, 12):
        assert [product[row, at] for at in PLACES] == [
            by_hand(x[row], small, at, PRIMES[row]) for at in PLACES
        ]


def test_a_correlation_of_many_terms_is_exact_and_its_constant_is_the_inner_product():
    x = ring.uniform(SecureRandom(b"x"))[:2]
    x[1] = PRIMES[1] // 2 - 2**14
    correlation, spectra = ring.Correlation(2), ring.limb_spectra(x)
    for _ in range(70):
        correlation.add(spectra, spectra)
    total, mirrored = correlation.total(), ring.mirror(x)
    for row in range(2):
        expected = [70 * by_hand(mirrored[row], x[row], at, PRIMES[row]) % PRIMES[row] for at in PLACES]
        assert total[row, PLACES].tolist() == expected
    assert (ring.reduce(70 * ring.dot(x, x)) == total[:, :1]).all()


@pytest.mark.parametrize("power", [0, 5, N, N + 5, 2 * N - 1])
def test_a_shift_is_a_product_with_a_power_of_x(power):
    x, monomial, total = np.arange(N), np.zeros(N, int), np.zeros(N, int)
    monomial[power % N] = (-1) ** (power // N)
    ring.add_shifted(total, x, power)
    assert (total == ring.coefficients(ring.spectrum(x) * ring.spectrum(monomial))).all()


def test_fractions_are_those_of_the_whole_numbers():
    modulus, values = math.prod(PRIMES[: shares.LINEAR_PRIMES]), [0, 2**160, -(2**190), 3**125]
    residues = np.concatenate([ring.constant(value, shares.LINEAR_PRIMES) for value in values], axis=1)
    expected = [value * 2**64 // modulus for value in values]
    assert shares.fractions(residues).view(np.int64).tolist() == pytest.approx(
        expected, abs=shares.LINEAR_PRIMES, rel=0
    )


def test_flooding_has_its_width_and_leaves_no_low_bit_bare():
    values = [
        (ring.to_integer(each) + Q // 2) % Q - Q // 2
        for each in noise.flooding(2.0**120, 2000, len(PRIMES)).T
    ]
    assert np.std(np.array(values, float)) == pytest.approx(2.0**120, rel=0.1)
    assert all(850 < sum(value >> bit & 1 for value in values) < 1150 for bit in range(118))


@pytest.mark.parametrize("size", [0, 1e-9, 0.3, 7.0])
def test_under_a_bound_the_squared_norm_is_the_same_for_every_update(size):
    update = size * some_updates(1, N - 16)[0]
    message, norm = Encoding(N - 16, 5).encode(update, bound=0.5)
    assert norm == 0.5 and message.shape == (1, N) and int(np.vdot(message, message)) == 2**60
    clipped = update * 0.5 / max(np.linalg.norm(update), 0.5)
    assert message[0, :-16] * 0.5 / 2**30 == pytest.approx(clipped, abs=1e-9)


def test_seal_accepts_the_parameters_as_128_bit_and_decrypts_an_upload(short_proofs):
    joint, update = Joint().begin(), some_updates()[0]
    first, second = load(joint.encrypt("client-1", update)[0])
    secret = ring.lift(ring.coefficients(joint.holders["keyholder"].key_share._secret.copy()))

    parameters = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.CKKS)
    parameters.set_poly_modulus_degree(N)
    # SEAL keeps its last prime for key switching, so it is given one more.
    parameters.set_coeff_modulus([sealapi.Modulus(prime) for prime in (*PRIMES, 786433)])
    context = sealapi.SEALContext(parameters, True, sealapi.SEC_LEVEL_TYPE.TC128)
    assert context.parameters_set()
    evaluator = sealapi.Evaluator(context)

    def in_seal(*polynomials):
        words = np.array(polynomials, "<u8")
        body = struct.pack("<4QBQQQdQ", *context.first_parms_id(), 0, 2, N, len(PRIMES), 1.0, 1)
        body += wire.array_header(words.size) + words.tobytes()
        ciphertext = wire.load_into(sealapi.Ciphertext(), context, wire.header(len(body)), body)
        evaluator.transform_to_ntt_inplace(ciphertext)
        return ciphertext

    # The middle polynomial of (c₀, c₁) × (s, 1) is c₀ + c₁·s.
    product = in_seal(first, second)
    evaluator.multiply_inplace(product, in_seal(secret, ring.lift(np.eye(1, N, dtype=int)[0])))
    evaluator.transform_from_ntt_inplace(product)
    residues = np.array([[product[(13 + row) * N + at] for row in range(13)] for at in range(len(update))])
    decrypted = [((ring.to_integer(each) + Q // 2) % Q - Q // 2) / joint.encoding.scale for each in residues]
    assert decrypted == pytest.approx(update / np.linalg.norm(update), abs=1e-9)
