"""What the proofs let through, what they hide, and the bounds that rest on them."""

import math

import numpy as np
import pytest

from fedveil_crypto.randomness import SecureRandom
from fedveil_crypto.threshold import keys, noise, proofs, ring, shares, uploads
from fedveil_crypto.threshold.encoding import MOST_PARAMETERS, Encoding
from fedveil_crypto.threshold.ring import N, Q
from support.joint import some_updates

ENCODING = Encoding(N + 5, N + 5)


@pytest.fixture(scope="module")
def relation():
    random = SecureRandom(b"key")
    return uploads._relation(keys.PublicKey(bytes(32) + ring.to_bytes(ring.uniform(random))), ENCODING)


def honest(relation):
    random, (message, _) = SecureRandom(), ENCODING.encode(some_updates(1, N + 5)[0])
    secrets = [np.concatenate([noise.ternary(random), noise.errors(random, 2), m[None]]) for m in message]
    return secrets, [ring.reduce(relation.image(each)) for each in secrets]


@pytest.fixture(scope="module")
def proven(relation):
    secrets, ciphertexts = honest(relation)
    return np.array(ciphertexts), proofs.prove(relation, secrets, b"client-1")


def test_a_proof_holds_for_its_own_statement_and_ciphertexts_alone(relation, proven):
    ciphertexts, proof = proven
    assert proofs.verify(relation, ciphertexts, b"client-1", proof)
    assert not proofs.verify(relation, ciphertexts, b"client-2", proof)
    assert not proofs.verify(relation, ciphertexts[::-1], b"client-1", proof)
    assert not proofs.verify(relation, ciphertexts, b"client-1", proof[:-1])


@pytest.mark.parametrize(("chunk", "polynomial"), [(0, 0), (1, 1)])
@pytest.mark.parametrize("constant", [1, 2**100, Q // 2, Q // ring.PRIMES[6]])
def test_a_ciphertext_with_a_constant_added_fails(relation, proven, chunk, polynomial, constant):
    ciphertexts, proof = proven[0].copy(), proven[1]
    ciphertexts[chunk][polynomial, :, :1] += ring.constant(constant)
    assert not proofs.verify(relation, map(ring.reduce, ciphertexts), b"client-1", proof)


@pytest.mark.parametrize(("secret", "size"), [(1, 2**25), (2, 2**25), (3, 2**47)])
def test_secrets_that_are_too_large_fail_by_the_check_of_their_length_alone(
    relation, monkeypatch, secret, size
):
    secrets, _ = honest(relation)
    secrets[1][secret, 0] = size
    ciphertexts = [ring.reduce(relation.image(each)) for each in secrets]
    monkeypatch.setattr(proofs, "_LOG_TRIES", -math.inf)
    proof = proofs.prove(relation, secrets, b"")
    assert not proofs.verify(relation, ciphertexts, b"", proof)
    monkeypatch.setattr(proofs, "_are_short", lambda *_: True)
    assert proofs.verify(relation, ciphertexts, b"", proof)


def test_rejection_leaves_no_trace_of_the_secret_in_the_answers(monkeypatch):
    """With masks as narrow as the secret, answers that were all kept would lean its way by one deviation."""
    for name, value in (("_ALPHA", 1), ("_LOG_TRIES", 2.0), ("REPEATS", 1)):
        monkeypatch.setattr(proofs, name, value)
    monkeypatch.setattr(proofs, "_fold", lambda chunks, _: np.array(chunks))
    secret = np.full((1, N), 10)
    relation = proofs.Relation(lambda z: ring.lift(z, 1), [np.linalg.norm(secret)])
    answers = [np.frombuffer(proofs.prove(relation, [secret], b"")[32:], "<i4") for _ in range(150)]
    lean = np.sum(answers, axis=1) / (math.sqrt(N) * relation.sigmas[0])
    assert abs(lean.mean()) < 0.45


@pytest.mark.parametrize("chunks", [1, 2, 3, 32, 33, 256])
def test_no_proven_upload_can_wrap_its_squared_norm(chunks):
    encoding = Encoding(chunks * N - 16, 1)
    v, first_error, second_error, message = proofs.proven_norms(encoding.secret_norms)
    secret, error = 8 * proofs.proven_norms(keys.SHARE_NORMS)[[0, -1]]
    # Of four times what one chunk decrypts to, with eight holders at the limits of their own proofs.
    longest = 2 * (encoding.gain * message + first_error) + math.sqrt(N) * (error * v + secret * second_error)
    assert encoding.chunks == chunks and chunks * longest**2 < Q / 2
    # The longest answer for v that passes must also be short enough for `ring.multiply`.
    assert proofs._TAIL * math.sqrt(N) * proofs.mask_sigmas(encoding.secret_norms)[0] < 2**26


@pytest.mark.parametrize(
    ("size", "stated"), [(16_000, (85, 59)), (250_000, (79, 49)), (MOST_PARAMETERS, (72, 39))]
)
def test_the_stated_bits_of_flooding_hold_against_any_secrets_that_the_proofs_admit(size, stated):
    encoding = Encoding(size, 1)
    v, first_error, second_error, message = proofs.proven_norms(encoding.secret_norms)
    secret, error = 7 * proofs.proven_norms(keys.SHARE_NORMS)[[0, -1]]
    # An honest polynomial stretches another by at most its largest value at a root, here 8 deviations.
    ternary, gaussian = 8 * math.sqrt(N) * np.array([noise.TERNARY_SIGMA, noise.ERROR_SIGMA])
    # What must be hidden has an honest factor: the honest holder's, or an honest client's.
    hidden = 2 * max(gaussian * v + ternary * second_error, ternary * error + gaussian * secret) + first_error
    unit, root = shares.COFACTOR * encoding.scale, math.sqrt(encoding.chunks)
    linear = shares.LINEAR_FLOODING * unit / (root * hidden)
    longest = 2 * root * encoding.gain * message
    # The longest digit, times the errors in the holders' shares of the squared key.
    digit = 5 * math.prod(ring.PRIMES[:5]) * math.sqrt(N) * shares.COFACTOR**2 * 3 * 2 * ternary * error
    quadratic = shares.QUADRATIC_FLOODING * unit**2 / (2 * longest * root * hidden + digit)
    assert (int(math.log2(linear)), int(math.log2(quadratic))) == stated
