"""Finds the image files in a folder, and the class of each."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fedveil_core.data.tables.text import listed
from fedveil_core.errors import InputError
from fedveil_core.storage.files import reading
from fedveil_core.storage.text import printable

MAX_FILES = 1_000_000
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")

_LITTER = ("__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini", "icon\r")
"""What file managers and archivers leave behind, beside names that begin with a dot."""
_HELD_OUT = ("test", "val", "valid", "validation")


class Labelled(NamedTuple):
    """`files[test_start:]` are the test images, if the folder sets any apart."""

    files: list[Path]
    labels: list[str]
    test_start: int | None


def visible_files(path: Path) -> list[Path]:
    """The file `path`, or the files at any depth below it, in an order that is the same on every system."""
    if not path.is_dir():
        return [path]
    files = []
    with reading(path):
        for file in _walk(path, ()):
            files.append(file)
            if len(files) > MAX_FILES:
                raise InputError(f"{path} holds more than {MAX_FILES:,} files, the limit. Use fewer.")
    return files


def find_images(path: Path, notes: list[str]) -> list[Path]:
    files = visible_files(path)
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    others = Counter(file.suffix.lower() for file in files if file.suffix.lower() not in IMAGE_SUFFIXES)
    if not images:
        raise InputError(f"{path} holds no image. Their names end in {', '.join(IMAGE_SUFFIXES)}.")
    if others:
        notes.append(
            f"{path}: files that end in {listed(list(others))} are not read as images, and were left out: "
            f"{others.total():,}."
        )
    return images


def find_labelled_images(path: Path, notes: list[str]) -> Labelled:
    """Each folder in `path`, or in its `train` and `test` folders, is a class."""
    if not path.is_dir():
        raise InputError(
            f"{path} is a file. Images come in a folder with a folder for each class: unpack it."
        )
    places = [file.relative_to(path).parts for file in find_images(path, notes)]
    tops = {place[0].lower() for place in places}
    test = next((name for name in _HELD_OUT if name in tops), None)
    # Beside other folders, and with no test folder, "train" is a class like "bus".
    depth = int("train" in tops and (test is not None or len(tops) == 1))
    depth *= any(len(place) > 2 for place in places)
    test_start = None
    if depth:
        if unused := sorted(tops - {"train", test}):
            notes.append(f"{path}: beside train and {test}, the images in {listed(unused)} were left out.")
        training, testing = ([each for each in places if each[0].lower() == top] for top in ("train", test))
        places, test_start = training + testing, len(training) if testing else None
    for place in places:
        if len(place) < depth + 2:
            raise InputError(
                f"{printable(str(path.joinpath(*place)))} lies in no class's folder. Move each image into a "
                f"folder that is named after its class, or out of {path}."
            )
    return Labelled([path.joinpath(*each) for each in places], [each[depth] for each in places], test_start)


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Links are followed, except back to a folder `above`."""
    if (real := folder.resolve()) in above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name.lower() in _LITTER:
            continue
        if entry.is_dir():
            yield from _walk(folder / entry.name, (*above, real))
        elif entry.is_file() or not os.path.exists(entry):
            # A broken link is kept, so that reading it names it.
            yield folder / entry.name
