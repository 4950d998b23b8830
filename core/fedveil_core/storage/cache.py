"""What is kept between runs, and how a changed file is told from an unchanged one."""

import os
from pathlib import Path
from typing import NamedTuple

import pooch

from fedveil_core.storage.files import reading


class Stamp(NamedTuple):
    """A file's path, size and time of last change: a cache key that changes when the file does."""

    path: Path
    size: int
    modified: int


def stamp(path: Path) -> Stamp:
    with reading(path):
        status = path.stat()
    return Stamp(path.absolute(), status.st_size, status.st_mtime_ns)


def cache_folder() -> Path:
    return Path(os.environ.get("FEDVEIL_CACHE") or pooch.os_cache("fedveil")).expanduser()
