"""A federation's own certificate authority."""

import datetime
import ipaddress
from collections.abc import Sequence

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedveil_core.errors import FedveilError
from fedveil_proto.transport.channels import RENEW, Credentials
from fedveil_proto.transport.service import Peer

_PEM = serialization.Encoding.PEM
_USES = {
    "client": [ExtendedKeyUsageOID.CLIENT_AUTH],
    "probe": [ExtendedKeyUsageOID.CLIENT_AUTH],
    "keyholder": [ExtendedKeyUsageOID.SERVER_AUTH],
    "server": [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH],
}


class Authority:
    """Its private key lives in this object alone, so nobody can issue a certificate later."""

    def __init__(self, *, days: int = 365, now: datetime.datetime | None = None) -> None:
        now = now or datetime.datetime.now(datetime.UTC)
        # A day's allowance for machines whose clocks are behind.
        self._valid = now - datetime.timedelta(days=1), now + datetime.timedelta(days=days)
        self._key = new_key()
        self._name = _name(f"fedveil authority {x509.random_serial_number():x}"[:48])
        builder = self._builder(self._name, self._key.public_key(), authority=True)
        self.certificate = builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)

    def issue(self, peer: Peer, hosts: Sequence[str] = ()) -> Credentials:
        """Make a key too, which is for parties that all run on this machine."""
        key = new_key()
        return Credentials(self.certificate, self.certify(peer, key.public_key(), hosts), private_pem(key))

    def certify(self, peer: Peer, key: ec.EllipticCurvePublicKey, hosts: Sequence[str] = ()) -> bytes:
        return (
            self._builder(_name(peer.common_name), key, authority=False)
            .add_extension(x509.ExtendedKeyUsage(_USES[peer.role]), False)
            .add_extension(x509.SubjectAlternativeName(map(_host, [peer.tls_name, *hosts])), False)
            .sign(self._key, hashes.SHA256())
            .public_bytes(_PEM)
        )

    def _builder(
        self, subject: x509.Name, public: ec.EllipticCurvePublicKey, *, authority: bool
    ) -> x509.CertificateBuilder:
        """With the extensions that RFC 5280 asks for, without which strict verifiers refuse a certificate."""
        usage = x509.KeyUsage(
            digital_signature=not authority,
            key_cert_sign=authority,
            crl_sign=False,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            encipher_only=False,
            decipher_only=False,
        )
        return (
            x509.CertificateBuilder(self._name, subject, public, x509.random_serial_number(), *self._valid)
            .add_extension(x509.BasicConstraints(authority, 0 if authority else None), True)
            .add_extension(usage, True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False)
        )


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def private_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def public_key_of(certificate: bytes) -> str:
    """In hexadecimal. Raises `ValueError` unless it is of the kind that parties make."""
    try:
        parsed = x509.load_pem_x509_certificate(certificate)
        key = parsed.public_key()
    except (UnsupportedAlgorithm, x509.InvalidVersion) as error:
        raise ValueError(error) from None
    # TLS would trust a second certificate in the same text, and no fingerprint would cover its key.
    if parsed.public_bytes(_PEM) != certificate:
        raise ValueError("a certificate has other text beside it")
    if not (isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)):
        raise ValueError("the key is not on the curve P-256")
    return key.public_bytes(serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint).hex()


def expiry_of(certificate: bytes) -> datetime.datetime:
    return x509.load_pem_x509_certificate(certificate).not_valid_after_utc


def identify(certificate: bytes, authority: bytes) -> Peer:
    """Return whose certificate this is, or say why `authority` does not vouch for it."""
    try:
        leaf = x509.load_pem_x509_certificate(certificate)
        leaf.verify_directly_issued_by(x509.load_pem_x509_certificate(authority))
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
        raise FedveilError(
            "certificate mismatch: it was not issued by this federation's authority."
        ) from None
    start, end = leaf.not_valid_before_utc, leaf.not_valid_after_utc
    now = datetime.datetime.now(datetime.UTC)
    if not start <= now <= end:
        raise FedveilError(
            f"the certificate {'has expired' if now > end else 'is too new'}: it is valid only from "
            f"{start:%Y-%m-%d} to {end:%Y-%m-%d}. {RENEW}"
        )
    return Peer.from_common_name(str(leaf.subject.get_attributes_for_oid(NameOID.COMMON_NAME)[0].value))


def require_own_key(credentials: Credentials) -> None:
    """Refuse a private key that is damaged, or belongs to another certificate."""
    try:
        public = serialization.load_pem_private_key(credentials.key, None).public_key()
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise FedveilError("the private key is damaged.") from None
    if public != x509.load_pem_x509_certificate(credentials.certificate).public_key():
        raise FedveilError("certificate mismatch: the private key belongs to another certificate.")


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        return x509.DNSName(host)
