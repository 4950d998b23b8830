"""Finds a user's own rule, model or attack from a `package.module:name` reference."""

import importlib
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from fedveil_core.errors import InputError, users_code

_adopted: dict[str, Callable[..., Any]] = {}
"""Plug-ins from the script or notebook that started this process, which cannot be imported here."""


def is_reference(name: str) -> bool:
    """Whether `name` has the form `package.module:name`, and so means a user's own code."""
    return re.fullmatch(r"\w+(\.\w+)*:\w+", name) is not None


def load_plugin(reference: str, key: str) -> Callable[..., Any]:
    """Import the callable that the config key `key` refers to; the working folder is searched last."""
    if reference in _adopted:
        return _adopted[reference]
    module_name, attribute = reference.split(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    with users_code(f'{key} = "{reference}": cannot import {module_name}, as that'):
        module = importlib.import_module(module_name)
    found = getattr(module, attribute, None)
    if not callable(found):
        raise InputError(f'{key} = "{reference}": {module_name} has no function or class "{attribute}".')
    return found


def defined_in_main(*names: str) -> dict[str, Callable[..., Any]]:
    """Those of `names` that refer to the running script or notebook, for `adopt_plugins` elsewhere."""
    return {name: load_plugin(name, "plug-in") for name in names if name.startswith("__main__:")}


def adopt_plugins(plugins: dict[str, Callable[..., Any]]) -> None:
    _adopted.update(plugins)
