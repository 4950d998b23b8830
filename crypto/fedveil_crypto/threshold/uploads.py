"""An upload: ciphertexts, and last an attestation with the client's signature and proof."""

import hashlib
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import SupportsBytes

import numpy as np
from google.protobuf.message import DecodeError

from fedveil_core.arrays import Floats, Ints
from fedveil_crypto.ckks.wire import Malformed
from fedveil_crypto.pki.signatures import SIGNATURE_BYTES, is_signed_by, sign
from fedveil_crypto.randomness import SecureRandom
from fedveil_crypto.threshold import noise, proofs, ring
from fedveil_crypto.threshold.encoding import LONGEST, SHORTEST, Encoding
from fedveil_crypto.threshold.keys import PublicKey, digest_of
from fedveil_crypto.threshold.ring import POLYNOMIAL_BYTES, PRIMES, N, Residues
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.channels import Credentials
from fedveil_proto.transport.service import Peer

Uploads = Mapping[str, Sequence[SupportsBytes]]
"""By client, its ciphertexts, wherever they are stored."""

CIPHERTEXT_BYTES = 2 * POLYNOMIAL_BYTES


@dataclass(frozen=True)
class Turn:
    """What a client signs beside its ciphertexts and their norm. `model` is the hash of the global model."""

    client: str
    round: int
    model: bytes
    samples: int


def upload_bytes(encoding: Encoding) -> int:
    """The most that an upload's parts take, with their framing."""
    attestation = proofs.proof_bytes(encoding.secret_norms) + SIGNATURE_BYTES
    return encoding.chunks * (CIPHERTEXT_BYTES + 8) + attestation


def encrypt_update(
    key: PublicKey,
    encoding: Encoding,
    update: Floats,
    turn: Turn,
    credentials: Credentials,
    bound: float | None = None,
) -> Iterator[bytes]:
    """Yield the parts of an upload. `bound` is as for `Encoding.encode`."""
    return encrypt_message(key, encoding, *encoding.encode(update, bound), turn, credentials)


def encrypt_message(
    key: PublicKey, encoding: Encoding, message: Ints, norm: float, turn: Turn, credentials: Credentials
) -> Iterator[bytes]:
    random, relation, digest = SecureRandom(), _relation(key, encoding), hashlib.sha256()
    secrets = []
    for chunk in message:
        secrets.append(np.concatenate([noise.ternary(random), noise.errors(random, 2), chunk[None]]))
        digest.update(ciphertext := ring.to_bytes(ring.reduce(relation.image(secrets[-1]))))
        yield ciphertext
    statement = _statement(key, turn, norm, digest.digest())
    proof, signature = proofs.prove(relation, secrets, statement), sign(statement, credentials)
    yield pb.Attestation(norm=norm, proof=proof, signature=signature).SerializeToString()


def declared_norm(parts: Sequence[SupportsBytes], encoding: Encoding) -> float:
    """Nothing is checked here but the form."""
    return _attestation(parts, encoding).norm


def check_upload(
    key: PublicKey, encoding: Encoding, parts: Sequence[bytes], turn: Turn, authority: bytes
) -> str | None:
    """The check that the upload fails, if any: `form`, `signature` or `proof`. None needs a secret."""
    try:
        attestation, digest = _attestation(parts, encoding), hashlib.sha256()
        ciphertexts = []
        for at in range(encoding.chunks):
            digest.update(content := parts[at])
            ciphertexts.append(ring.from_bytes(content, 2))
    except Malformed:
        return "form"
    statement = _statement(key, turn, attestation.norm, digest.digest())
    if not is_signed_by(Peer("client", turn.client), statement, attestation.signature, authority):
        return "signature"
    return (
        None
        if proofs.verify(_relation(key, encoding), ciphertexts, statement, attestation.proof)
        else "proof"
    )


def load(ciphertext: SupportsBytes, primes: int = len(PRIMES)) -> Residues:
    """Both polynomials of a ciphertext that has passed `check_upload`, under the first few primes."""
    return np.frombuffer(bytes(ciphertext), "<u4").reshape(2, -1, N)[:, :primes].astype(np.int64)


def _attestation(parts: Sequence[SupportsBytes], encoding: Encoding) -> pb.Attestation:
    if len(parts) != encoding.chunks + 1:
        raise Malformed(f"{len(parts)} parts instead of {encoding.chunks} ciphertexts and an attestation")
    try:
        attestation = pb.Attestation.FromString(bytes(parts[-1]))
    except DecodeError:
        raise Malformed("its attestation cannot be read") from None
    if not (attestation.norm == 0 or SHORTEST <= attestation.norm <= LONGEST):
        raise Malformed("its declared norm is out of range")
    return attestation


def _relation(key: PublicKey, encoding: Encoding) -> proofs.Relation:
    """Encryption: c₀ = b·v + e₀ + gain·m, and c₁ = a·v + e₁."""
    gain = ring.constant(encoding.gain)

    def image(secrets: Ints) -> Ints:
        ciphertext = ring.multiply(key.spectra, ring.spectrum(secrets[0]))
        ciphertext += secrets[1:3, None]
        ciphertext[0] += gain * ring.lift(secrets[3])
        return ciphertext

    return proofs.Relation(image, encoding.secret_norms)


def _statement(key: PublicKey, turn: Turn, norm: float, ciphertexts: bytes) -> bytes:
    numbers = struct.pack("<IQd", turn.round, turn.samples, norm)
    return digest_of(b"fedveil upload 1", key.epoch, turn.client.encode(), turn.model, numbers, ciphertexts)
