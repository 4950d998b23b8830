import datetime
import ssl

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store

from fedveil_core.errors import FedveilError
from fedveil_crypto.pki.certificates import Authority, identify
from fedveil_proto.transport.service import KEYHOLDER, SERVER, Peer

AUTHORITY = Authority(days=10)


def test_an_expired_certificate_says_so():
    past = Authority(days=10, now=datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=11))
    with pytest.raises(FedveilError, match="has expired: it is valid only from"):
        identify(past.issue(KEYHOLDER).certificate, past.certificate)


def test_only_the_authority_may_sign_certificates_and_each_names_its_issuers_key():
    root, leaf = map(
        x509.load_pem_x509_certificate, (AUTHORITY.certificate, AUTHORITY.issue(SERVER).certificate)
    )
    usages = [each.extensions.get_extension_for_class(x509.KeyUsage).value for each in (root, leaf)]
    assert [(usage.key_cert_sign, usage.digital_signature) for usage in usages] == [
        (True, False),
        (False, True),
    ]
    assert (
        leaf.extensions.get_extension_for_class(x509.AuthorityKeyIdentifier).value.key_identifier
        == root.extensions.get_extension_for_class(x509.SubjectKeyIdentifier).value.digest
    )
    verifier = PolicyBuilder().store(Store([root])).build_server_verifier(x509.DNSName(SERVER.tls_name))
    assert verifier.verify(leaf, []) == [leaf, root]


def test_openssl_in_strict_mode_completes_a_mutual_handshake(tmp_path):
    """Strict mode is Python's default from 3.13, and so what a site's own health probe may use."""
    there, back, ends = ssl.MemoryBIO(), ssl.MemoryBIO(), []
    for peer, serves in ((Peer("client", "client-1"), False), (SERVER, True)):
        folder = tmp_path / peer.role
        folder.mkdir()
        issued = AUTHORITY.issue(peer)
        for name in ("authority", "certificate", "key"):
            (folder / f"{name}.pem").write_bytes(getattr(issued, name))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if serves else ssl.PROTOCOL_TLS_CLIENT)
        context.verify_mode, context.verify_flags = ssl.CERT_REQUIRED, ssl.VERIFY_X509_STRICT
        context.load_verify_locations(folder / "authority.pem")
        context.load_cert_chain(folder / "certificate.pem", folder / "key.pem")
        pipes = (there, back) if serves else (back, there)
        ends.append(context.wrap_bio(*pipes, serves, None if serves else SERVER.tls_name))
    for end in ends:
        with pytest.raises(ssl.SSLWantReadError):
            end.do_handshake()
    for end in ends:
        end.do_handshake()
    assert ends[1].getpeercert()["subject"] == ((("commonName", "client/client-1"),),)
