"""An upload streams to disk, reads there as protocol buffers would read it, and takes room only if kept."""

import itertools
import os
import tempfile
import tracemalloc
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedveil_client import spool
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.chunks import CHUNK_BYTES, Payload, Transfer, parse, split
from fedveil_proto.transport.errors import Code, Refused
from fedveil_proto.transport.service import PROTOCOL, LocalLink, Peer
from fedveil_server.coordinator.receiving import receive_upload
from fedveil_server.upload_store import UploadStore
from support.harness import coordinator_for

HELLO, KEY = pb.Hello(protocol=PROTOCOL), pb.SignedKey(epoch=b"e")
FIRST, SECOND = Peer("client", "client-1"), Peer("client", "client-2")
LIMIT = 3 * CHUNK_BYTES


def receive(chunks, limit=LIMIT):
    with closing(UploadStore(Path(tempfile.gettempdir()), limit, 4, local_workers=True)) as store:
        received = receive_upload(store, Transfer(chunks, limit))
        whole = pb.Upload(ciphertexts=map(bytes, received.ciphertexts), plaintext=bytes(received.plaintext))
    whole.MergeFrom(received.envelope)
    return whole


class Round:
    def __init__(self):
        self.coordinator = coordinator_for({"clients": 2}, HELLO, LIMIT, lambda _: self.script())

    def play(self, script):
        self.script = script
        return self.coordinator.collect(1, np.zeros(2), KEY, [FIRST.name, SECOND.name])

    def upload(self, peer):
        ticket = LocalLink(self.coordinator.service, peer).call("NextTask", HELLO, pb.Task).ticket
        return pb.Upload(ticket=ticket, ciphertexts=[os.urandom(2 * CHUNK_BYTES)])

    def submit(self, peer, chunks):
        return bytes(self.coordinator.service.dispatch(peer, "Submit", chunks))

    def answer(self, peer, upload):
        answer = pb.Answer(ticket=upload.ticket, projections=[1, 2])
        LocalLink(self.coordinator.service, peer).call("Respond", answer, pb.Nothing)

    def file_size(self):
        return os.fstat(self.coordinator.uploads._file.fileno()).st_size


def interrupted(upload, meanwhile):
    chunks = Payload.of(upload).chunks()
    yield next(chunks)
    meanwhile()
    yield from chunks


uploads = st.builds(
    pb.Upload,
    ticket=st.binary(max_size=3),
    samples=st.integers(0, 2**64 - 1),
    ciphertexts=st.lists(st.binary(max_size=200), max_size=2),
    plaintext=st.binary(max_size=200),
    epsilon=st.none() | st.floats(0, 9),
)


@given(st.lists(uploads.map(lambda upload: upload.SerializeToString()) | st.binary(max_size=4), max_size=3))
def test_any_bytes_read_as_the_library_reads_them(parts):
    content, ours, theirs = b"".join(parts), None, None
    with suppress(Refused):
        theirs = parse(content, pb.Upload)
    with suppress(Refused):
        ours = receive(split(content))
    if ours is None and theirs is not None:
        # Only the library takes groups, which are never a known field.
        known = pb.Upload.FromString(content)
        known.DiscardUnknownFields()
        assert known.ByteSize() < theirs.ByteSize()
    else:
        assert ours == theirs


@pytest.mark.parametrize(
    ("upload", "why"),
    [(pb.Upload(ciphertexts=[b""] * 3000), "fields"), (pb.Upload(ticket=bytes(5000)), "beside its update")],
)
def test_what_would_stay_in_memory_is_bounded(upload, why):
    with pytest.raises(Refused, match=why):
        receive(Payload.of(upload).chunks())


def test_neither_side_holds_a_whole_upload(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_MEMORY_BYTES", CHUNK_BYTES)
    ciphertexts, envelope = [os.urandom(400_000) for _ in range(100)], pb.Upload(ticket=b"t", epsilon=1)
    with (
        closing(UploadStore(tmp_path, 41_000_000, 100, local_workers=True)) as store,
        closing(spool.Spool()) as sent,
    ):
        tracemalloc.start()
        sent.extend(ciphertexts)
        received = receive_upload(store, Transfer(sent.payload(envelope).chunks(), store.limit))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (received.envelope, [*map(bytes, received.ciphertexts)]) == (envelope, ciphertexts)
    assert peak < 10 * CHUNK_BYTES


def test_broken_refused_and_repeated_uploads_do_not_add_up_or_harm_one_that_is_arriving():
    round_, sent = Round(), {}

    def others():
        own = sent[SECOND.name]
        changed = pb.Upload(ticket=own.ticket, ciphertexts=[bytes(2 * CHUNK_BYTES)])
        challenge = round_.submit(SECOND, Payload.of(own).chunks())
        for _ in range(2):
            assert round_.submit(SECOND, Payload.of(own).chunks()) == challenge
            with pytest.raises(Refused, match="declared bytes"):
                round_.submit(SECOND, itertools.islice(Payload.of(own).chunks(), 2))
            with pytest.raises(Refused, match="already uploaded"):
                round_.submit(SECOND, Payload.of(changed).chunks())

    def script():
        sent.update({peer.name: round_.upload(peer) for peer in (FIRST, SECOND)})
        round_.submit(FIRST, interrupted(sent[FIRST.name], others))
        for peer in (FIRST, SECOND):
            round_.answer(peer, sent[peer.name])

    stored = {name: [*map(bytes, each.ciphertexts)] for name, each in round_.play(script).items()}
    assert stored == {name: [*upload.ciphertexts] for name, upload in sent.items()}
    assert round_.file_size() <= 3 * LIMIT


def test_an_upload_that_outlasts_its_round_writes_no_more_and_keeps_its_turn():
    round_ = Round()

    def script():
        upload = round_.upload(FIRST)
        with pytest.raises(Refused, match="round ended") as refusal:
            round_.submit(FIRST, interrupted(upload, round_.coordinator.uploads.clear))
        assert (refusal.value.code, round_.file_size()) == (Code.ABORTED, 0)
        round_.submit(FIRST, Payload.of(upload).chunks())
        round_.answer(FIRST, upload)

    assert round_.play(script)[FIRST.name].has_update
