"""How a pretrained model wants its pixels: their scale, their normalisation and the order of the channels.

The size is always `data.pixels`, so a model's own resizing, cropping and padding are left out.
"""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Preprocessing = Callable[[Tensor], Tensor]
"""Maps RGB images in [0, 1], of shape (n, 3, height, width), to a model's input."""

_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_LEFT_OUT = dict.fromkeys(["do_resize", "do_center_crop", "do_pad", "do_thumbnail", "apply_ocr"], False)

_log = logging.getLogger("fedveil.data")


def normalisation(files: Path) -> Preprocessing:
    """Subtract the mean and divide by the deviation that the model's folder states, or else ImageNet's."""
    statistics = _IMAGENET | _read(files / "preprocessor_config.json")
    mean, spread = (torch.tensor(statistics[key]).view(-1, 1, 1) for key in _IMAGENET)
    return lambda x: (x - mean) / spread


def image_processor(files: Path) -> Preprocessing | None:
    """The model's own image processor, or None if that does the same as `normalisation`."""
    if (processor := _processor(files)) is None:
        return None

    def process(x: Tensor) -> Tensor:
        options = {"do_convert_rgb": False, "input_data_format": "channels_first", "return_tensors": "pt"}
        return processor(list((255 * x).numpy()), **options)["pixel_values"].float()

    probe = torch.linspace(0, 1, 3 * 32 * 32).view(1, 3, 32, 32)
    own = process(probe)
    # A model that is not normalised may state null for its mean, which `normalisation` cannot read.
    with suppress(RuntimeError):
        if torch.allclose(own, normalisation(files)(probe), atol=1e-5):
            return None
    return process


def _processor(files: Path) -> Any:
    """Always the NumPy form of a processor, so that features do not depend on whether torchvision is here."""
    from transformers import AutoImageProcessor, ViTImageProcessorPil
    from transformers.image_processing_backends import PilBackend

    nested = _read(files / "processor_config.json").get("image_processor")
    if stated := nested or _read(files / "preprocessor_config.json"):
        with suppress(ImportError, ValueError):
            own = AutoImageProcessor.from_pretrained(files, backend="pil", trust_remote_code=False)
            if isinstance(own, PilBackend):
                vars(own).update(_LEFT_OUT)
                return own
        _log.warning(
            "warning: the image processor of %s has no form that fedveil can run. "
            "Only the rescaling and normalisation that it states are applied.",
            files,
        )
    elif timm := _read(files / "config.json").get("pretrained_cfg"):
        stated = {"image_mean": timm["mean"], "image_std": timm["std"]}
    else:
        return None
    # ViT's processor applies the usual settings, and does nothing else.
    usual = stated.keys() & {"do_rescale", "rescale_factor", "do_normalize", *_IMAGENET}
    settings: dict[str, Any] = _IMAGENET | {key: stated[key] for key in usual}
    return ViTImageProcessorPil(do_resize=False, **settings)


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}
