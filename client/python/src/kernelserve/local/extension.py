"""Finds the compiled extension, which only the package at the checkout's root has."""

import importlib
import importlib.util
from functools import cache
from typing import Any

from kernelserve._errors import Unavailable

_NAME = "_kernelserve"


def is_installed() -> bool:
    return importlib.util.find_spec(_NAME) is not None


@cache
def load() -> Any:
    if not is_installed():
        raise Unavailable(
            "this kernelserve is the client alone, and has no kernels to run in this process;"
            " run `pip install .` at the root of its checkout, or name a server"
        )
    try:
        return importlib.import_module(_NAME)
    except ImportError as error:
        raise Unavailable(f"cannot load the kernels that are installed: {error}") from error
