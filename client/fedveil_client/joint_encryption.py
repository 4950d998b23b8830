"""A client's encryption under the joint key of verifying key holders."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from fedveil_core.arrays import Floats
from fedveil_core.errors import InputError
from fedveil_crypto.threshold.encoding import Encoding
from fedveil_crypto.threshold.keys import PublicKey, require_endorsed
from fedveil_crypto.threshold.terms import mismatch
from fedveil_crypto.threshold.uploads import Turn, encrypt_update
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.channels import Credentials
from fedveil_proto.transport.service import Peer


@dataclass
class JointEncryption:
    """`terms` are those of the client's own config. `bound` gives a round's clip norm, if there is one."""

    name: str
    credentials: Credentials
    holders: Sequence[Peer]
    encoding: Encoding
    terms: str
    bound: Callable[[int], float | None]

    def adopt(self, signed: pb.SignedKey) -> pb.KeyScope:
        """Take up a key that every holder signed with these terms, and return what it may be used for."""
        require_endorsed(signed, self.holders, self.credentials.authority)
        if difference := mismatch(signed.terms, self.terms, "the key holders", "this client"):
            raise InputError(f"{difference}; nothing was encrypted.")
        self.key = PublicKey(signed.public_key)
        return signed.scope

    def encrypt(self, task: pb.Task, update: Floats, samples: int) -> Iterator[bytes]:
        turn = Turn(self.name, task.round, hashlib.sha256(task.model).digest(), samples)
        return encrypt_update(self.key, self.encoding, update, turn, self.credentials, self.bound(task.round))
