"""One party's certificate and private key, as files."""

from pathlib import Path

from fedveil_core.errors import InputError
from fedveil_core.storage.files import write_atomically
from fedveil_proto.transport.channels import Credentials

_FILES = {"authority": "authority.pem", "certificate": "certificate.pem", "key": "key.pem"}


def save_credentials(folder: Path, credentials: Credentials) -> None:
    for field, name in _FILES.items():
        write_atomically(folder / name, getattr(credentials, field), secret=field == "key")


def load_credentials(folder: Path) -> Credentials:
    try:
        return Credentials(**{field: (folder / name).read_bytes() for field, name in _FILES.items()})
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.") from error
