"""A client that sees a challenge and escapes the verdict gets a strike, and three evict it."""

import json
from contextlib import suppress

import numpy as np
import pytest
import safetensors.numpy

from fedveil_core.errors import InputError
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.errors import Refused
from fedveil_server.admission import Drop
from fedveil_server.backends.ckks.keyholder_client import RoundLost
from fedveil_server.backends.plain import PlainBackend
from fedveil_server.checkpoint import CHECKPOINT, read_checkpoint
from support.harness import Trial

BAD = "client-2"


class Killed(BaseException):
    pass


def answer(call, ticket):
    call("Respond", pb.Answer(ticket=ticket, projections=[1, 2]))


def silence(call, ticket):
    pass


def reconnection(call, ticket):
    call("NextTask")


def second_upload(call, ticket):
    call("Submit", pb.Upload(ticket=ticket, samples=2))


def oversized_upload(call, ticket):
    call("Submit", pb.Upload(ticket=ticket, plaintext=bytes(10**6)))


def late_refusal(call, ticket):
    call("Submit", pb.Upload(ticket=ticket, declined=pb.Upload.BUDGET_SPENT))


def short_answer(call, ticket):
    call("Respond", pb.Answer(ticket=ticket, projections=[1]))


def oversized_answer(call, ticket):
    call("Respond", pb.Answer(ticket=ticket, projections=[1] * 10**4))


def answer_with_another_ticket(call, ticket):
    answer(call, bytes(16))


def everything(call, ticket):
    for escape in (oversized_upload, reconnection, reconnection, second_upload, answer):
        escape(call, ticket)


def server_killed(call, ticket):
    raise Killed


def reconnection_then_server_killed(call, ticket):
    reconnection(call, ticket)
    raise Killed


ESCAPES = [
    silence,
    reconnection,
    second_upload,
    oversized_upload,
    late_refusal,
    short_answer,
    oversized_answer,
    answer_with_another_ticket,
    everything,
]


class Challenged:
    """Two clients before a server that challenges them and needs no keys. BAD follows `script`."""

    def __init__(self, parent, monkeypatch, rounds, script):
        monkeypatch.setattr(PlainBackend, "begin", lambda *_: pb.SignedKey(epoch=b"e"))
        self._parent, self._script = parent, iter(script)
        self._settings = {"clients": 2, "rounds": rounds, "encryption.scheme": "none"}
        self.folder, self.seen = None, 0

    def run(self):
        """Start a new server, and start it again whenever it is killed."""
        while True:
            trial = Trial(self._parent, self._settings)
            self.folder = trial.folder = trial.parties.server.folder = self.folder or trial.folder
            for name, client in trial.clients.items():
                client.step = lambda name=name, client=client: self._step(name, client)
            with suppress(Killed):
                entries = [record["clients"][BAD] for record in trial.run().records]
                self.entries = entries
                return [(entry["status"], entry.get("strikes", 0)) for entry in entries]

    def _step(self, name, client):
        def call(method, request=client.hello):
            with suppress(Refused):
                return client.link.call(method, request, pb.Task if method == "NextTask" else pb.Challenge)

        task = call("NextTask")
        upload = pb.Upload(ticket=task.ticket, samples=1, plaintext=bytes(len(task.model)))
        assert call("Submit", upload).seed
        self.seen += name == BAD
        (next(self._script) if name == BAD else answer)(call, task.ticket)


@pytest.mark.parametrize("escape", ESCAPES)
def test_every_way_to_escape_a_verdict_is_one_strike_and_three_evict(tmp_path, monkeypatch, escape):
    run = Challenged(tmp_path, monkeypatch, 4, [escape] * 4)
    assert run.run() == [("absent", 1), ("absent", 2), ("evicted", 3), ("evicted", 3)]
    assert run.seen == 3
    assert run.entries[1]["reason"].endswith("strike 2 of 3")
    assert run.entries[3]["check"] == "challenge"


def test_good_rounds_forgive_no_strike(tmp_path, monkeypatch):
    outcome = Challenged(tmp_path, monkeypatch, 5, [silence, answer] * 3).run()
    assert outcome == [("absent", 1), ("ok", 1), ("absent", 2), ("ok", 2), ("evicted", 3)]


def test_strikes_outlast_a_server_that_never_finishes_the_round(tmp_path, monkeypatch):
    run = Challenged(tmp_path, monkeypatch, 1, [reconnection_then_server_killed] * 9)
    assert run.run() == [("evicted", 3)]
    assert run.seen == 3


def test_a_challenge_that_the_servers_death_cuts_short_is_no_strike(tmp_path, monkeypatch):
    outcome = Challenged(tmp_path, monkeypatch, 2, [silence, *[server_killed] * 4, answer]).run()
    assert outcome == [("absent", 1), ("ok", 1)]


@pytest.mark.parametrize(("first", "strikes"), [(silence, 1), (answer, 0)])
def test_a_round_that_the_key_holder_loses_neither_adds_nor_wipes_a_strike(
    tmp_path, monkeypatch, first, strikes
):
    admit, failures = PlainBackend.admit, [RoundLost("gone")]

    def failing_once(*arguments):
        if failures:
            raise failures.pop()
        return admit(*arguments)

    monkeypatch.setattr(PlainBackend, "admit", failing_once)
    assert Challenged(tmp_path, monkeypatch, 1, [first, answer]).run() == [("ok", strikes)]


def test_a_verdict_that_evicts_outlasts_a_round_that_is_lost_after_it(tmp_path, monkeypatch):
    admit = PlainBackend.admit

    def evicting(backend, submissions, context):
        if BAD not in submissions:
            return admit(backend, submissions, context)
        cohort, _ = admit(backend, {"client-1": submissions["client-1"]}, context)
        cohort.open_sum = lose_round
        return cohort, {BAD: Drop("range", "forged", evicts=True)}

    def lose_round(*_):
        raise RoundLost("gone")

    monkeypatch.setattr(PlainBackend, "admit", evicting)
    run = Challenged(tmp_path, monkeypatch, 1, [answer] * 3)
    assert (run.run(), run.seen) == ([("evicted", 0)], 1)


def test_an_encrypted_client_that_dies_once_before_its_answer_goes_on_with_one_strike(tmp_path, shared_keys):
    trial = Trial(tmp_path, {"clients": 3, "rounds": 2})
    link = trial.clients[BAD].link
    call = link.call

    def dying_once(method, *arguments):
        if method != "Respond":
            return call(method, *arguments)
        link.call = call
        return pb.Nothing()

    link.call = dying_once
    entries = [record["clients"][BAD] for record in trial.run().records]
    assert [(entry["status"], entry["strikes"]) for entry in entries] == [("absent", 1), ("ok", 1)]


def stored(folder, **state):
    tensors = {"model": np.arange(3.0), "velocity": np.ones(3)}
    (folder / CHECKPOINT).write_bytes(safetensors.numpy.save(tensors, {"fedveil": json.dumps(state)}))
    return read_checkpoint(folder)


def test_a_checkpoint_of_format_1_opens_whole_with_no_strikes(tmp_path):
    old = {
        "round": 2,
        "rule": {"history": {"a": [0.5]}},
        "evicted": {"b": {"check": "range", "reason": "huge"}},
        "samples": {"a": 7},
        "turns": {"a": 2, "b": 1},
        "epsilon": {"a": 1.5},
    }
    state = stored(tmp_path, format=1, **old)
    assert {key: getattr(state, key) for key in old} == old
    assert (state.model.tolist(), state.strikes) == ([0, 1, 2], {})
    with pytest.raises(InputError, match="reads up to 2"):
        stored(tmp_path, format=3, **old)
