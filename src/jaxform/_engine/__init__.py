"""The engine. Its public names are listed in `jaxform/__init__.py`."""

from . import constructs

__all__ = ["constructs"]
