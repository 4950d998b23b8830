"""A server that asks a deployed client for whatever a test wants."""

from contextlib import contextmanager

from fedveil._parties.assembly import Federation
from fedveil._parties.private_files import load_credentials
from fedveil._run.run_folder import stored_config, stored_schema
from fedveil_bench.networks import initial_network
from fedveil_core.config.advice import changed
from fedveil_crypto.protocol.announcements import announce
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.arrays import pack_floats
from fedveil_proto.transport.channels import serving
from fedveil_proto.transport.service import Service
from fedveil_proto.transport.uploads import read_envelope
from fedveil_server.rules import needs_of


@contextmanager
def mock_server(kit, rounds, announcements=(), *, same_model=False):
    """As the server of `kit`, ask for these rounds in turn, and yield each upload's envelope and update."""
    config, uploads = stored_config(kit), []
    model = initial_network(config, stored_schema(kit).task).vector()

    def next_task(_, request):
        request.message(pb.Hello, 1 << 24)
        if len(uploads) == len(rounds):
            return pb.Task(kind=pb.Task.FINISHED)
        sent = pack_floats(model + (0 if same_model else len(uploads) / 1000), "<f4")
        return pb.Task(
            kind=pb.Task.TRAIN, round=rounds[len(uploads)], model=sent, announcements=announcements
        )

    def submit(_, request):
        content = b"".join(request.pieces(1 << 24))
        envelope, start = read_envelope(content)
        uploads.append((envelope, content[start:]))
        return pb.Nothing()

    endpoints = {"NextTask": next_task, "Submit": submit}
    service, credentials = Service("Federation", "client", endpoints), load_credentials(kit)
    with serving(service, config.network.server, credentials, peers=1):
        yield uploads


def announced_by(kit, signer, changes=None, round_number=1):
    """What `signer` would announce as a holder, with these `changes` to the config of `kit`."""
    config = changed(stored_config(kit), changes or {})
    federation = Federation(config, needs_of(config), stored_schema(kit).task)
    terms = federation.terms(federation.network())
    return announce(round_number, terms, bytes(range(32)), b"nonce", signer)
