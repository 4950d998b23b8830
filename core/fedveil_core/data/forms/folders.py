"""Finds the image files in a folder, and the class of each."""

import os
import re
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
_SPLITS = {"train": "train|training|trainval|trn", "test": "test|testing|tst|holdout|heldout"}
_SPLITS |= {"val": "val|valid|validation|validate|dev|eval|evaluation", "other": "pred|predict|unlabell?ed"}
"""The words by which a folder of each kind of split is known. The last kind is never used."""
_USUAL_NAMES = ("train", "test", "val", "valid", "validation")

Place = tuple[str, ...]
"""An image's path within the data's folder."""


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
    """Each folder in `path`, or in its folders of training and test images, is a class."""
    if not path.is_dir():
        raise InputError(
            f"{path} is a file. Images come in a folder with a folder for each class: unpack it."
        )
    places = [file.relative_to(path).parts for file in find_images(path, notes)]
    splits = _splits(path, places, notes)
    if not splits:
        _refuse_two_readings(path, places)
    parts = [[each for each in places if each[0].lower() == top.lower()] for top in splits] or [places]
    files, labels = [], []
    for part in parts:
        # Archives often hold a folder twice over, as in seg_train/seg_train/forest.
        doubled = all(len(each) > 3 and each[1] == each[0] for each in part)
        depth = 1 + doubled if splits else 0
        for place in part:
            if len(place) < depth + 2:
                raise InputError(
                    f"{printable(str(path.joinpath(*place)))} lies in no class's folder. Move each image "
                    f"into a folder that is named after its class, or out of {path}."
                )
            files.append(path.joinpath(*place))
            labels.append(place[depth])
    return Labelled(files, labels, len(parts[0]) if len(parts) > 1 else None)


def _splits(path: Path, places: list[Place], notes: list[str]) -> list[str]:
    """The folder of training images and any of test images, or none if the top folders are classes."""
    tops = {place[0].lower(): place[0] for place in places if len(place) > 1}.values()
    kinds = {top: _kind_of_split(top) for top in tops}
    found = set(kinds.values())
    nested = any(len(place) > 2 for place in places)
    # "train" may be a class like "bus", and so may "test tube" among many other classes.
    alone = nested and len(tops) == 1
    few_others = list(kinds.values()).count(None) <= 2 or (nested and "train" in map(str.lower, tops))
    if "train" not in found or not (alone or (found - {"train", None} and few_others)):
        return []
    chosen = []
    for kind in ("train", "test" if "test" in found else "val"):
        named = [top for top in tops if kinds[top] == kind]
        usual = [top for name in _USUAL_NAMES for top in named if top.lower() == name]
        if len(named) > 1 and not usual:
            raise InputError(
                f"{path} holds {listed(named)}, and only one can be the {kind} split. Merge them, or rename "
                f'the right one "{kind}".'
            )
        chosen += (usual or named)[:1]
    if unused := sorted({place[0] for place in places if place[0].lower() not in map(str.lower, chosen)}):
        notes.append(f"{path}: beside {listed(chosen)}, the images in {listed(unused)} were left out.")
    return chosen


def _kind_of_split(name: str) -> str | None:
    """By whole words, so that seg_train, TrainSet and train2017 are splits, and testis and valve are not."""
    words = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    for kind, word in _SPLITS.items():
        if re.search(rf"(?<![a-z])({word})(s|ion|ions)?(set|data|dataset|images|imgs)?(?![a-z])", words):
            return kind
    return None


def _refuse_two_readings(path: Path, places: list[Place]) -> None:
    """If all top folders hold the same folders, those may be the classes, under splits of unknown names."""
    inside: dict[str, set[str]] = {}
    for top, *below in places:
        inside.setdefault(top, set()).add(below[0] if len(below) > 1 else "")
    shared = set.intersection(*inside.values())
    mostly_shared = 2 * len(shared) >= len(set.union(*inside.values()))
    if len(inside) < 2 or len(shared) < 2 or "" in shared or not mostly_shared:
        return
    # A class's own folders are often splits, years, or numbered as batch1 and batch2 are.
    stems = {re.sub(r"(?<=\D)\d+$|^\d{4}$", "", name.lower()) for name in shared}
    numbered = len(stems) == 1 and not stems.pop().startswith(("class", "label"))
    own_splits = all(map(_kind_of_split, shared)) and all(len(place) == 3 for place in places)
    if own_splits or (numbered and not any(map(_kind_of_split, inside))):
        return
    raise InputError(
        f"{path}: each of the folders {listed(list(inside))} holds {listed(sorted(shared))}, so either could "
        'be the classes.\nIf the first are splits, name them "train" and "test". If they are sites, list '
        'them in data.sites. If they are the classes, move them into a new folder "train".'
    )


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
