"""Refuses a model for which DP-SGD could not bound what one row does."""

import numpy as np
import torch
from torch import nn

from fedveil_core.arrays import Floats
from fedveil_core.errors import InputError
from fedveil_core.models import Network
from fedveil_core.models.devices import seeded_torch
from fedveil_core.models.hooks import has_gradient_hooks
from fedveil_core.models.snapshot import Snapshot

_OR_UPDATE = 'or use dp.mechanism = "update"'


def require_separate_rows(network: Network) -> None:
    """Raise an `InputError` that names whatever needs a whole batch."""
    _refuse_batch_statistics(network)
    for name, parameter in network.predictor.named_parameters():
        if has_gradient_hooks(parameter):
            raise InputError(
                f'"{name}" has a gradient hook, which expects the gradient of a batch, and dp-sgd clips that '
                f"of each row.\nRemove the hook, {_OR_UPDATE}."
            )
    if network.couples_rows:
        raise InputError(
            "dp-sgd clips the gradient of each row, and loss(model, batch) gives one number for the batch.\n"
            f'Return one for each row, as reduction="none" does, {_OR_UPDATE} for a loss that couples rows.'
        )
    if network.traits.per_row and _mixes_rows(network):
        raise InputError(
            "one row's output or loss depends on the other rows of its batch, so dp-sgd cannot train it row "
            "by row.\nNormalise with torch.nn.GroupNorm, never over the batch, and take random numbers from "
            f"torch's default generator, {_OR_UPDATE}."
        )


def trial_weights(network: Network) -> Floats:
    """Its vector, perturbed. Weights that start at zero would hide what the layers before them do."""
    start, noise = network.vector(), np.random.default_rng(0).normal(size=network.size)
    return start + 0.1 * np.where(start == 0, np.sign(noise), noise * start)


def rounding_of(network: Network) -> float:
    """The relative error that rounding explains. GPUs may multiply float32 at a lower precision."""
    least = 1e-4 if network.device.type == "cpu" else 1e-3
    return max(least, *(torch.finfo(each.dtype).eps for each in network.predictor_parameters))


def _refuse_batch_statistics(network: Network) -> None:
    advice = f"{_OR_UPDATE}, which covers buffers too"
    # Opacus's validator passes frozen and affine=False BatchNorm, which still learn from private rows.
    for path, layer in network.train().predictor.named_modules():
        tracks = getattr(layer, "track_running_stats", False)
        if layer.training if tracks else isinstance(layer, nn.modules.batchnorm._BatchNorm):  # noqa: SLF001
            kind = getattr(layer, "original_name", type(layer).__name__)
            keep = " To keep pretrained statistics, call model.train() and then the layer's eval()."
            raise InputError(
                f'layer "{path}" is a {kind}, whose statistics mix private rows, so dp-sgd cannot bound '
                f"a row's influence.\nReplace it with torch.nn.GroupNorm, {advice}.{keep * tracks}"
            )
    for name in network.running.names:
        # The vectors of the power iteration, by their names in torch's two forms of spectral_norm.
        fix = (
            "If it belongs to spectral_norm, leave that out"
            if name.endswith(("_u", "_v"))
            else "Make it a constant or a parameter, normalise with torch.nn.GroupNorm"
        )
        raise InputError(
            f'training changes the buffer "{name}", and dp-sgd protects gradients only.\n{fix}, {advice}.'
        )


def _mixes_rows(network: Network) -> bool:
    """Whether a trial row's output changes with the rest of its batch."""
    # A collator pads two batches alike only if they hold the same rows.
    batches = ([0, 1, 2, 1], [0, 1, 2, 2]) if network.task.functions.collate else ([0, 1, 2], [0, 3, 4])
    rows, model, first = network.trial_rows(5), trial_weights(network), []
    snapshot = Snapshot(*network.train().children())
    for positions in batches:
        network.load_vector(model)
        with torch.enable_grad(), seeded_torch(network.device, 0):
            outputs = network.batch_outputs(network.batch(rows.take(np.array(positions))))
        first.append(outputs[0].detach().clone())
        snapshot.restore()
    return bool((first[0] - first[1]).norm() > rounding_of(network) * first[0].norm())
