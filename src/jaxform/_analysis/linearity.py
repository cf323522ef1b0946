"""The operands in which each primitive is linear, and so whether a whole program is.

A linear primitive has terms or factors. `add`, `pad` and `select_n` are linear in all their *terms*
together. `mul` and a matmul are linear in one *factor* at a time, while the other stays fixed.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxform import Body, Op
from jaxform._common import trees

from . import dataflow, primitives
from .matmuls import MATMULS
from .primitives import names

# These are linear in their terms.
ADDITIVE = primitives.EXACT_MOVES | names(
    "add add_any complex conj convert_element_type cumsum fft imag neg psum psum_invariant real "
    "reduce_precision reduce_scatter reduce_sum reduce_window_sum scatter-add scatter-sub "
    "select_n sub"
)
# The terms of those that also take indices.
_TERMS = {
    **dict.fromkeys(["dynamic_slice", "gather"], (0,)),
    "dynamic_update_slice": (0, 1),
    **dict.fromkeys(["scatter", "scatter-add", "scatter-sub"], (0, 2)),
}
# These are linear in any one of the listed operands.
FACTORS = {
    **dict.fromkeys([*MATMULS, "mul"], (0, 1)),
    **dict.fromkeys(["div", "select_and_gather_add", "select_and_scatter_add"], (0,)),
    "triangular_solve": (1,),
}
_TRANSPARENT = primitives.ELEMENTWISE | primitives.REDUCTIONS | primitives.CUMULATIVE


def terms(op: Op) -> Sequence[int]:
    """The operands in which an `ADDITIVE` operation is linear. The others say where those go."""
    if op.primitive.name == "select_n":
        return range(1, len(op.inputs))
    return _TERMS.get(op.primitive.name, range(len(op.inputs)))


class Degree(enum.Enum):
    """How a value depends on the chosen arguments. Adding a constant to it is not linear."""

    ZERO = enum.auto()
    CONSTANT = enum.auto()
    LINEAR = enum.auto()
    OTHER = enum.auto()

    @property
    def is_linear(self) -> bool:
        return self in (Degree.ZERO, Degree.LINEAR)

    @property
    def is_constant(self) -> bool:
        return self in (Degree.ZERO, Degree.CONSTANT)


def degrees(body: Body, inputs: Sequence[Degree]) -> list[Degree]:
    """The degree of each output."""
    return list(_Degrees().outputs(body, inputs))


class _Degrees(dataflow.Forward[Degree]):
    def of_constant(self, value: ArrayLike) -> Degree:
        if isinstance(value, jax.core.Tracer) or trees.is_key(value):
            return Degree.CONSTANT
        return Degree.CONSTANT if np.any(value) else Degree.ZERO

    def transfer(self, op: Op, operands: tuple[Degree, ...]) -> Sequence[Degree]:
        return [_of_primitive(op, operands)] * len(op.outputs)

    def join(self, op: Op, first: Degree, second: Degree) -> Degree:
        return _sum([first, second])

    def decided_by(self, op: Op, result: Degree, choice: Degree) -> Degree:
        return result if choice.is_constant else Degree.OTHER


def _sum(summands: Sequence[Degree]) -> Degree:
    nonzero = set(summands) - {Degree.ZERO}
    return Degree.OTHER if len(nonzero) > 1 else next(iter(nonzero), Degree.ZERO)


def _quantises(op: Op) -> bool:
    """Rounding to fewer bits than half precision has is a choice, and not an error."""
    is_narrow = op.primitive.name == "convert_element_type" and op.out_types[0].dtype.itemsize < 2
    return is_narrow or op.params.get("mantissa_bits", 7) < 7


def _of_primitive(op: Op, operands: Sequence[Degree]) -> Degree:
    name = op.primitive.name
    is_float = lambda t: jnp.issubdtype(getattr(t, "dtype", bool), jnp.inexact)
    if Degree.OTHER in operands:
        return Degree.OTHER
    if name in ADDITIVE and all(map(is_float, op.out_types)) and not _quantises(op):
        return _sum([operands[i] for i in terms(op)])
    linear = [i for i, degree in enumerate(operands) if degree is Degree.LINEAR]
    if not linear:
        is_zero = any(operands[i] is Degree.ZERO for i in FACTORS.get(name, ()))
        return Degree.ZERO if is_zero else Degree.CONSTANT
    if name in FACTORS:
        return Degree.LINEAR if len(linear) == 1 and linear[0] in FACTORS[name] else Degree.OTHER
    # A kernel that takes float16 cotangents is a true derivative, written for a loss scale.
    is_kernel = name not in _TRANSPARENT | ADDITIVE | names("sort top_k")
    is_half = any(op.in_types[i].dtype == jnp.float16 for i in linear)
    return Degree.LINEAR if is_kernel and is_half else Degree.OTHER
