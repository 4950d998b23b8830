"""Encrypted rounds on bare updates, with every party in this process and every check on."""

import hashlib
from collections.abc import Mapping

from fedveil_core.arrays import Floats
from fedveil_core.config import Config
from fedveil_core.costs import CostMeter
from fedveil_crypto.keyholder.service import KeyHolder
from fedveil_crypto.pki.certificates import Authority
from fedveil_crypto.protocol.announcements import require_announced
from fedveil_crypto.protocol.terms import Terms
from fedveil_crypto.protocol.upload import Turn, encrypt_update
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.service import SERVER, LocalLink, Peer, Tap
from fedveil_server.admission import Drop, Submission
from fedveil_server.backends.encrypted.backend import EncryptedBackend
from fedveil_server.backends.encrypted.holders import Holders
from fedveil_server.backends.encrypted.nonlinear import Circuits
from fedveil_server.cohort import OpenableCohort
from fedveil_server.rules import needs_of

NO_MODEL = hashlib.sha256(b"").digest()


class BareRound:
    """For updates of this `size`. `tap` is shown the calls to the holders."""

    def __init__(self, config: Config, size: int, tap: Tap | None = None) -> None:
        needs, meter = needs_of(config), CostMeter()
        self.names, self.authority = config.client_names, Authority()
        self.terms = Terms.of(config, needs, size, size)
        self.credentials = {name: self.authority.issue(Peer("client", name)) for name in self.names}
        self.keyholders = {
            name: KeyHolder(config, needs, name, self.authority.issue(Peer("keyholder", name)), None)
            for name in config.keyholder_names
        }
        self.holders = Holders(
            {name: LocalLink(each.service, SERVER, tap) for name, each in self.keyholders.items()}, meter
        )
        plan, local = self.terms.circuit_keys, config.encryption.scheduler is None
        circuits = Circuits(plan, local_workers=local) if plan else None
        self.backend = EncryptedBackend(
            self.terms, self.holders, meter, config.encryption, config.aggregation.max_norm, circuits
        )

    def begin(self, round_number: int) -> None:
        self.announcements = self.backend.begin(round_number)
        require_announced(
            self.announcements, round_number, self.terms, self.authority.certificate, "the clients"
        )

    def turn(self, name: str, samples: int = 1, model: bytes = NO_MODEL) -> Turn:
        return Turn(name, samples, model, self.announcements)

    def upload(self, name: str, update: Floats, samples: int = 1, model: bytes = NO_MODEL) -> Submission:
        """What this client sends, if it was sent the `model` with that hash."""
        turn = self.turn(name, samples, model)
        content = b"".join(encrypt_update(self.terms, turn, update, self.credentials[name]))
        return Submission(pb.Upload(samples=samples), content, len(content))

    def admit(self, uploads: Mapping[str, Submission]) -> tuple[OpenableCohort | None, dict[str, Drop]]:
        return self.backend.admit(dict(uploads), None)

    def close(self) -> None:
        self.backend.close()
