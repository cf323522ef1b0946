"""`sparsify`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
from jax import Array, lax
from jax.experimental import sparse
from jax.extend.core import primitives

from jaxform import Box, Op, Transform, UnsupportedError, any_primitive, rule
from jaxform._common import promotion, trees
from jaxform._common.functions import is_jaxs, wrapping
from jaxform._common.trees import PyTree

from . import derivatives
from .box import Sparse, Zeros, unwrap
from .rules import RULES, clip, is_zero

_ASK = "To ask for a dense array, call jax.experimental.sparse.todense(x) in the function."


def _has_sparse(args: Sequence[Array | Box]) -> bool:
    return any(isinstance(x, Sparse) for x in args)


def _without_zeros(x: Array | Box) -> Any:
    return x.materialize() if isinstance(x, Zeros) else x


class Sparsify(Transform):
    traces_floats: ClassVar[bool] = False

    @rule(any_primitive)
    @promotion.standard()
    def first_order(self, op: Op, *args: Array | Box) -> Any:
        if op.primitive is lax.broadcast_in_dim_p and is_zero(op.inputs[0]):
            (type_,) = op.out_types
            if type_.sharding.mesh.empty and not type_.weak_type:
                return Zeros(type_.shape, type_.dtype)
        if not _has_sparse(args) or op.primitive.name not in RULES:
            return op(*args)
        if RULES[op.primitive.name] is not RULES["add"]:
            args = tuple(map(_without_zeros, args))
        try:
            result = RULES[op.primitive.name](op, *args)
        except NotImplementedError as error:
            raise UnsupportedError(f"JAX's sparse arrays cannot do this: {error} {_ASK}") from error
        if isinstance(result, Sparse) and not result.shape:
            return result.materialize()
        return op(*args) if result is None else result

    @rule(primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)
    def custom_derivative(self, op: Op, *args: Any) -> Any:
        if not _has_sparse(args):
            return op(*map(_without_zeros, args))
        if op.name == "relu" and is_jaxs(op):
            x = args[0].summed()
            return x.with_data(jax.nn.relu(x.data))
        return derivatives.apply(self, op, [*map(_without_zeros, args)])

    @rule(primitives.jit_p)
    def call(self, op: Op, *args: Array | Box) -> Any:
        """The bounds of `jnp.clip` are known to be constants only outside its call."""
        x = args[0] if op.name == "clip" and is_jaxs(op) else None
        clipped = clip(op, x, *args[1:]) if isinstance(x, Sparse) else None
        return op(*args) if clipped is None else clipped

    @rule(lax.scan_p, lax.while_p)
    def loop(self, op: Op, *args: Array | Box) -> Any:
        try:
            return op(*args)
        except UnsupportedError as error:
            if not str(error).startswith("Carry"):
                raise
            raise UnsupportedError(
                f"{str(error).partition(' of the loop')[0]} of this loop is sparse, and stores "
                f"more entries after each iteration, without end. {_ASK}"
            ) from None

    def unbox_operand(self, op: Op, box: Any) -> Any:
        if not isinstance(box, Sparse):
            return super().unbox_operand(op, box)
        raise UnsupportedError(
            f"{op.primitive.name} would fill in the zeros of a sparse array of shape {box.shape}, "
            f"or has no sparse form. {_ASK}"
        )

    def unbox_result(self, box: Any) -> Any:
        return _without_zeros(box)


def _call(fn: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    formats: set[type] = set()

    def box(x: PyTree) -> PyTree:
        if not isinstance(x, sparse.JAXSparse):
            return x
        if not isinstance(x, sparse.BCOO | sparse.BCSR):
            raise TypeError(
                f"sparsify takes BCOO and BCSR arrays, but got a {type(x).__name__}. Convert it."
            )
        formats.add(type(x))
        with promotion.standard():
            return Sparse.of(x.to_bcoo() if isinstance(x, sparse.BCSR) else x)

    def boxed(tree: PyTree) -> PyTree:
        is_leaf = lambda x: isinstance(x, sparse.JAXSparse) or trees.is_nnx(x)
        return jax.tree.map(box, tree, is_leaf=is_leaf)

    @promotion.standard()
    def unboxed(x: PyTree) -> PyTree:
        is_matrix = isinstance(x, Sparse) and x.bcoo.n_sparse == 2
        return (
            sparse.BCSR.from_bcoo(x.bcoo) if is_matrix and formats == {sparse.BCSR} else unwrap(x)
        )

    results = Sparsify()(boxed(fn))(*map(boxed, args), **{k: boxed(v) for k, v in kwargs.items()})
    return jax.tree.map(
        unboxed, results, is_leaf=lambda x: isinstance(x, Sparse) or trees.is_nnx(x)
    )


def sparsify(fn: Callable[..., PyTree]) -> Callable[..., Any]:
    """Let a function written for dense arrays take JAX's sparse `BCOO` and `BCSR` arguments.

    Results that are still sparse come back as `BCOO`, or as `BCSR` if they are matrices and all
    the sparse arguments were. An array becomes dense only where it meets a dense one of its own
    size, or where the function calls `jax.experimental.sparse.todense`.

    Raises:
        UnsupportedError: When the result is called, at an operation that would fill the zeros.
    """
    return wrapping(fn, _call)
