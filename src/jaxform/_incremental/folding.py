"""The arrays of the values that no argument has gone into."""

from __future__ import annotations

import jax
import numpy as np

from jaxform import Transform
from jaxform._analysis.families import DRAWS
from jaxform._zeros.known import is_numeric
from jaxform.graph import Value

# No array of more elements than this is made while tracing.
_LARGEST = 2**22
# A value is followed back through at most this many operations.
_LONGEST_CHAIN = 64


class Constants:
    """Computes each when it is first asked for."""

    def __init__(self) -> None:
        self._is_cheap: dict[Value, bool] = {}
        self._arrays: dict[Value, np.ndarray] = {}

    def get(self, value: Value) -> np.ndarray | None:
        """None if it depends on an argument, or would take much work."""
        return self._computed(value) if self._can_compute(value, 0) else None

    def _can_compute(self, value: Value, depth: int) -> bool:
        node = value.producer
        if node is None:
            is_concrete = not (
                value.constant is None or isinstance(value.constant, jax.core.Tracer)
            )
            return is_concrete and is_numeric(value)
        if value not in self._is_cheap:
            is_plain = node.op.kind is None and node.op.primitive.name not in DRAWS
            is_small = all(is_numeric(x) and x.type.size <= _LARGEST for x in node.outputs)
            self._is_cheap[value] = (
                is_plain
                and is_small
                and depth < _LONGEST_CHAIN
                and all(self._can_compute(x, depth + 1) for x in node.inputs)
            )
        return self._is_cheap[value]

    def _computed(self, value: Value) -> np.ndarray:
        node = value.producer
        if node is None:
            return np.asarray(value.constant, value.type.dtype)
        if value not in self._arrays:
            with jax.core.eval_context():
                operands = [jax.device_put(self._computed(x)) for x in node.inputs]
                results = node.op.using(Transform()).run(*operands)
            self._arrays.update(zip(node.outputs, map(np.asarray, results), strict=True))
        return self._arrays[value]
