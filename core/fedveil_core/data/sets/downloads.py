"""The official files of the named data sets, fetched once into the cache."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

import pooch

from fedveil_core.errors import InputError
from fedveil_core.storage.cache import Stamp, cache_folder, stamp

_RETRIES = 3


@dataclass(frozen=True)
class RemoteFile:
    name: str
    url: str
    sha256: str


OFFICIAL_FILES = {
    "diabetes": [
        RemoteFile(
            "cdc-diabetes-health-indicators.csv",
            "https://archive.ics.uci.edu/static/public/891/data.csv",
            "9f71fda9d4ae5f4878c99b9233b6a16accfa9a17c194116a6b78100540934964",
        )
    ],
    "mnist": [
        RemoteFile(name, f"https://storage.googleapis.com/cvdf-datasets/mnist/{name}", sha256)
        for name, sha256 in {
            "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        }.items()
    ],
    "cifar10": [
        RemoteFile(
            "cifar-10-binary.tar.gz",
            "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
            "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        )
    ],
}


def fetch(name: str) -> Path:
    """Return the data set's checked file, or the folder of its files, downloading what is missing."""
    folder, files = cache_folder() / name, OFFICIAL_FILES[name]
    missing = [file for file in files if not _is_intact(folder / file.name, file.sha256)]
    source = pooch.Pooch(
        folder,
        base_url="",
        registry={file.name: f"sha256:{file.sha256}" for file in files},
        urls={file.name: file.url for file in files},
        retry_if_failed=_RETRIES,
    )
    for at, file in enumerate(missing):
        try:
            source.fetch(file.name, downloader=pooch.HTTPDownloader(progressbar=True, timeout=20))
        except (OSError, ValueError) as error:
            wanted = "".join(f"\n  {other.url}\n    as {folder / other.name}" for other in missing[at:])
            raise InputError(
                f"cannot download {name}: {_cause(error, folder / file.name)}.\n"
                f"Set data.path to a copy that you have, or fetch it elsewhere and save{wanted}"
            ) from error
    return folder if len(files) > 1 else folder / files[0].name


def _cause(error: Exception, target: Path) -> str:
    if not isinstance(error, OSError):
        return "what arrived does not have the official file's SHA-256 checksum, and was discarded"
    if error.filename or error.errno:
        return f"cannot write to {target.parent} ({error.strerror}); FEDVEIL_CACHE chooses another folder"
    response = getattr(error, "response", None)
    lost = "there is no connection, or it breaks off"
    cause = lost if response is None else f"the server answered {response.status_code}"
    return cause + (f", and {target} has the wrong checksum" if os.path.exists(target) else "")


def _is_intact(path: Path, sha256: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK) and _checksum(stamp(path)) == sha256


@functools.lru_cache(maxsize=16)
def _checksum(file: Stamp) -> str:
    return str(pooch.file_hash(str(file.path)))
