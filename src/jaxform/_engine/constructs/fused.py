"""`Fused`: one operation that stands for a formula, and may be computed another way."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import cast, dataclass_transform

import jax
import jax.numpy as jnp

from jaxform._compat import jaxprs, primitives, sources, values
from jaxform._compat.primitives import Arrays, MappedAxes, Some

from ..model.box import Operand
from ..model.construct import Construct, register_construct
from ..model.frozen import Frozen, make_dataclass
from ..model.program import Body, Op


def _are_equal(first: Fused, second: object) -> bool:
    """Fields of 2 and 2.0, or of 0.0 and -0.0, are equal in Python but give other programs."""

    def exactly(x: object) -> object:
        if type(x) is tuple:
            return tuple(map(exactly, x))
        return repr(x) if isinstance(x, int | float | complex) else x

    def fields(x: object) -> list[object]:
        each = dataclasses.fields(x)  # type: ignore[arg-type]
        return [exactly(getattr(x, field.name)) for field in each if field.compare]

    return first is second or (type(first) is type(second) and fields(first) == fields(second))


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Fused(Frozen, abc.ABC):
    """An operation that is defined by a formula in plain JAX, and may have faster forms.

    A subclass is a frozen dataclass with hashable fields. An instance is called with arrays, or
    None for an operand that is absent, and gives a list of arrays. Every transform and exporter
    sees the formula as its body. If one changes it, the changed code takes the operation's place.

    Only `formula` is required. The other methods must compute what their defaults do.
    """

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        has_own_eq = "__eq__" in vars(cls)
        make_dataclass(cls, eq=True)
        if not has_own_eq:
            cls.__eq__ = _are_equal  # type: ignore[method-assign,assignment]

    @abc.abstractmethod
    def formula(self, *args: jax.Array) -> Arrays:
        """The results. It has no effects, and closes over no traced value."""

    def lower(self, platform: str, *args: jax.Array) -> Arrays:
        """The results, as they are compiled for a platform such as "cuda". No export uses it."""
        return self.formula(*args)

    def backward(self, platform: str, args: Some, results: Arrays, cotangents: Arrays) -> Some:
        """The cotangent of each float operand, and None for the others, as compiled for a platform.

        Override this to give `lower` a backward kernel. Both then also run under `vmap`, which
        maps them. Forward mode, higher derivatives and exports use the formula.
        """
        floats = {i: x for i, x in enumerate(args) if x is not None and _is_inexact(x)}
        outputs, vjp_fn = jax.vjp(_by_position(self.formula, args), floats)
        pairs = zip(outputs, cotangents, strict=True)
        (grads,) = vjp_fn([ct if _is_inexact(x) else values.zero_tangent(x) for x, ct in pairs])
        return [grads.get(i) for i in range(len(args))]

    def jvp(self, primals: Some, tangents: Some) -> tuple[Arrays, Some]:
        """The results and their tangents. A tangent that is zero is None, here and below."""
        if type(self).backward is not Fused.backward:
            results = self(*primals)
            saved = jax.lax.stop_gradient(results)
            changes = iter(_TangentKernel(self, len(primals))(*primals, *tangents, *saved))
            return results, [next(changes) if _is_inexact(x) else None for x in results]
        varied = {i: t for i, t in enumerate(tangents) if t is not None}
        point = {i: primals[i] for i in varied}
        return jax.jvp(_by_position(self.formula, primals), (point,), (varied,))

    def transpose(
        self, cotangents: Some, args: Sequence[jax.Array | jax.ShapeDtypeStruct | None]
    ) -> Some:
        """A cotangent for each operand. Those in which it is linear are given as their types."""
        linear = {i: x for i, x in enumerate(args) if isinstance(x, jax.ShapeDtypeStruct)}
        zeros = {i: jnp.zeros_like(x) for i, x in linear.items()}
        results, vjp_fn = jax.vjp(_by_position(self.formula, args), zeros)
        pairs = zip(results, cotangents, strict=True)
        (grads,) = vjp_fn([values.zero_tangent(x) if ct is None else ct for x, ct in pairs])
        return [grads.get(i) for i in range(len(args))]

    def batch(self, args: Some, axes: MappedAxes) -> Arrays:
        """The results under `vmap`, each with the new axis first."""
        if type(self).backward is not Fused.backward:
            return _Vmapped(self, tuple(axes))(*args)
        return jax.vmap(self.formula, tuple(axes))(*args)

    def __call__(self, *args: jax.Array | None) -> list[jax.Array]:
        arrays = values.vary_together([values.as_array(x) for x in args if x is not None])
        return fused_p.bind(*arrays, operation=self, present=tuple(x is not None for x in args))


class _Vmapped(Fused):
    """An operation under `vmap`, with its kernels."""

    operation: Fused
    axes: tuple[int | None, ...]

    def formula(self, *args: jax.Array) -> Arrays:
        return jax.vmap(self.operation.formula, self.axes)(*args)

    def lower(self, platform: str, *args: jax.Array) -> Arrays:
        return jax.vmap(functools.partial(self.operation.lower, platform), self.axes)(*args)

    def backward(self, platform: str, args: Some, results: Arrays, cotangents: Arrays) -> Some:
        each = lambda *parts: list(self.operation.backward(platform, *parts))
        grads = jax.vmap(each, (list(self.axes), 0, 0))(list(args), results, cotangents)
        return [
            x if x is None else x.sum(0) if axis is None else jnp.moveaxis(x, 0, axis)
            for x, axis in zip(grads, self.axes, strict=True)
        ]


class _TangentKernel(Fused):
    """From `count` operands, their tangents and the results to the float results' tangents."""

    operation: Fused
    count: int

    def formula(self, *args: jax.Array) -> Arrays:
        primals, tangents = args[: self.count], args[self.count : 2 * self.count]
        varied = {i: t for i, t in enumerate(tangents) if t is not None}
        point = {i: primals[i] for i in varied}
        _, changes = jax.jvp(_by_position(self.operation.formula, primals), (point,), (varied,))
        return [*filter(_is_inexact, changes)]

    def transpose(
        self, cotangents: Some, args: Sequence[jax.Array | jax.ShapeDtypeStruct | None]
    ) -> Some:
        count, remaining = self.count, iter(cotangents)
        primals, results = cast(Arrays, args[:count]), cast(Arrays, args[2 * count :])
        each = ((x, next(remaining) if _is_inexact(x) else None) for x in results)
        full = [jnp.zeros_like(x) if ct is None else ct for x, ct in each]
        grads = iter(_BackwardKernel(self.operation, count)(*primals, *results, *full))
        floats = [next(grads) if x is not None and _is_inexact(x) else None for x in primals]
        return [*[None] * count, *floats, *[None] * len(results)]

    def batch(self, args: Some, axes: MappedAxes) -> Arrays:
        size = next(
            x.shape[a] for x, a in zip(args, axes, strict=True) if x is not None and a is not None
        )
        mapped = (
            x if x is None else jax.lax.broadcast(x, [size]) if a is None else jnp.moveaxis(x, a, 0)
            for x, a in zip(args, axes, strict=True)
        )
        return _TangentKernel(_Vmapped(self.operation, (0,) * self.count), self.count)(*mapped)


class _BackwardKernel(Fused):
    """From `count` operands, the results and their cotangents to the float operands' cotangents."""

    operation: Fused
    count: int

    def formula(self, *args: jax.Array) -> Arrays:
        return self._run(functools.partial(Fused.backward, self.operation, ""), args)

    def lower(self, platform: str, *args: jax.Array) -> Arrays:
        return self._run(functools.partial(self.operation.backward, platform), args)

    def batch(self, args: Some, axes: MappedAxes) -> Arrays:
        return _MappedKernel(self, tuple(axes))(*args)

    def _run(self, backward: Callable[..., Some], args: Arrays) -> Arrays:
        middle, primals = (self.count + len(args)) // 2, [*args[: self.count]]
        grads = backward(primals, [*args[self.count : middle]], [*args[middle:]])
        types = lambda xs: [x if x is None else (x.shape, x.dtype.name) for x in xs]
        floats = [x if x is not None and _is_inexact(x) else None for x in primals]
        if types(grads) != types(floats):
            raise TypeError(
                f"{type(self.operation).__name__}.backward returned {types(grads)}, but must "
                f"return {types(floats)}."
            )
        return [x for x in grads if x is not None]


class _MappedKernel(Fused):
    """A backward kernel under `vmap`. Its own derivatives come from the formula."""

    operation: Fused
    axes: tuple[int | None, ...]

    formula, lower = _Vmapped.formula, _Vmapped.lower  # type: ignore[assignment]

    def batch(self, args: Some, axes: MappedAxes) -> Arrays:
        return _MappedKernel(self, tuple(axes))(*args)


def _is_inexact(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _by_position(fn: Callable[..., Arrays], args: Sequence[object]) -> Callable[..., Arrays]:
    """`fn` as a function of a dict that holds some of its arguments, by position."""
    return lambda some: list(fn(*(some.get(i, x) for i, x in enumerate(args))))


def _spread(items: Sequence[object], present: Sequence[bool]) -> list:
    remaining = iter(items)
    return [next(remaining) if is_present else None for is_present in present]


@functools.lru_cache(256)
def _traced(
    operation: Fused, present: tuple[bool, ...], types: tuple[values.Type, ...], *context: object
) -> jaxprs.Jaxpr:
    def flat(*arrays: jax.Array) -> Arrays:
        return list(operation.formula(*_spread(arrays, present)))

    name = type(operation).__name__
    jaxpr, consts = jaxprs.trace(flat, types, jaxprs.describe_function(name))
    if jaxprs.has_side_effects(jaxpr) or any(isinstance(x, values.Tracer) for x in consts):
        raise TypeError(
            f"{name}.formula has a side effect or closes over a traced value. Make the value an "
            "operand, and move the effect out."
        )
    return jaxprs.attach(jaxpr, consts)


def _types(
    types: tuple[values.Type, ...], *, operation: Fused, present: tuple[bool, ...]
) -> list[values.Type]:
    jaxpr = _traced(operation, present, types, jaxprs.trace_context())
    return [v.aval for v in jaxprs.parts(jaxpr).outputs]


def _lower(
    platform: str | None, arrays: Arrays, *, operation: Fused, present: tuple[bool, ...]
) -> Arrays:
    args = _spread(arrays, present)
    return list(operation.formula(*args) if platform is None else operation.lower(platform, *args))


def _jvp(
    primals: Arrays, tangents: Some, *, operation: Fused, present: tuple[bool, ...]
) -> tuple[Arrays, Some]:
    if all(t is None for t in tangents):
        results = operation(*_spread(primals, present))
        return results, [None] * len(results)
    return operation.jvp(_spread(primals, present), _spread(tangents, present))


def _transpose(
    cotangents: Some,
    defined: Some,
    types: Sequence[values.Type],
    *,
    operation: Fused,
    present: tuple[bool, ...],
) -> Some:
    if all(ct is None for ct in cotangents):
        return [None] * len(defined)
    args = [values.as_struct(t) if x is None else x for x, t in zip(defined, types, strict=True)]
    grads = operation.transpose(cotangents, _spread(args, present))
    wanted = (ct for ct, is_present in zip(grads, present, strict=True) if is_present)
    return [ct if x is None else None for ct, x in zip(wanted, defined, strict=True)]


def _batch(
    arrays: Arrays, axes: MappedAxes, *, operation: Fused, present: tuple[bool, ...]
) -> tuple[Arrays, MappedAxes]:
    results = list(operation.batch(_spread(arrays, present), _spread(axes, present)))
    return results, [0] * len(results)


fused_p = primitives.define(
    "fused_operation", types=_types, lower=_lower, jvp=_jvp, transpose=_transpose, batch=_batch
)


class _FusedConstruct(Construct):
    def name(self, op: Op) -> str:
        return type(op.params["operation"]).__name__

    def bodies(self, op: Op) -> Sequence[Body]:
        """The formula's operations have the line of the call, so each line has its own jaxpr."""
        info = op._eqn.source_info
        with op._frame.site.restored(), op._eqn.ctx.manager, sources.attributed_to(info):
            key = op.params["operation"], op.params["present"], op.in_types
            jaxpr = _traced(*key, jaxprs.trace_context(), info.traceback)
        operands, results = range(len(op.inputs)), range(len(op.outputs))
        return [Body(op, jaxpr, "formula", operands=operands, results=results)]

    def apply(self, op: Op, *args: Operand) -> Sequence[Operand]:
        (body,) = op.bodies
        traced = body.trace(*args)
        is_plain = [*map(id, traced.operands[-len(args) :])] == [*map(id, args)]
        if is_plain and jaxprs.same_code(traced.jaxpr, body.jaxpr):
            return op.bind(*args)
        return traced.results(jaxprs.evaluate(traced.jaxpr, *traced.operands))


register_construct(fused_p, _FusedConstruct())
