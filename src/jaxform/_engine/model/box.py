"""Values that stand for an array."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, ClassVar, TypeAlias, dataclass_transform

import jax
from jax.extend.core import JaxprEqn

from jaxform._compat import jaxprs, values

from .forms import Form
from .frozen import Frozen, make_dataclass

# A box whose `materialize` uses only these can be sliced and stacked one leaf at a time.
_ELEMENTWISE = frozenset(
    "abs add and complex convert_element_type copy cos div eq exp exp2 expm1 ge gt integer_pow le "
    "log log1p logistic lt max min mul ne neg not or pow pvary rsqrt select_n sign sin sqrt square "
    "stop_gradient sub tanh xor".split()
)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
class Box(Frozen):
    """A value that stands for one array, such as a sparse or low-rank matrix.

    A subclass is a frozen dataclass and a pytree. Declare a field that is not an array with
    `dataclasses.field(metadata={"static": True})`. Only `materialize` is required.
    """

    slices_by_leaf: ClassVar[bool] = False
    """Whether a slice along the first axis is always the box of that slice of each leaf."""

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        make_dataclass(cls, eq=False)
        jax.tree_util.register_dataclass(cls)

    def materialize(self) -> jax.Array:
        """The array that this box stands for."""
        raise NotImplementedError(f"{type(self).__name__} must define materialize().")

    @property
    def type(self) -> Any:
        """The shape and dtype of that array. Override this if `materialize` can raise."""
        return _type_of_form(Form.of(self), jaxprs.trace_context())

    def join(self, other: Any) -> tuple[Any, Any] | None:
        """This box and `other` in one common form, for a loop's carry or a branch's result.

        It is called only when the two differ in class, static fields or the types of their
        leaves. `other` is a box or an array. Each result must keep its own value, and may use
        only the form of the other one.

        Returns:
            `(new_self, new_other)`, or None to leave it to `other`. If neither joins, both
            are materialised, or refused if the transform has a rule for `any_primitive`.
        """
        return None

    def slice(self, index: jax.Array) -> Any:
        """A box or array for `self.materialize()[index]`, for use as the `xs` of a `scan`.

        By default its leaves are sliced wherever that provably gives the same, as it does for
        stacked int8 or low-rank weights. Any other box is materialised.
        """
        return self.materialize()[index]

    def stack(self) -> Any:
        """A box or array for the stacked outputs of a `scan`, or None for the default.

        `self` holds the boxes of all the steps: each leaf has gained a leading axis. By default
        it stays as it is wherever that provably gives the same, and is otherwise materialised.
        """
        return None


# What a rule takes and gives.
Operand: TypeAlias = jax.Array | Box


def materialize(x: Any) -> jax.Array:
    """The array that a `Box` stands for. Anything else is returned as it is."""
    while isinstance(x, Box):
        x = x.materialize()
    return x


def _trace_materialize(form: Form) -> tuple[jaxprs.Jaxpr, list[Any]]:
    info = jaxprs.describe_function("materialize")
    return jaxprs.trace(lambda *leaves: [materialize(form.take(iter(leaves)))], form.types, info)


@functools.lru_cache(maxsize=1024)
def _type_of_form(form: Form, settings: Any) -> Any:
    return _trace_materialize(form)[0].outvars[0].aval


def value_leaf(form: Form) -> int | None:
    """The index of the leaf that `materialize` returns as it is, if there is one."""
    try:
        jaxpr, consts = _trace_materialize(form)
    except Exception:  # A box may refuse to be materialised.
        return None
    leaves, (output,) = jaxprs.parts(jaxpr).inputs[len(consts) :], jaxprs.parts(jaxpr).outputs
    return next((i for i, leaf in enumerate(leaves) if leaf is output), None)


def is_box(x: object) -> bool:
    return isinstance(x, Box)


def type_of(x: Any) -> values.Type:
    """The JAX type of an array, or of the array that a box stands for."""
    return values.type_of(x.type if isinstance(x, Box) else x)


def is_leafwise(box: Box) -> bool:
    """Whether a part of the array is the box of the same part of each leaf."""
    if box.slices_by_leaf:
        return True
    form, shape = Form.of(box), box.type.shape
    if not form.types or any(type_.shape != shape for type_ in form.types):
        return False
    try:
        jaxpr, consts = _trace_materialize(form)
    except Exception:  # A box may refuse to be materialised. Then its shapes are all there is.
        return True
    return not any(values.type_of(c).shape for c in consts) and _is_elementwise(jaxpr)


def _is_elementwise(jaxpr: jaxprs.Jaxpr) -> bool:
    def holds(eqn: JaxprEqn) -> bool:
        name = eqn.primitive.name
        if name == "broadcast_in_dim":
            return not eqn.invars[0].aval.shape
        return _is_elementwise(eqn.params["jaxpr"]) if name == "jit" else name in _ELEMENTWISE

    return all(map(holds, jaxprs.parts(jaxpr).eqns))
