"""`autocast`: the four passes in order, and the rules that carry out what they decide."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import ClassVar, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxform import Body, Box, Op, Transform, materialize, stage

from . import contents
from .decide.decisions import Decision, Decisions, Place
from .fuse.fusing import Fuse, may_fuse
from .kernels import fused, products
from .policy import Patterns, Policy
from .store import storage
from .store.plan import Mark, Plan

P = ParamSpec("P")
R = TypeVar("R")
Operand = Array | Box
Rule = Callable[..., Operand | Sequence[Operand]]

_UNCHANGED = Transform()


class Autocast(Transform):
    traces_floats: ClassVar[bool] = False
    accepts_boxes: ClassVar[bool] = False

    policy: Policy
    place: Place | None = None

    def evaluate(self, body: Body, *args: Array) -> Sequence[Array]:
        paths = body.paths if self.place is None else ()
        if self.place is None and self.policy.patterns:
            Decisions(body, self.policy, None, paths).warn_of_idle_patterns()
        if self.place is None and self.policy.fuse and may_fuse(contents.of_body(body)):
            body = stage(functools.partial(Fuse(self.policy).evaluate, body), *args)
        decided = Decisions(body, self.policy, self.place, paths)
        plan, rules = Plan(decided), {}
        for i, op in enumerate(body.ops):
            rule = self._rule(decided, plan, i)
            if plan.marks and any(v in plan.marks for v in op.outputs):
                rule = functools.partial(_marked, rule, [*map(plan.marks.get, op.outputs)])
            if rule is not None:
                rules[op] = rule
        return [*map(materialize, body.run(*args, rules=rules, regions=plan.regions))]

    def _rule(self, decided: Decisions, plan: Plan, index: int) -> Rule | None:
        op, held = decided.body.ops[index], decided.contents[index]
        checkpointed, decision = index in plan.checkpointed, decided.products.get(index)
        if decision and decision.reason is not None:
            return functools.partial(_kept, decision.reason.mark)
        if decision and fused.is_fused(op):
            return functools.partial(_fused, decision, checkpointed)
        if decision:
            stored = plan.stored_operands.get(index, ())
            return functools.partial(_product, decision, checkpointed, stored)
        if index in plan.early:
            return functools.partial(_on_rounded, self.policy.dtype)
        if index in decided.activations:
            return functools.partial(_activation, self.policy.dtype)
        if index in plan.streams:
            return functools.partial(_update, plan.streams[index])
        if held.undecided or held.lazy:
            place = decided.place_of(op, checkpointed=checkpointed and op.primitive.name == "jit")
            return functools.partial(_call, Autocast(self.policy, place))
        return functools.partial(_call, _UNCHANGED) if op.bodies else None


def _call(transform: Transform, op: Op, *args: Operand) -> Sequence[Array]:
    return op.using(transform)(*op.unbox(*args))


def _marked(
    rule: Rule | None, marks: Sequence[Mark | None], op: Op, *args: Operand
) -> list[Operand]:
    results = _listed(rule(op, *args) if rule else op(*args))
    return [mark(materialize(x)) if mark else x for mark, x in zip(marks, results, strict=True)]


def _listed(results: Operand | Sequence[Operand]) -> Sequence[Operand]:
    return results if isinstance(results, Sequence) else [results]


def _kept(mark: str, op: Op, *args: Operand) -> Array | Sequence[Array]:
    with jax.named_scope(mark):
        if fused.is_fused(op):
            return op.using(_UNCHANGED).bodies[0](*op.unbox(*args))
        return op(*args)


def _product(
    decision: Decision, checkpointed: bool, stored: Sequence[int], op: Op, *args: Operand
) -> Operand:
    dtype, arrays = decision.dtype, op.unbox(*args)
    if decision.is_tangent:
        return products.transposable(op, dtype, *arrays)
    for k in stored:
        arrays[k] = storage.stored_operand(arrays[k].astype(dtype))
    if not decision.is_narrow:
        name = products.LOGITS if decision.is_logit else products.TOTAL
        return products.accumulating(op, dtype, name, *arrays)
    narrow = products.accumulating(op, dtype, products.NARROW, *arrays)
    return _widened(narrow, op.out_types[0], checkpointed)


def _fused(decision: Decision, checkpointed: bool, op: Op, *args: Operand) -> list[Operand]:
    arrays = op.unbox(*args)
    for k in range(contents.factors(op)):
        arrays[k] = arrays[k].astype(decision.dtype)
        if checkpointed:  # The kernel's backward pass reads them as they are.
            arrays[k] = storage.stored_operand(arrays[k])
    pairs = zip(op.bind(*arrays), op.out_types, strict=True)
    return [x if x.dtype == t.dtype else _widened(x, t, checkpointed) for x, t in pairs]


def _widened(narrow: Array, type_: jax.core.ShapedArray, checkpointed: bool) -> Operand:
    is_boxed = checkpointed and not type_.weak_type
    return storage.Narrow(narrow) if is_boxed else narrow.astype(type_.dtype)


def _on_rounded(dtype: DTypeLike, op: Op, x: Operand) -> list[Box]:
    return [
        storage.Narrow(materialize(y)) for y in _listed(op(storage.cast(materialize(x), dtype)))
    ]


def _activation(dtype: DTypeLike, op: Op, *args: Operand) -> list[Box]:
    if op.name == "relu":
        return [storage.Narrow(storage.half_relu(dtype, *op.unbox(*args)))]
    return [storage.Narrow(storage.rounded(op(*args), dtype))]


def _update(stream: int, op: Op, *args: Operand) -> Array:
    arrays = op.unbox(*args)
    arrays[stream] = storage.written(arrays[stream])
    return op(*arrays)


@overload
def autocast(
    fn: Callable[P, R],
    dtype: DTypeLike = ...,
    *,
    keep: Patterns = ...,
    force: Patterns = ...,
    recompute: bool = ...,
    fuse: bool = ...,
) -> Callable[P, R]: ...


@overload
def autocast(
    *,
    dtype: DTypeLike = ...,
    keep: Patterns = ...,
    force: Patterns = ...,
    recompute: bool = ...,
    fuse: bool = ...,
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def autocast(
    fn: Callable[P, R] | None = None,
    dtype: DTypeLike = jnp.bfloat16,
    *,
    keep: Patterns = (),
    force: Patterns = (),
    recompute: bool = True,
    fuse: bool = True,
) -> Callable[P, R] | Transform:
    """Run the matmuls and convolutions of a float32 function in half precision.

    Their operands are rounded and their sums are accumulated in float32, in the backward pass
    too. Everything else runs as it was written, and the dtypes of arguments, results and
    gradients do not change. `jaxform.amp.explain` shows each decision.

    Args:
        fn: Any JAX function or callable module. Leave it out to get a decorator.
        dtype: `jnp.bfloat16`, `jnp.float16` (train it with a `LossScale`), or `jnp.float32` to
            turn autocast off, also within an outer one.
        keep: Products to leave in float32. Each entry is a predicate on an `Op`, or a glob for
            `op.scope` or for the path of the argument that supplies an operand, such as
            `"*layers[2].weight"`. Only `*` and `?` are special.
        force: Products to run in half although autocast would not. `keep` takes priority.
        recompute: Keep only half-precision results for the backward pass, and repeat the cheap
            work between them. This changes no result of the function.
        fuse: Make attention, and the cross-entropy of a linear layer, each one operation. On an
            NVIDIA GPU, attention then runs in cuDNN, whose backward pass is not deterministic.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxform as jf
        >>> layer = jf.autocast(lambda x, w: jnp.tanh(x @ w))
        >>> layer(jnp.ones((2, 3)), jnp.ones((3, 4))).dtype
        dtype('float32')
    """
    if isinstance(fn, type | str | jnp.dtype):
        raise TypeError(
            f"autocast takes a function first, not {fn!r}. For a decorator with another dtype, "
            "write @autocast(dtype=...)."
        )
    transform = Autocast(Policy.checked(dtype, keep, force, recompute, fuse))
    return transform if fn is None else transform(fn)
