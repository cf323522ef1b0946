"""Reading a memory budget, such as `"20 GB"`."""

from __future__ import annotations

import math
import numbers
import re

Memory = int | float | str

_TEXT = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:(?:([kmgt])(i?))?b)?\s*", re.I)


def in_bytes(memory: Memory) -> int:
    if isinstance(memory, str) and (match := _TEXT.fullmatch(memory)):
        number, prefix, is_binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        return round(float(number) * (1024 if is_binary else 1000) ** power)
    is_number = isinstance(memory, numbers.Real) and not isinstance(memory, bool)
    if is_number and 0 < float(memory) < 1:
        raise ValueError(
            f"memory is a number of bytes, and not a share such as {memory}. Multiply that by "
            "jaxform.amp.explain(...).stored_bytes."
        )
    if is_number and 0 <= float(memory) < math.inf:
        return int(memory)
    hint = ' Only TrainStep takes "auto".' if memory == "auto" else ""
    raise ValueError(
        f'memory must be a number of bytes, or text such as "20 GB" or "512 MiB", not {memory!r}.'
        + hint
    )
