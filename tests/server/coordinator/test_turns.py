"""What a client may and may not do with its turn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedveil_crypto.ckks.wire import SEAL_VERSION
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.chunks import split
from fedveil_proto.transport.errors import Code, Refused
from fedveil_proto.transport.service import PROTOCOL, LocalLink, Peer
from support.harness import coordinator_for

HELLO = pb.Hello(protocol=PROTOCOL, schema="s", model="m")
KEY = pb.SignedKey(epoch=b"e", public_key=b"k")


class Table:
    """Plays rounds in which client-1 and client-2 are asked and client-3 is not."""

    def __init__(self):
        self.coordinator = coordinator_for({"clients": 3}, HELLO, 10_000, lambda _: self.script())

    def play(self, script, key=KEY):
        self.script = script
        return self.coordinator.collect(1, np.zeros(2), key, ["client-1", "client-2"])

    def call(self, number, method, request, reply=pb.Nothing):
        return LocalLink(self.coordinator.service, Peer("client", f"client-{number}")).call(
            method, request, reply
        )

    def ticket(self, number):
        return self.call(number, "NextTask", HELLO, pb.Task).ticket

    def submit(self, number, ticket, samples=1):
        return self.call(number, "Submit", pb.Upload(ticket=ticket, samples=samples), pb.Challenge).seed

    def respond(self, number, ticket):
        self.call(number, "Respond", pb.Answer(ticket=ticket, projections=[1, 2]))


def test_a_client_with_another_seal_is_turned_away_and_one_that_does_not_say_is_not():
    expected = pb.Hello(protocol=PROTOCOL, schema="s", model="m", seal=SEAL_VERSION)
    coordinator = coordinator_for({"clients": 3}, expected, 10_000, lambda _: None)
    link = LocalLink(coordinator.service, Peer("client", "client-1"))
    assert link.call("NextTask", HELLO, pb.Task).kind == pb.Task.WAIT
    with pytest.raises(Refused, match=r"SEAL 5\.0 .* install the same tenseal"):
        link.call("NextTask", pb.Hello(protocol=PROTOCOL, schema="s", model="m", seal="5.0"), pb.Task)


def test_a_client_cannot_speak_as_another():
    table = Table()

    def script():
        with pytest.raises(Refused, match="another client"):
            table.submit(2, table.ticket(1))

    assert table.play(script, None) == {}


def test_a_client_cannot_change_its_upload_once_it_has_seen_the_challenge():
    table = Table()

    def script():
        ticket = table.ticket(1)
        seed = table.submit(1, ticket, samples=7)
        assert table.submit(1, ticket, samples=7) == seed != table.submit(2, table.ticket(2))
        with pytest.raises(Refused, match="already uploaded"):
            table.submit(1, ticket, samples=8)
        table.respond(1, ticket)
        for again in (table.submit, table.respond):
            with pytest.raises(Refused, match="already uploaded"):
                again(1, ticket)

    submissions = table.play(script)
    assert {name: each.upload.samples for name, each in submissions.items()} == {"client-1": 7}


def test_asking_for_the_task_again_does_not_buy_a_second_challenge():
    table = Table()

    def script():
        ticket = table.ticket(1)
        table.submit(1, ticket)
        assert table.call(1, "NextTask", HELLO, pb.Task).kind == pb.Task.WAIT
        with pytest.raises(Refused, match="already uploaded"):
            table.submit(1, ticket, samples=2)

    assert table.play(script) == {}


def test_an_earlier_round_cannot_be_replayed():
    table, tickets = Table(), []
    table.play(lambda: tickets.append(table.ticket(1)), None)

    def replay():
        with pytest.raises(Refused, match="earlier round"):
            table.submit(1, tickets[0])

    assert table.play(replay, None) == {}


@pytest.mark.parametrize(("name", "method"), [("client-3", "Submit"), ("client-9", "NextTask")])
def test_a_client_without_a_turn_is_refused_before_a_byte_is_read(name, method):
    table, stream = Table(), split(bytes(100))

    def script():
        with pytest.raises(Refused, match=r"no turn|not in the federation"):
            table.coordinator.service.dispatch(Peer("client", name), method, stream)

    table.play(script)
    assert len(list(stream)) == 1


@given(
    st.lists(
        st.tuples(st.sampled_from(["NextTask", "Submit", "Respond"]), st.booleans(), st.binary(max_size=40)),
        max_size=4,
    )
)
def test_any_bytes_get_an_answer_or_a_clean_refusal(calls):
    table = Table()

    def script():
        # The ticket is field 1 of both messages, so this prefix lets the rest reach the handlers.
        prefix = pb.Upload(ticket=table.ticket(1)).SerializeToString()
        for method, ticketed, content in calls:
            try:
                table.coordinator.service.dispatch(
                    Peer("client", "client-1"), method, split(prefix * ticketed + content)
                )
            except Refused as refusal:
                assert refusal.code != Code.INTERNAL

    assert set(table.play(script)) <= {"client-1"}
