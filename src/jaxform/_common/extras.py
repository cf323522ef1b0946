"""Importing the libraries that only some subpackages need."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"jaxform.{extra} needs {module}. Install jaxform with its {extra!r} extra, "
            f'as in pip install ".[{extra}]" in its checkout.',
            name=error.name,
        ) from error
