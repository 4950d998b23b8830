import hashlib
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport import retry
from fedveil_proto.transport.arrays import unpack_floats
from fedveil_proto.transport.chunks import CHUNK_BYTES, join, parse
from fedveil_proto.transport.errors import Refused, Unreachable
from support.parties import split

PAYLOAD = np.random.default_rng(0).bytes(2 * CHUNK_BYTES + 5)


@pytest.mark.parametrize("length", [0, 1, CHUNK_BYTES, CHUNK_BYTES + 1, len(PAYLOAD)])
def test_a_transfer_arrives_whole(length):
    assert join(split(PAYLOAD[:length]), length) == PAYLOAD[:length]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda parts: [], "empty"),
        (lambda parts: parts[:-1], "declared bytes"),
        (lambda parts: [*parts, pb.Chunk(data=b"x")], "after its last chunk"),
        (lambda parts: [*parts[:-1], pb.Chunk(data=b"12345")], "digest"),
    ],
)
def test_a_damaged_transfer_is_refused(damage, message):
    with pytest.raises(Refused, match=message):
        join(damage(list(split(PAYLOAD))), len(PAYLOAD))


def test_an_oversized_transfer_is_refused_on_its_first_chunk():
    stream = split(PAYLOAD)
    with pytest.raises(Refused, match="the limit is 100"):
        join(stream, 100)
    assert len(list(stream)) == 2


chunk = st.builds(
    pb.Chunk, length=st.integers(0, 8), sha256=st.binary(max_size=32), data=st.binary(max_size=8)
)


@given(st.lists(chunk, max_size=4), st.booleans())
def test_any_chunks_give_the_declared_bytes_or_a_clean_refusal(parts, true_digest):
    if parts and true_digest:
        parts[0].sha256 = hashlib.sha256(b"".join(part.data for part in parts)).digest()
    with suppress(Refused):
        assert len(join(parts, 6)) == parts[0].length <= 6


@given(st.sampled_from(sorted(pb.DESCRIPTOR.message_types_by_name)), st.binary(max_size=64))
def test_any_bytes_parse_or_give_a_clean_refusal(name, content):
    with suppress(Refused):
        assert isinstance(parse(content, getattr(pb, name)), getattr(pb, name))


@given(st.binary(min_size=7, max_size=9) | st.just(b"\xff" * 8))
def test_any_bytes_unpack_to_finite_numbers_or_a_clean_refusal(content):
    with suppress(Refused):
        values = unpack_floats(content, 2, "<f4")
        assert values.shape == (2,) and np.isfinite(values).all()


def test_retries_back_off_and_end(monkeypatch):
    pauses = []
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses)))

    def fail():
        raise Unreachable("down")

    with pytest.raises(Unreachable):
        retry.with_retries(fail, patience=60)
    assert pauses[0] <= 0.1 and 2.5 <= pauses[-1] <= 5
    assert 60 <= sum(pauses) <= 65


def test_a_call_without_patience_announces_no_retry(caplog):
    def fail():
        raise Unreachable("down")

    with caplog.at_level("INFO"), pytest.raises(Unreachable):
        retry.with_retries(fail, patience=0)
    assert not caplog.text
