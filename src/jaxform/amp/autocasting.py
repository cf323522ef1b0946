"""`autocast`: carrying out the decisions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp

from jaxform import Body, Op, Transform, materialize, stage

from . import contents
from .decide.decisions import Decision, Decisions, Place
from .fuse.fusing import Fuse, may_fuse
from .kernels import fused, products
from .policy import Patterns, Policy
from .store import regions, rounding, softmax, storage

P = ParamSpec("P")
R = TypeVar("R")

_UNCHANGED = Transform()


class Autocast(Transform):
    traces_floats: ClassVar[bool] = False
    accepts_boxes: ClassVar[bool] = False

    policy: Policy
    place: Place | None = None

    def evaluate(self, body: Body, *args: Any) -> Sequence[Any]:
        if self.place is not None:
            return self._run(Decisions(body, self.policy, self.place), args)
        paths = body.paths
        if self.policy.patterns:
            Decisions(body, self.policy, None, paths).warn_of_idle_patterns()
        if self.policy.fuse and may_fuse(contents.of_body(body)):
            body = stage(functools.partial(Fuse(self.policy).evaluate, body), *args)
        return self._run(Decisions(body, self.policy, None, paths), args)

    def _run(self, decided: Decisions, args: Sequence[Any]) -> Sequence[Any]:
        body = decided.body
        own = regions.find(decided)
        spans = [range(len(body.ops))] if decided.place.checkpointed else own
        checkpointed = {i for span in spans for i in span}
        marks: dict[Any, Callable[[Any], Any]] = {}
        narrow_inputs: dict[int, set[Any]] = {}
        for span in spans:
            logits = softmax.find(decided, span)
            marks |= dict.fromkeys(regions.kept_whole(decided, span), storage.stored)
            for var, axes in logits.items():
                marks[var] = functools.partial(storage.softmax_logits, axes, self.policy.dtype)
            for var in rounding.biased(decided, span):
                marks.setdefault(var, functools.partial(storage.with_half_cotangent, self.policy.dtype))
            if own:
                for var in rounding.leaving(decided, span):
                    marks.setdefault(var, self._narrowed)
                narrow_inputs |= dict.fromkeys(span, regions.narrow_inputs(decided, span))

        early, rules = rounding.early(decided), {}
        for i, op in enumerate(body.ops):
            held, rule = decided.contents[i], None
            if i in decided.products and fused.is_fused(op):
                rule = functools.partial(self._fused, decided.products[i], i in checkpointed)
            elif i in decided.products:
                stored = [
                    k
                    for k, v in enumerate(op.inputs)
                    if any(v is n for n in narrow_inputs.get(i, ()))
                ]
                rule = functools.partial(
                    self._product, decided.products[i], i in checkpointed, stored
                )
            elif i in early:
                rule = self._in_half
            elif i in decided.activations:
                rule = self._activation
            elif held.undecided or held.lazy:
                inside = i in checkpointed and op.primitive.name == "jit"
                place = decided.place_of(op, checkpointed=inside)
                rule = functools.partial(_call, Autocast(self.policy, place))
            elif op.bodies:
                rule = functools.partial(_call, _UNCHANGED)
            if marks and any(v in marks for v in op.outputs):
                rule = functools.partial(_marked, rule, [marks.get(v) for v in op.outputs])
            if rule is not None:
                rules[op] = rule
        wraps = {
            span: storage.checkpoint_signs
            if regions.only_gates(decided, span)
            else storage.checkpoint
            for span in own
        }
        return [*map(materialize, body.run(*args, rules=rules, regions=wraps))]

    def _narrowed(self, x: Any) -> storage.Narrow:
        return storage.Narrow(materialize(x).astype(self.policy.dtype))

    def _in_half(self, op: Op, x: Any) -> Any:
        result = op(materialize(x).astype(self.policy.dtype))
        return [*map(storage.Narrow, result)] if isinstance(result, list) else storage.Narrow(result)

    def _activation(self, op: Op, *args: Any) -> Any:
        if op.name == "relu":
            return [storage.Narrow(storage.half_relu(self.policy.dtype, *op.unbox(*args)))]
        return storage.Narrow(storage.rounded(op(*args), self.policy.dtype))

    def _fused(self, decision: Decision, checkpointed: bool, op: Op, *args: Any) -> list[Any]:
        arrays = op.unbox(*args)
        if decision.reason is not None:
            with jax.named_scope(decision.reason.mark):
                return op.using(_UNCHANGED).bodies[0](*arrays)
        for k in range(contents.factors(op)):
            arrays[k] = arrays[k].astype(self.policy.dtype)
            if checkpointed and fused.signature(op) is fused.ATTENTION:
                arrays[k] = storage.stored_operand(arrays[k])
        return [
            x if x.dtype == type_.dtype else storage.Narrow(x) if checkpointed else x.astype(type_.dtype)
            for x, type_ in zip(op.bind(*arrays), op.out_types, strict=True)
        ]

    def _product(
        self, decision: Decision, checkpointed: bool, stored: list[int], op: Op, *args: Any
    ) -> Any:
        dtype, arrays = self.policy.dtype, op.unbox(*args)
        if decision.reason is not None:
            with jax.named_scope(decision.reason.mark):
                return op(*arrays)
        if decision.is_tangent:
            return products.transposable(op, dtype, *arrays)
        for k in stored:
            arrays[k] = storage.stored_operand(arrays[k].astype(dtype))
        if not decision.is_narrow:
            name = products.LOGITS if decision.is_logit else products.TOTAL
            return products.accumulating(op, dtype, name, *arrays)
        half = products.accumulating(op, dtype, products.NARROW, *arrays)
        if checkpointed and not op.out_types[0].weak_type:
            return storage.Narrow(half)
        return half.astype(jnp.float32)


def _call(transform: Transform, op: Op, *args: Any) -> Any:
    return op.using(transform)(*op.unbox(*args))


def _marked(rule: Any, marks: Sequence[Any], op: Op, *args: Any) -> list[Any]:
    results = rule(op, *args) if rule else op(*args)
    results = results if isinstance(results, list | tuple) else [results]
    return [mark(x) if mark else x for mark, x in zip(marks, results, strict=True)]


@overload
def autocast(
    fn: Callable[P, R],
    dtype: Any = ...,
    *,
    keep: Patterns = ...,
    force: Patterns = ...,
    recompute: bool = ...,
    fuse: bool = ...,
) -> Callable[P, R]: ...


@overload
def autocast(
    *, dtype: Any = ..., keep: Patterns = ..., force: Patterns = ..., recompute: bool = ..., fuse: bool = ...
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def autocast(
    fn: Any = None,
    dtype: Any = jnp.bfloat16,
    *,
    keep: Patterns = (),
    force: Patterns = (),
    recompute: bool = True,
    fuse: bool = True,
) -> Any:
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
