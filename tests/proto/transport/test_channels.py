import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from fedveil._parties.serving import connect
from fedveil_core.config import build_config
from fedveil_crypto.pki.certificates import Authority
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.channels import CannotListen, GrpcLink, secure_channel, serving
from fedveil_proto.transport.chunks import MESSAGE_BYTES
from fedveil_proto.transport.errors import Code, Refused, Unreachable, Untrusted
from fedveil_proto.transport.service import KEYHOLDER, PROBE, SERVER, STREAMS_PER_PEER, Peer, Service

AUTHORITY = Authority()
ALICE = Peer("client", "alice")
LIMIT = 6 << 20


@pytest.fixture
def server():
    arrived, leave = threading.Semaphore(0), threading.Event()

    def hold(peer, request):
        request.message(pb.Hello, LIMIT)
        arrived.release()
        leave.wait(60)
        return pb.Nothing()

    def echo(peer, request):
        got = request.message(pb.Upload, LIMIT)
        if got.ticket == b"crash":
            raise ValueError("the secret is 42")
        return pb.Shares(values=peer.name.encode() + got.ticket)

    service = Service("Federation", "client", {"Submit": echo, "NextTask": hold})
    with serving(service, "127.0.0.1:0", AUTHORITY.issue(SERVER), peers=2) as port:
        yield SimpleNamespace(address=f"127.0.0.1:{port}", service=service, arrived=arrived, leave=leave)
        leave.set()


def link(server, credentials=None, callee=SERVER):
    return closing(GrpcLink(server.address, callee, credentials or AUTHORITY.issue(ALICE), timeout=60))


def test_a_message_over_four_mebibytes_passes_and_is_counted_under_the_certificates_name(server):
    upload = pb.Upload(ticket=bytes(range(256)) * 20_000)
    with link(server) as alice:
        reply = alice.call("Submit", upload, pb.Shares)
    assert reply.values == b"alice" + upload.ticket
    assert server.service.take_traffic() == ({"alice": upload.ByteSize()}, {"alice": reply.ByteSize()})
    assert (alice.sent, alice.received) == (upload.ByteSize(), reply.ByteSize())


def test_a_proxy_in_the_environment_is_not_used(server, monkeypatch):
    # The test's own TLS server is no proxy, so the call would fail if it were taken for one.
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, f"http://{server.address}")
    with link(server) as alice:
        assert alice.call("Submit", pb.Upload(), pb.Shares).values == b"alice"


def test_another_role_is_refused(server):
    with link(server, AUTHORITY.issue(SERVER)) as other, pytest.raises(Refused, match="only a client"):
        other.call("Submit", pb.Upload(), pb.Shares)


def test_a_certificate_from_another_authority_gets_nowhere(server):
    foreign = replace(Authority().issue(ALICE), authority=AUTHORITY.certificate)
    with link(server, foreign) as stranger, pytest.raises((Unreachable, Untrusted)):
        stranger.call("Submit", pb.Upload(), pb.Shares)
    assert server.service.take_traffic() == ({}, {})


def test_the_server_cannot_pass_for_the_key_holder(server):
    with link(server, callee=KEYHOLDER) as caller, pytest.raises(Untrusted, match="certificate mismatch"):
        caller.call("Finish", pb.Nothing(), pb.Nothing)


def test_a_peer_never_sees_exception_text(server):
    with link(server) as alice, pytest.raises(Refused) as refusal:
        alice.call("Submit", pb.Upload(ticket=b"crash"), pb.Shares)
    assert refusal.value.code == Code.INTERNAL
    assert "42" not in refusal.value.text


def test_an_upload_over_the_limit_is_refused(server):
    with link(server) as alice, pytest.raises(Refused, match=f"the limit is {LIMIT}"):
        alice.call("Submit", pb.Upload(ticket=bytes(LIMIT)), pb.Shares)


def test_a_single_message_over_the_limit_is_refused(server):
    with secure_channel(server.address, SERVER, AUTHORITY.issue(ALICE)) as channel:
        submit = channel.stream_stream("/fedveil.v1.Federation/Submit", pb.Chunk.SerializeToString)
        with pytest.raises(grpc.RpcError) as refusal:
            list(submit(iter([pb.Chunk(data=bytes(MESSAGE_BYTES + 1))]), timeout=60))
        assert refusal.value.code() == Code.RESOURCE_EXHAUSTED


def test_one_peer_cannot_take_every_stream(server):
    bob = AUTHORITY.issue(Peer("client", "bob"))
    with link(server) as alice, link(server, bob) as other, ThreadPoolExecutor(STREAMS_PER_PEER) as threads:
        for _ in range(STREAMS_PER_PEER):
            threads.submit(alice.call, "NextTask", pb.Hello(), pb.Nothing)
            assert server.arrived.acquire(timeout=60)
        with pytest.raises(Unreachable, match="calls open at once"):
            alice.call("Submit", pb.Upload(), pb.Shares)
        assert other.call("Submit", pb.Upload(), pb.Shares).values == b"bob"
        server.leave.set()


def idle_health_checks(channel, count, leave):
    """Open calls that never send their request; yield each, and a queue of the codes of those that end."""

    def silence():
        leave.wait(60)
        yield b""

    ended = queue.SimpleQueue()
    for _ in range(count):
        call = channel.stream_unary("/grpc.health.v1.Health/Check").future(silence(), timeout=60)
        call.add_done_callback(lambda done: ended.put(done.code()))
        yield call, ended


@pytest.mark.parametrize(("peer", "held"), [(Peer("client", "bob"), STREAMS_PER_PEER), (SERVER, 0)])
def test_idle_health_checks_lock_nobody_out(server, peer, held):
    with secure_channel(server.address, SERVER, AUTHORITY.issue(peer)) as channel, link(server) as alice:
        calls = []
        for call, ended in idle_health_checks(channel, 30, server.leave):
            calls.append(call)
            if len(calls) > held:
                assert ended.get(timeout=60) in (Code.RESOURCE_EXHAUSTED, Code.PERMISSION_DENIED)
        assert alice.call("Submit", pb.Upload(), pb.Shares).values == b"alice"
        server.leave.set()


def test_health_follows_the_standard(server):
    with secure_channel(server.address, SERVER, AUTHORITY.issue(PROBE)) as channel:
        health = HealthStub(channel)
        assert next(health.Watch(HealthCheckRequest(), timeout=60)).status == HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError) as unknown:
            health.Check(HealthCheckRequest(service="other"), timeout=60)
        assert unknown.value.code() == Code.NOT_FOUND


def test_a_second_server_cannot_share_the_port(server):
    with (
        pytest.raises(CannotListen),
        serving(server.service, server.address, AUTHORITY.issue(SERVER), peers=1),
    ):
        pass


def test_a_slow_key_holder_may_outlast_the_deadline_for_clients(server, monkeypatch):
    monkeypatch.setattr("fedveil._parties.serving._SHORTEST_TIMEOUT", 0)
    config = build_config({"network.deadline": 0.05})
    holder = Service("KeyHolder", "server", {"Finish": server.service.endpoints["NextTask"]})
    with (
        serving(holder, "127.0.0.1:0", AUTHORITY.issue(KEYHOLDER), peers=1) as port,
        closing(connect(config, f"127.0.0.1:{port}", KEYHOLDER, AUTHORITY.issue(SERVER))) as to_holder,
        closing(connect(config, server.address, SERVER, AUTHORITY.issue(ALICE))) as to_server,
        ThreadPoolExecutor(1) as threads,
    ):
        slow = threads.submit(to_holder.call, "Finish", pb.Nothing(), pb.Nothing)
        assert server.arrived.acquire(timeout=60)
        # A client's call, which begins later, shows when the deadline has passed.
        with pytest.raises(Unreachable):
            to_server.call("NextTask", pb.Hello(), pb.Nothing)
        server.leave.set()
        assert slow.result(60) == pb.Nothing()
