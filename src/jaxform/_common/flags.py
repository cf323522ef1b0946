"""Checking the options that are either on or off."""

import numpy as np


def check(**flags: object) -> None:
    """Refuse any value but a boolean. Python would take `"no"` for true, and `None` for false."""
    for name, value in flags.items():
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, not {value!r}.")
