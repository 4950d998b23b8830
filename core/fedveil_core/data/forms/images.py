"""Decodes image files into uint8 arrays of one shape, (channels, height, width)."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedveil_core.data.dataset import Dataset
from fedveil_core.data.forms.classes import index_labels
from fedveil_core.data.forms.folders import find_labelled_images
from fedveil_core.data.forms.scaling import MAX_VALUES
from fedveil_core.errors import InputError
from fedveil_core.storage.files import reading
from fedveil_core.storage.text import printable

MAX_PIXELS = 80_000_000

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
"""Some of Pillow's other formats start another program."""


def read_images(path: Path, shape: tuple[int, ...]) -> Dataset:
    """Read a folder that has a folder for each class."""
    notes: list[str] = []
    files, names, test_start = find_labelled_images(path, notes)
    labels, class_names = index_labels(np.array(names), len(files), str(path))
    pixels = decode_images(files, shape, path, notes)
    return Dataset(pixels, labels, class_names, test_start=test_start, notes=tuple(notes))


def common_shape(paths: Sequence[Path], pixels: int) -> tuple[int, ...]:
    """Grey if all images are, and of their own size if they share one of at most `pixels` a side."""
    files = [file for path in paths for file in find_labelled_images(path, []).files]
    sizes, channels = set(), 1
    for file in files:
        image = _open(file, (pixels, pixels))
        sizes.add(image.size if max(image.size) <= pixels else (pixels, pixels))
        channels = max(channels, len(image.getbands()))
        width, height = next(iter(sizes)) if len(sizes) == 1 else (pixels, pixels)
        _require_room(len(files), (channels, height, width), paths[0])
        if (channels, height, width) == (3, pixels, pixels):
            break
    return channels, height, width


def decode_images(
    files: Sequence[Path], shape: tuple[int, ...], folder: Path, notes: list[str]
) -> NDArray[np.uint8]:
    _require_room(len(files), shape, folder)
    channels, height, width = shape
    images, resized = np.empty((len(files), *shape), np.uint8), 0
    for at, file in enumerate(files):
        image = _open(file, (width, height)).convert("L" if channels == 1 else "RGB")
        resized += image.size != (width, height)
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        images[at] = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    if resized:
        notes.append(f"{folder}: images resized to {width}×{height} pixels: {resized:,} of {len(files):,}.")
    return images


def _require_room(count: int, shape: tuple[int, ...], folder: Path) -> None:
    if count * math.prod(shape) > MAX_VALUES:
        raise InputError(
            f"{folder}: {count:,} images of shape {shape} are more than the limit of {MAX_VALUES:,} values. "
            "Use fewer images, a lower data.pixels, or a factory that returns a Dataset."
        )


def _open(file: Path, wanted: tuple[int, int]) -> Image.Image:
    """The image as a viewer shows it: upright, on white, in 8-bit grey or RGB."""
    shown = printable(str(file))
    with reading(Path(shown)):
        stream = file.open("rb")
    try:
        with stream, warnings.catch_warnings(action="ignore"), Image.open(stream, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            # A large JPEG is decoded at a fraction of its size, which is several times faster.
            image.draft(None, (2 * max(wanted),) * 2)
            return _flattened(ImageOps.exif_transpose(image), shown)
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{shown} has more than {MAX_PIXELS:,} pixels, the limit. Shrink it.") from None
    except Exception as error:
        # Pillow's decoders raise many kinds of exception.
        raise InputError(f"{shown} is damaged, or is not an image. Replace or delete it.") from error


def _flattened(image: Image.Image, shown: str) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion would clip every level above 255 to white.
        levels = np.asarray(image)
        if image.mode == "F" or levels.min() < 0 or levels.max() >= 1 << 16:
            raise InputError(
                f"{shown} holds floats or more than 16 bits, whose scale only you know. Save it with 8 or 16 "
                'bits, or use data.name = "arrays".'
            )
        return Image.fromarray((levels / 257).round().astype(np.uint8))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)
