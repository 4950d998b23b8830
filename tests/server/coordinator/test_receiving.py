"""An upload streams to disk, and takes room only if it is kept."""

import itertools
import os
import tracemalloc
from contextlib import closing

import numpy as np
import pytest

from fedveil_client import spool
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.chunks import CHUNK_BYTES
from fedveil_proto.transport.errors import Code, Refused
from fedveil_proto.transport.service import PROTOCOL, LocalLink, Peer
from fedveil_proto.transport.uploads import frame
from support.harness import coordinator_for
from support.parties import split

HELLO = pb.Hello(protocol=PROTOCOL)
FIRST, SECOND = Peer("client", "client-1"), Peer("client", "client-2")
LIMIT = 3 * CHUNK_BYTES
UPDATES = {peer.name: os.urandom(2 * CHUNK_BYTES) for peer in (FIRST, SECOND)}


class Round:
    def __init__(self, limit=LIMIT):
        self.coordinator = coordinator_for({"clients": 2}, HELLO, limit, lambda _: self.script())

    def play(self, script):
        self.script = script
        return self.coordinator.collect(1, np.zeros(2), [], [FIRST.name, SECOND.name])

    def ticket(self, peer):
        return LocalLink(self.coordinator.service, peer).call("NextTask", HELLO, pb.Task).ticket

    def upload(self, peer):
        return frame(pb.Upload(ticket=self.ticket(peer)), lambda: [UPDATES[peer.name]])

    def submit(self, peer, chunks):
        self.coordinator.service.dispatch(peer, "Submit", chunks)

    def file_size(self):
        return os.fstat(self.coordinator.uploads._file.fileno()).st_size


def interrupted(upload, meanwhile):
    chunks = upload.chunks()
    yield next(chunks)
    meanwhile()
    yield from chunks


def test_neither_side_holds_a_whole_upload(monkeypatch):
    monkeypatch.setattr(spool, "_MEMORY_BYTES", CHUNK_BYTES)
    round_, pieces = Round(41_000_000), [os.urandom(400_000) for _ in range(100)]

    def script():
        with closing(spool.Spool()) as sent:
            sent.extend(pieces)
            round_.submit(FIRST, frame(pb.Upload(ticket=round_.ticket(FIRST)), sent.pieces).chunks())

    tracemalloc.start()
    submissions = round_.play(script)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert bytes(submissions[FIRST.name].update) == b"".join(pieces)
    assert peak < 10 * CHUNK_BYTES


@pytest.mark.parametrize("epsilon", [-1, np.inf, np.nan])
def test_an_impossible_epsilon_ends_the_turn_and_is_not_recorded(epsilon):
    round_ = Round()

    def script():
        upload = frame(pb.Upload(ticket=round_.ticket(FIRST), epsilon=epsilon), list)
        with pytest.raises(Refused, match="epsilon must be finite"):
            round_.submit(FIRST, upload.chunks())

    assert "epsilon" in round_.play(script)[FIRST.name].unusable
    assert not round_.coordinator.reported_epsilon()


def test_broken_refused_and_repeated_uploads_do_not_add_up_or_harm_one_that_is_arriving():
    round_ = Round()

    def others():
        own, stolen = round_.upload(SECOND), round_.upload(FIRST)
        for _ in range(2):
            with pytest.raises(Refused, match="declared bytes"):
                round_.submit(SECOND, itertools.islice(own.chunks(), 2))
            with pytest.raises(Refused, match="another client"):
                round_.submit(SECOND, stolen.chunks())
        round_.submit(SECOND, own.chunks())
        with pytest.raises(Refused, match="already uploaded"):
            round_.submit(SECOND, own.chunks())

    submissions = round_.play(lambda: round_.submit(FIRST, interrupted(round_.upload(FIRST), others)))
    assert {name: bytes(each.update) for name, each in submissions.items()} == UPDATES
    assert round_.file_size() <= 2 * LIMIT


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (b"", "not a valid Upload"),
        (b"\x05\0\0\0ab", "not a valid Upload"),
        (b"\xff" * 9000, "not a valid Upload"),
        (bytes(LIMIT + 1), f"the limit is {LIMIT}"),
    ],
    ids=["empty", "cut short", "huge prefix", "oversize"],
)
def test_an_unreadable_upload_ends_that_turn_alone_and_never_reads_an_earlier_ones_bytes(content, why):
    round_ = Round()

    def script():
        upload = round_.upload(SECOND)
        # This leaves a sound upload's bytes in the slot that comes next.
        with pytest.raises(Refused, match="another client"):
            round_.submit(FIRST, upload.chunks())
        with pytest.raises(Refused, match=why):
            round_.submit(FIRST, split(content))
        round_.submit(SECOND, upload.chunks())

    first, second = round_.play(script).values()
    assert why in first.unusable and not first.has_update
    assert bytes(second.update) == UPDATES[SECOND.name]


def test_an_upload_that_outlasts_its_round_writes_no_more_and_keeps_its_turn():
    round_ = Round()

    def script():
        upload = round_.upload(FIRST)
        with pytest.raises(Refused, match="round ended") as refusal:
            round_.submit(FIRST, interrupted(upload, round_.coordinator.uploads.clear))
        assert (refusal.value.code, round_.file_size()) == (Code.ABORTED, 0)
        round_.submit(FIRST, upload.chunks())

    assert round_.play(script)[FIRST.name].has_update
