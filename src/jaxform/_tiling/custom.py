"""Running a function of each element, or of each row, on a block with its custom derivative.

Its rule was written for the whole array's shape. So the rule is traced at that shape too, and its
equations are then run on the block.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal

from jaxform import Body, Op, Transform, UnsupportedError, stage
from jaxform._analysis.primitives import CUSTOM_DERIVATIVES, ELEMENTWISE, REDUCTIONS, names
from jaxform._common.functions import is_jaxs
from jaxform._common.trees import structs

from .blocks import vary

_SHAPELESS = names("broadcast_in_dim pvary")
_POINTWISE = ELEMENTWISE | names("copy stop_gradient")


@dataclasses.dataclass(frozen=True, eq=False)
class CustomCall:
    """A call with a custom derivative, as a function of a block of its operands.

    Attributes:
        whole: A program that holds only the call, at its original shapes.
        rows: If it is not elementwise, the shape that all its arrays start with and none mixes.
    """

    whole: Body
    rows: tuple[int, ...] | None

    def __call__(self, *args: Array) -> Array:
        (result,) = self.results(*args)
        return result

    def results(self, *args: Array) -> list[Array]:
        call = self.whole.ops[-1]
        varied = [i for i, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.floating)]

        def primal(*xs: Array) -> list[Array]:
            return _run(call.bodies[0], xs, self.rows, self._like(xs))

        def derivative(primals: Sequence[Array], others: Sequence[Array]) -> list[Array]:
            if not _is_local(self.derivative, self.rows):
                raise UnsupportedError(
                    f"A higher derivative of {call.name} at {call.source} mixes its rows, so "
                    "it cannot run on blocks. Leave this function out of jaxform.fuse."
                )
            return _run(self.derivative, [*primals, *others], self.rows, self._like(primals))

        def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[list, list]:
            outputs = derivative(primals, [tangents[i] for i in varied])
            return outputs[: len(call.outputs)], outputs[len(call.outputs) :]

        def backward(primals: Sequence[Array], cotangents: Sequence[Array]) -> tuple:
            grads = dict(zip(varied, derivative(primals, cotangents), strict=True))
            return tuple(map(grads.get, range(len(primals))))

        if call.kind == "custom_jvp":
            with_jvp = jax.custom_jvp(primal)
            with_jvp.defjvp(jvp)
            return with_jvp(*args)
        with_vjp = jax.custom_vjp(primal)
        with_vjp.defvjp(lambda *xs: (with_vjp(*xs), xs), backward)
        return with_vjp(*args)

    @staticmethod
    def _like(args: Sequence[Array]) -> Array:
        return max(args, key=jnp.ndim)

    @functools.cached_property
    def derivative(self) -> Body:
        """From the operands and tangents to results and tangents, or else the backward pass."""
        call = self.whole.ops[-1]
        types = structs(call.in_types)
        varied = [i for i, t in enumerate(types) if jnp.issubdtype(t.dtype, jnp.floating)]

        def of_floats(args: Sequence[Array]) -> Callable[..., list[Array]]:
            def fn(*floats: Array) -> list[Array]:
                by_index = dict(zip(varied, floats, strict=True))
                return self.whole(*(by_index.get(i, x) for i, x in enumerate(args)))

            return fn

        def jvp(args: Sequence[Array], tangents: list[Array]) -> object:
            return jax.jvp(of_floats(args), [args[i] for i in varied], tangents)

        def vjp(args: Sequence[Array], cotangents: list[Array]) -> object:
            return jax.vjp(of_floats(args), *(args[i] for i in varied))[1](cotangents)

        if call.kind == "custom_jvp":
            return stage(jvp, types, [types[i] for i in varied]).pruned()
        return stage(vjp, types, structs(call.out_types)).pruned()


def on_blocks(op: Op) -> CustomCall | None:
    """The call, if it has one float result, and neither it nor its rule mixes rows."""
    if (
        op.effects
        or len(op.outputs) != 1
        or not jnp.issubdtype(op.out_types[0].dtype, jnp.floating)
    ):
        return None
    largest = max((*op.in_types, *op.out_types), key=lambda type_: type_.ndim)
    is_elementwise = all(t.ndim in (0, op.out_types[0].ndim) for t in op.in_types)
    for rows in [None] * is_elementwise + [largest.shape[:-1]] * (largest.ndim > 1):
        if not _is_local(op.bodies[0], rows):
            continue
        call = _staged(op, rows)
        if is_jaxs(op):
            call = _OF_JAX.setdefault((op.name, op.in_types, rows, str(op.bodies[0].jaxpr)), call)
        try:
            if _is_local(call.derivative, rows):
                return call
        except Exception:  # A rule may raise. It then does so again, if it is ever needed.
            return call
    return None


# JAX's own functions are the same in every trace, so regions that call them can be equal.
_OF_JAX: dict[object, CustomCall] = {}


def _staged(op: Op, rows: tuple[int, ...] | None) -> CustomCall:
    plain = op.using(Transform())
    return CustomCall(stage(lambda *args: plain.bind(*args), *structs(op.in_types)), rows)


def _is_local(body: Body, rows: tuple[int, ...] | None) -> bool:
    """Whether each element of its results, or else each row, needs only that of its operands."""
    rank = len(rows or ())

    def holds(op: Op) -> bool:
        name = op.primitive.name
        if op.kind in CUSTOM_DERIVATIVES | {"call"}:
            return _is_local(op.bodies[0], rows)
        if name == "broadcast_in_dim" and op.in_types[0].ndim:
            kept = op.params["broadcast_dimensions"][: rank or None]
            return kept == tuple(range(rank or op.out_types[0].ndim))
        if name in REDUCTIONS:
            return rows is not None and all(axis >= rank for axis in op.params["axes"])
        return name in _POINTWISE | _SHAPELESS

    types = (v.aval for v in (*body.inputs, *(v for op in body.ops for v in op.outputs)))
    if rows and not all(t.shape[:rank] in ((), rows) for t in types):
        return False
    constants = body.constants.values()
    are_plain = (not jnp.ndim(x) and not isinstance(x, jax.core.Tracer) for x in constants)
    return all(are_plain) and all(map(holds, body.ops))


def _run(
    body: Body, args: Sequence[Array], rows: tuple[int, ...] | None, like: Array
) -> list[Array]:
    """A body, on the block that `like` is of. If it is elementwise, all arrays get that shape."""
    values = {**body.constants, **dict(zip(body.inputs, args, strict=True))}

    def read(atoms: Sequence[object]) -> list[Array]:
        arrays = (
            jnp.asarray(v.val, v.aval.dtype) if isinstance(v, Literal) else values[v] for v in atoms
        )
        return [vary(x if rows else jnp.broadcast_to(x, like.shape), like) for x in arrays]

    for op in body.ops:
        operands, name = read(op.inputs), op.primitive.name
        changes: dict[str, object] = dict.fromkeys(op.params.keys() & {"sharding", "out_sharding"})
        if rows and name == "broadcast_in_dim" and op.params["shape"]:
            changes["shape"] = *like.shape[: len(rows)], *op.params["shape"][len(rows) :]
        if op.kind == "call":
            results = _run(op.bodies[0], operands, rows, like)
        elif op.kind is not None:
            results = _staged(op, rows).results(*operands)
        elif name in _SHAPELESS and "shape" not in changes:
            results = operands
        else:
            results = op.bind(*operands, **changes)
        values.update(zip(op.outputs, results, strict=True))
    return read(body.outputs)
