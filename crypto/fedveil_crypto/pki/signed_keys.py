"""The key holder's signature on its CKKS public key, which the server relays and could swap or replay."""

import hashlib
import struct

from cryptography import x509

from fedveil_core.errors import FedveilError
from fedveil_crypto.pki.certificates import identify
from fedveil_crypto.pki.signatures import is_signed_by, sign
from fedveil_proto.fedveil_pb2 import KeyScope, Signature, SignedKey
from fedveil_proto.transport.channels import Credentials
from fedveil_proto.transport.service import KEYHOLDER

RUN_NAME_BYTES = 16


def sign_public_key(epoch: bytes, public_key: bytes, scope: KeyScope, credentials: Credentials) -> SignedKey:
    return SignedKey(
        epoch=epoch,
        public_key=public_key,
        certificate=credentials.certificate,
        signature=sign(_statement(epoch, public_key, None), credentials).value,
        scope=scope,
        scope_signature=sign(_statement(epoch, public_key, scope), credentials).value,
    )


def verified_public_key(signed: SignedKey, authority: bytes) -> tuple[bytes, KeyScope | None]:
    """Return the CKKS public key and what it may be used for, if the key holder signed both.

    A key holder of the first release signs no scope. That passes only with a certificate of that release,
    which has no key usage, so a server cannot strip the scope where the kits are newer.
    """
    if identify(signed.certificate, authority) != KEYHOLDER:
        raise FedveilError("the public key is not signed by the key holder; nothing was encrypted under it.")
    certificate = x509.load_pem_x509_certificate(signed.certificate)
    scope = signed.scope if signed.HasField("scope") else None
    if scope is None and any(isinstance(each.value, x509.KeyUsage) for each in certificate.extensions):
        raise FedveilError(
            "the public key names no run and no rounds; nothing was encrypted under it.\n"
            "The key holder must run a fedveil as new as the one that provisioned the kits."
        )
    value = signed.signature if scope is None else signed.scope_signature
    signature = Signature(certificate=signed.certificate, value=value)
    if not is_signed_by(KEYHOLDER, _statement(signed.epoch, signed.public_key, scope), signature, authority):
        raise FedveilError("the public key's signature is wrong; nothing was encrypted under it.")
    return signed.public_key, scope


def _statement(epoch: bytes, public_key: bytes, scope: KeyScope | None) -> bytes:
    digest = hashlib.sha256(public_key).digest()
    if scope is None:
        return b"fedveil CKKS public key 1\0" + digest + epoch
    # Only the last part has a free length, so no two scopes give the same bytes.
    rounds = struct.pack("<II", scope.first_round, scope.last_round)
    return b"fedveil CKKS public key 2\0" + digest + hashlib.sha256(scope.run).digest() + rounds + epoch
