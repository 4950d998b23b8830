"""One encrypted round on bare updates, with every party in this process and every check on."""

import os
from collections.abc import Sequence

from fedveil_core.arrays import Floats
from fedveil_core.config import Config
from fedveil_core.costs import CostMeter
from fedveil_crypto.ckks.packing import Layout
from fedveil_crypto.ckks.parameters import plan_keys
from fedveil_crypto.ckks.scheme import Ckks, PublicKeys
from fedveil_crypto.keyholder.assembly import build_keyholder
from fedveil_crypto.pki.certificates import Authority
from fedveil_crypto.protocol.admission import answer_challenge, encrypt_update
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport import chunks
from fedveil_proto.transport.service import KEYHOLDER, SERVER, LocalLink
from fedveil_server.admission import Drop, Submission
from fedveil_server.backends.ckks.backend import EncryptedBackend
from fedveil_server.backends.ckks.keyholder_client import KeyHolderClient
from fedveil_server.cohort import OpenableCohort
from fedveil_server.rules import needs_of


class BareRound:
    """Making one generates the keys. `size` is the length of an update; its `layout` is flat by default."""

    def __init__(self, config: Config, size: int, layout: Layout | None = None) -> None:
        needs, meter = needs_of(config), CostMeter()
        plan = plan_keys(needs, config.model)
        self._names, self._layout = config.client_names, layout or Layout.flat(plan.parameters.slots, size)
        self.keyholder = build_keyholder(config, needs, Authority().issue(KEYHOLDER), log=None)
        self.calls = KeyHolderClient(LocalLink(self.keyholder.service, SERVER), meter)
        """The server's calls to the key holder."""
        self._backend = EncryptedBackend(
            plan,
            self._layout,
            {},
            self.calls,
            meter,
            settings=config.encryption,
            max_norm=config.aggregation.max_norm,
            clients=config.clients_per_round,
        )
        self._round = 1
        self.ckks = Ckks(plan.parameters, PublicKeys(self._backend.begin(self._round).public_key))
        """What a client has."""

    def next_round(self, names: Sequence[str]) -> None:
        """Go on to another round, with these clients. The config must not rotate the keys before it."""
        self._names, self._round = list(names), self._round + 1
        self._backend.begin(self._round)

    def upload(self, update: Floats) -> pb.Upload:
        """Encrypt an update, and pass it through a chunked transfer."""
        sent = pb.Upload(samples=1, ciphertexts=encrypt_update(self.ckks, self._layout, update))
        received = chunks.join(chunks.split(chunks.serialise(sent)), self._backend.upload_limit)
        return chunks.parse(received, pb.Upload)

    def admit(
        self, updates: Floats, uploads: list[pb.Upload]
    ) -> tuple[OpenableCohort | None, dict[str, Drop]]:
        """Challenge each client, and check its upload."""
        submissions = {}
        for name, update, upload in zip(self._names, updates, uploads, strict=False):
            seed = os.urandom(32)
            answer = answer_challenge(seed, update)
            submissions[name] = Submission(upload, list(upload.ciphertexts), seed=seed, projections=answer)
        return self._backend.admit(submissions, None)

    def close(self) -> None:
        self._backend.close()
