"""Finds a user's own rule, model or attack from a `package.module:name` reference."""

import importlib
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from fedveil_core.errors import InputError, as_input_error


def is_reference(name: str) -> bool:
    """Whether `name` has the form `package.module:name`, and so means a user's own code."""
    return re.fullmatch(r"\w+(\.\w+)*:\w+", name) is not None


def load_plugin(reference: str, key: str) -> Callable[..., Any]:
    """Import the callable that the config key `key` refers to; the working folder is searched last."""
    module_name, attribute = reference.split(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    with as_input_error(f'{key} = "{reference}": cannot import {module_name}'):
        module = importlib.import_module(module_name)
    found = getattr(module, attribute, None)
    if not callable(found):
        raise InputError(f'{key} = "{reference}": {module_name} has no function or class "{attribute}".')
    return found
