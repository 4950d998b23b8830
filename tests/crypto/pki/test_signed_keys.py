from contextlib import suppress

import pytest
from cryptography import x509
from hypothesis import given
from hypothesis import strategies as st

from fedveil_core.errors import FedveilError
from fedveil_crypto.pki.certificates import Authority
from fedveil_crypto.pki.signed_keys import sign_public_key, verified_public_key
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.service import KEYHOLDER, SERVER

AUTHORITY = Authority()
CREDENTIALS = AUTHORITY.issue(KEYHOLDER)
SCOPE = pb.KeyScope(run=b"this run", first_round=3, last_round=4)


def signed_by(credentials):
    return sign_public_key(b"epoch", b"key", SCOPE, credentials)


def without_scope(signed):
    """As the first release signs."""
    signed.ClearField("scope")
    signed.ClearField("scope_signature")
    return signed


def test_only_the_key_holders_signature_vouches_for_a_public_key():
    assert verified_public_key(signed_by(CREDENTIALS), AUTHORITY.certificate) == (b"key", SCOPE)
    for signer, message in (
        (AUTHORITY.issue(SERVER), "not signed by"),
        (Authority().issue(KEYHOLDER), "mismatch"),
    ):
        with pytest.raises(FedveilError, match=message):
            verified_public_key(signed_by(signer), AUTHORITY.certificate)


@given(
    st.sampled_from(["epoch", "public_key", "certificate", "scope_signature"]),
    st.integers(0, 900),
    st.binary(max_size=4),
)
def test_a_tampered_signed_key_never_yields_another_key(field, at, patch):
    signed = signed_by(CREDENTIALS)
    value = getattr(signed, field)
    at %= len(value)
    setattr(signed, field, value[:at] + patch + value[at + 1 :])
    with suppress(FedveilError):
        assert (verified_public_key(signed, AUTHORITY.certificate), signed.epoch) == (
            (b"key", SCOPE),
            b"epoch",
        )


@pytest.mark.parametrize(("field", "value"), [("run", b"next run"), ("first_round", 1), ("last_round", 50)])
def test_the_run_and_the_rounds_cannot_be_changed(field, value):
    signed = signed_by(CREDENTIALS)
    setattr(signed.scope, field, value)
    with pytest.raises(FedveilError, match="signature is wrong"):
        verified_public_key(signed, AUTHORITY.certificate)


def test_the_scope_cannot_be_stripped():
    with pytest.raises(FedveilError, match="names no run"):
        verified_public_key(without_scope(signed_by(CREDENTIALS)), AUTHORITY.certificate)


def test_a_key_without_a_scope_passes_under_a_certificate_of_the_first_release(monkeypatch):
    add = x509.CertificateBuilder.add_extension
    monkeypatch.setattr(
        x509.CertificateBuilder,
        "add_extension",
        lambda self, value, critical: (
            self if isinstance(value, x509.KeyUsage) else add(self, value, critical)
        ),
    )
    signed = without_scope(signed_by(AUTHORITY.issue(KEYHOLDER)))
    assert verified_public_key(signed, AUTHORITY.certificate) == (b"key", None)
