"""The task of rows that need no `loss`: dicts with `labels`, as Hugging Face has them, or padded pairs."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from fedveil_core.errors import InputError

_ADVICE = "Give a function loss(model, batch) that returns one number for each row."


def loss(model: nn.Module, batch: Any) -> Tensor:
    """The model's own loss of the batch, if it returns one, and otherwise its logits' cross-entropy."""
    output, labels = _run(model, batch)
    if (own := _field(output, "loss")) is not None:
        return own
    if (logits := _class_logits(output, labels)) is None:
        raise InputError(
            f"the model returns no `loss`, nor a logit for each class of these labels.\n{_ADVICE}"
        )
    return nn.functional.cross_entropy(logits.float(), labels.long())


def metrics(model: nn.Module, batches: Iterable[Any]) -> dict[str, float]:
    """The accuracy, if each row has one class."""
    right = rows = 0
    for batch in batches:
        output, labels = _run(model, batch)
        if (logits := _class_logits(output, labels)) is None:
            return {}
        right, rows = right + int((logits.argmax(dim=1) == labels).sum()), rows + len(labels)
    return {"accuracy": right / rows}


def _run(model: nn.Module, batch: Any) -> tuple[Any, Tensor]:
    """The model's output, and the labels."""
    if isinstance(batch, tuple | list) and len(batch) == 2:
        inputs, labels = batch
    elif isinstance(batch, Mapping) and (key := next((k for k in ("labels", "label") if k in batch), None)):
        inputs, labels = {name: each for name, each in batch.items() if name != key}, batch[key]
    else:
        raise InputError(f"a batch of these rows has no `labels`, and is no pair (x, y).\n{_ADVICE}")
    if not isinstance(inputs, Mapping):
        return model(inputs), labels
    # A data set may keep the text beside its tokens.
    tensors = {name: each for name, each in inputs.items() if isinstance(each, Tensor)}
    takes = inspect.signature(model.forward).parameters
    if any(each.kind is each.VAR_KEYWORD for each in takes.values()):
        return model(**tensors, labels=labels), labels
    if takes.keys().isdisjoint(tensors):
        return model(inputs), labels
    wanted = {name: each for name, each in (tensors | {"labels": labels}).items() if name in takes}
    return model(**wanted), labels


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _class_logits(output: Any, labels: Tensor) -> Tensor | None:
    logits = output if isinstance(output, Tensor) else _field(output, "logits")
    if isinstance(logits, Tensor) and logits.ndim == len(labels) == 1:
        # A model that squeezes its output drops the axis of a single row.
        logits = logits[None]
    has_classes = isinstance(logits, Tensor) and logits.ndim == 2 and logits.shape[1] > 1
    return logits if has_classes and labels.ndim == 1 and not labels.is_floating_point() else None
