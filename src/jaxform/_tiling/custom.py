"""Running an elementwise function on a block without losing its custom derivative.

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
from jaxform._common.functions import is_jaxs
from jaxform._common.primitives import CUSTOM_DERIVATIVES, ELEMENTWISE, names

from .blocks import vary

_SHAPELESS = names("broadcast_in_dim pvary")
_POINTWISE = ELEMENTWISE | names("copy stop_gradient")


@dataclasses.dataclass(frozen=True, eq=False)
class CustomCall:
    """A call with a custom derivative, as a function of arrays that all have one shape.

    Attributes:
        whole: A program that holds only the call, at its original shapes.
    """

    whole: Body

    def __call__(self, *args: Array) -> Array:
        (result,) = self.results(*args)
        return result

    def results(self, *args: Array) -> list[Array]:
        call = self.whole.ops[-1]
        varied = [i for i, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.floating)]

        def primal(*xs: Array) -> list[Array]:
            return _run(call.bodies[0], xs, xs[0])

        def derivative(primals: Sequence[Array], others: Sequence[Array]) -> list[Array]:
            if not _is_elementwise(self.derivative):
                raise UnsupportedError(
                    f"A higher derivative of {call.name} at {call.source} is not elementwise, so "
                    "it cannot run on blocks. Leave this function out of jaxform.fuse."
                )
            return _run(self.derivative, [*primals, *others], primals[0])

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

    @functools.cached_property
    def derivative(self) -> Body:
        """From the operands and tangents to results and tangents, or else the backward pass."""
        call = self.whole.ops[-1]
        types = _types(call.in_types)
        varied = [i for i, t in enumerate(types) if jnp.issubdtype(t.dtype, jnp.floating)]

        def of_floats(args: Sequence[Array]) -> Callable[..., list[Array]]:
            def fn(*floats: Array) -> list[Array]:
                given = dict(zip(varied, floats, strict=True))
                return self.whole(*(given.get(i, x) for i, x in enumerate(args)))

            return fn

        def jvp(args: Sequence[Array], tangents: list[Array]) -> object:
            return jax.jvp(of_floats(args), [args[i] for i in varied], tangents)

        def vjp(args: Sequence[Array], cotangents: list[Array]) -> object:
            return jax.vjp(of_floats(args), *(args[i] for i in varied))[1](cotangents)

        if call.kind == "custom_jvp":
            return stage(jvp, types, [types[i] for i in varied]).pruned()
        return stage(vjp, types, _types(call.out_types)).pruned()


def elementwise_call(op: Op) -> CustomCall | None:
    """The call, if it has one float result, and both it and its rule are elementwise."""
    if len(op.outputs) != 1 or not jnp.issubdtype(op.out_types[0].dtype, jnp.floating):
        return None
    shape = op.out_types[0].shape
    if op.effects or any(len(t.shape) not in (0, len(shape)) for t in op.in_types):
        return None
    if not _is_elementwise(op.bodies[0]):
        return None
    key = op.name, op.in_types, str(op.bodies[0].jaxpr)
    call = _OF_JAX.setdefault(key, _staged(op)) if is_jaxs(op) else _staged(op)
    try:
        return call if _is_elementwise(call.derivative) else None
    except Exception:  # A rule may raise. It then does so again, if it is ever needed.
        return call


# JAX's own functions are the same in every trace, so regions that call them can be equal.
_OF_JAX: dict[object, CustomCall] = {}


def _staged(op: Op) -> CustomCall:
    plain = op.using(Transform())
    return CustomCall(stage(lambda *args: plain.bind(*args), *_types(op.in_types)))


def _types(types: Sequence[jax.core.ShapedArray]) -> list[jax.ShapeDtypeStruct]:
    return [
        jax.ShapeDtypeStruct(
            t.shape,
            t.dtype,
            weak_type=t.weak_type,
            sharding=None if t.sharding.mesh.empty else t.sharding,
            manual_axis_type=t.mat,
        )
        for t in types
    ]


def _is_elementwise(body: Body) -> bool:
    def holds(op: Op) -> bool:
        if op.kind in CUSTOM_DERIVATIVES | {"call"}:
            return _is_elementwise(op.bodies[0])
        if op.primitive.name == "broadcast_in_dim":
            return op.in_types[0].ndim in (0, op.out_types[0].ndim)
        return op.primitive.name in _POINTWISE | _SHAPELESS

    are_plain = (
        not jnp.ndim(x) and not isinstance(x, jax.core.Tracer) for x in body.constants.values()
    )
    return all(are_plain) and all(map(holds, body.ops))


def _run(body: Body, args: Sequence[Array], like: Array) -> list[Array]:
    """An elementwise body, on arrays that all have the shape of `like`."""
    values = {**body.constants, **dict(zip(body.inputs, args, strict=True))}

    def read(atoms: Sequence[object]) -> list[Array]:
        arrays = (
            jnp.asarray(v.val, v.aval.dtype) if isinstance(v, Literal) else values[v] for v in atoms
        )
        return [vary(jnp.broadcast_to(x, like.shape), like) for x in arrays]

    for op in body.ops:
        operands = read(op.inputs)
        if op.kind == "call":
            results = _run(op.bodies[0], operands, like)
        elif op.kind is not None:
            results = _staged(op).results(*operands)
        elif op.primitive.name in _SHAPELESS:
            results = operands
        else:
            results = op.bind(*operands, **{"sharding": None} if "sharding" in op.params else {})
        values.update(zip(op.outputs, results, strict=True))
    return read(body.outputs)
