"""How an update becomes a message, and a ciphertext becomes bytes."""

import numpy as np
import pytest

from fedveil_crypto.protocol.chunks import CHUNK_BYTES, Chunks, as_slice, pack, unpack, unpack_first
from fedveil_crypto.protocol.upload import encode, upload_limit
from fedveil_crypto.ring import PRIMES, N
from support.by_hand import Parties, some_updates


def test_residues_come_back_from_15_bytes_for_each_coefficient():
    span = np.random.default_rng(0).integers(min(PRIMES), size=(3, 2, N), dtype=np.uint64)
    span[0, :, 0], span[-1, :, -1] = 0, [prime - 1 for prime in PRIMES]
    packed = pack(span)
    assert len(packed) == 3 * 15 * N
    assert (np.stack(unpack(packed), axis=1) == span).all()
    assert (unpack_first(packed[Chunks(1).first_bytes(range(1, 3))]) == span[1:, 0]).all()


def test_any_bytes_stand_for_residues_and_the_same_ones_in_admission_and_after():
    content = b"\xff" * CHUNK_BYTES
    assert [each.max() for each in unpack(content)] == [(2**60 - 1) % prime for prime in PRIMES]
    assert (unpack_first(content[: 8 * N]) == unpack(content)[0]).all()


@pytest.mark.parametrize("size", [1, N - 1, N, N + 1, 30 * N - 1, 30 * N, 70 * N + 5])
def test_spans_hold_the_update_in_order_after_two_chunks_of_zeros_and_leave_a_spare(size):
    chunks, update = Chunks(size), np.arange(1, size + 1)
    parts = [chunks.place(update[as_slice(chunks.coordinates(span))], span) for span in chunks.spans]
    placed = np.concatenate(parts)
    assert max(map(len, parts)) <= 32
    assert np.array_equal(placed.ravel(), np.pad(update, (2 * N, N - size % N)))
    tail = range(size // 3, size)
    assert np.array_equal(chunks.take(placed[as_slice(chunks.holding(tail))], tail), update[size // 3 :])


@pytest.mark.parametrize("length", [0, 1e-9, 0.3, 0.5])
def test_every_message_has_the_same_norm_whatever_its_update_s(length):
    terms, update = Parties(size=N - 1).terms, length * some_updates(1, N - 1)[0]
    [message] = encode(terms, update, 0.5)
    assert np.linalg.norm(message) == pytest.approx(3 * 2**27, abs=1)
    assert message[2, :-1] * 0.5 / terms.scales.gain == pytest.approx(update, abs=1e-9)


def test_an_upload_carries_an_error_of_the_stated_width_under_a_key_of_its_own():
    parties, [update] = Parties(size=N - 1), some_updates(1, N - 1)
    parties.cohort([update, update])
    c, gain = parties.ciphertext("client-1"), parties.terms.scales.gain
    assert gain * (parties.decrypt(c, parties.key("client-1")) - update).std() == pytest.approx(8.6, rel=0.05)
    assert parties.decrypt(c, parties.key("client-2")).std() > 1e8


def test_an_upload_of_a_million_parameters_is_at_most_4_2_times_the_model():
    parties = Parties({"encryption.keyholders": 8, "aggregation.rule": "median"}, 10**6)
    upload = parties.upload("client-1", some_updates(1, 10**6)[0])
    assert len(upload.update) <= upload_limit(parties.terms) <= 4.2 * 4 * 10**6
