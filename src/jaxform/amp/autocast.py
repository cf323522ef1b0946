"""`autocast`, which runs the passes of mixed precision in order.

It traces the function, and tags routers and the matmuls that `keep` names. `fusion` tiles attention
and losses. Then, for each body in turn, `analysis` chooses a precision for each matmul, `residuals`
chooses what the backward pass keeps, and `casts` builds the new program. Last, casts are moved out
of loops, and `budget` fits the result into a memory budget.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import ClassVar, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxform import Body, Box, Transform, materialize, stage
from jaxform._common.functions import axis_first, warn
from jaxform._common.sizes import Memory
from jaxform._fuse.summary import may_fuse

from .adapters.splitting import protect_updates
from .analysis import matmul_ids, routers, summary, tagging
from .analysis.decisions import Context, Decisions
from .analysis.unused_patterns import warn_of_unused_patterns
from .attention import hardware
from .budget.fitting import run_within
from .casts.loops import RoundOnce
from .casts.rules import CastRules
from .casts.widening import HeldInFloat32
from .fusion.transform import MixedFuse
from .policy import CHOSEN, ROUTER, CastPolicy, Patterns
from .residuals.plan import ResidualPlan

P = ParamSpec("P")
R = TypeVar("R")

_FIRST_CAPABILITY_WITH_FP8 = (8, 9)


class Autocast(Transform):
    """The transform behind `autocast`.

    Attributes:
        context: For a nested body, what the analysis found around it. None for the whole function.
        paths: The names of the inputs, if the function is a piece of a program whose matmuls
            have been tagged already. Otherwise None.
        device_count: How many devices each run the function, and so share the memory budget.
    """

    traces_floats: ClassVar[bool] = False
    accepts_boxes: ClassVar[bool] = False

    policy: CastPolicy
    context: Context | None = None
    paths: tuple[str, ...] | None = None
    device_count: int = 1

    def evaluate(self, body: Body, *args: Array | Box) -> Sequence[Array | Box]:
        policy = self.policy
        has_loops = policy.dtype != jnp.float32 and summary.of_body(body).has_matmul_in_loop
        if self.context is not None or not (has_loops or policy.memory is not None):
            return self._cast(body, args)

        # The last two passes work on the whole program, once it has its casts.
        with_casts = stage(lambda *xs: self._cast(body, xs), *args).pruned()

        def run(*xs: Array | Box) -> list[Array]:
            if has_loops:
                results = RoundOnce(policy.dtype).evaluate(with_casts, *xs)
            else:
                results = with_casts(*xs)
            return [materialize(x) for x in results]

        if policy.memory is None:
            return run(*args)
        program = stage(run, *args).pruned()
        return run_within(policy.memory, self.device_count, program, *map(materialize, args))

    def _cast(self, body: Body, args: Sequence[Array | Box]) -> Sequence[Array | Box]:
        """Analyse one body, and run it with its casts and checkpoints."""
        paths: Sequence[str] = ()
        if self.context is None:
            paths = self.paths or body.paths
            body = self._tag_and_fuse(body, args, paths)
        decisions = Decisions(body, self.policy, self.context, paths)
        plan = ResidualPlan(decisions)
        nested = functools.partial(Autocast, self.policy)
        rules = CastRules(decisions, plan, nested, _may_promote(decisions, args)).all()
        results = body.run(*args, rules=rules, regions=plan.regions, share=True)

        if decisions.context.is_custom_rule:  # Under `vmap`, its rules must agree on the axes.
            pairs = zip(map(materialize, results), body.results, strict=True)
            return [x if index is None else axis_first(x) for x, index in pairs]
        return [
            x if isinstance(x, HeldInFloat32) and decisions.context.is_call else materialize(x)
            for x in results
        ]

    def with_budget(self, memory: int | None) -> Autocast:
        return dataclasses.replace(self, policy=dataclasses.replace(self.policy, memory=memory))

    def tag_matmuls(self, body: Body, args: Sequence[Array | Box], paths: Sequence[str]) -> Body:
        """Prepare a whole program for analysis, and warn of patterns that match nothing.

        Routers, and the matmuls that `keep` names by id, are put in named scopes. A matmul of an
        updated weight is split, or marked to stay in float32.
        """
        policy = self.policy
        if policy.fp8:
            _warn_of_an_older_gpu()
        if policy.patterns:
            chosen = matmul_ids.named(body, policy.keep)
            warn_of_unused_patterns(Decisions(body, policy, None, paths), paths, chosen)
            keys = [op.key for ops in chosen.values() for op in ops]
            body = matmul_ids.in_scope(body, keys, CHOSEN, args)
        if policy.dtype == jnp.float32 or not summary.of_body(body).has_undecided_matmul:
            return body
        body = matmul_ids.in_scope(body, routers.find(body), ROUTER, args)
        return protect_updates(body, args, policy, paths)

    def _tag_and_fuse(self, body: Body, args: Sequence[Array | Box], paths: Sequence[str]) -> Body:
        """The whole function, with its matmuls tagged and its attention and losses fused."""
        if self.paths is None:
            body = self.tag_matmuls(body, args, paths)
        contents = summary.of_body(body)
        # If an inner autocast has decided about every matmul, it has also fused what it could.
        is_new = contents.has_undecided_matmul or not contents.matmuls
        if self.policy.fuse and is_new and may_fuse(body):
            body = tagging.with_reasons(body, self.policy, paths, args)
            body = stage(functools.partial(MixedFuse(self.policy).evaluate, body), *args)
        return body


def _may_promote(decisions: Decisions, args: Sequence[Array | Box]) -> bool:
    """Whether some values that the body declares as half may be held in float32."""
    if any(isinstance(x, HeldInFloat32) for x in args):
        return True
    # Only a request for float32 changes a matmul that was written in half.
    contents = summary.of_body(decisions.body)
    is_requested = decisions.policy.keep or contents.asks_for_float32 or decisions.context.reason
    return contents.has_half_matmul and bool(is_requested)


def _warn_of_an_older_gpu() -> None:
    device = jax.local_devices()[0]
    if hardware.compute_capability() < _FIRST_CAPABILITY_WITH_FP8:
        warn(
            f"{device.device_kind} has no FP8 units, so FP8 will be slower and less precise than "
            "jnp.bfloat16. They came with compute capability 8.9."
        )


@overload
def autocast(
    fn: Callable[P, R],
    dtype: DTypeLike = ...,
    *,
    keep: Patterns = ...,
    force: Patterns = ...,
    recompute: bool = ...,
    fuse: bool = ...,
    memory: Memory | None = ...,
) -> Callable[P, R]: ...


@overload
def autocast(
    *,
    dtype: DTypeLike = ...,
    keep: Patterns = ...,
    force: Patterns = ...,
    recompute: bool = ...,
    fuse: bool = ...,
    memory: Memory | None = ...,
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def autocast(
    fn: Callable[P, R] | None = None,
    dtype: DTypeLike = jnp.bfloat16,
    *,
    keep: Patterns = (),
    force: Patterns = (),
    recompute: bool = True,
    fuse: bool = True,
    memory: Memory | None = None,
) -> Callable[P, R] | Transform:
    """Run the matmuls and convolutions of a float32 function in half precision.

    Their operands are rounded and their sums are accumulated in float32, in the backward pass
    too. Other arithmetic keeps its dtype, and so do the arguments, the results and the
    gradients. A matmul stays in float32 if it would gain next to nothing, as one over three
    coordinates or a blur would, or if its result needs the precision. `jaxform.amp.explain` shows
    each decision.

    Args:
        fn: Any JAX function or callable module. Leave it out to get a decorator.
        dtype: `jnp.bfloat16`, `jnp.float16` (train it with a `LossScale`), `jnp.float32` to
            turn autocast off, also within an outer one, or `jnp.float8_e4m3fn`, which is bfloat16
            with the large matmuls of an activation and a weight in FP8.
        keep: Matmuls to leave in float32. Each entry is a predicate on an `Op`, or a glob for
            `op.scope` or for the path of the argument that supplies an operand, such as
            `"*layers[2].weight"`, or a name from `jaxform.amp.tune`. Only `*` and `?` are special.
        force: Matmuls to run in `dtype` although autocast would not. `keep` takes priority.
        recompute: Keep only half-precision results for the backward pass, and repeat the cheap
            work between them. The function's values do not change, and its gradients change only
            by rounding.
        fuse: Run attention and losses on blocks, as `jaxform.fuse` does. On an NVIDIA GPU,
            attention runs in cuDNN where it can, and on a TPU in splash attention.
        memory: The most that the backward pass may keep, as bytes or as text such as `"20 GB"`.
            It recomputes as little as it can, and the gradients do not change.

    Raises:
        ValueError: When the function is called, if `memory` is too small. The message gives the
            least budget that can be met.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxform as jf
        >>> layer = jf.autocast(lambda x, w: jnp.tanh(x @ w))
        >>> layer(jnp.ones((8, 64)), jnp.ones((64, 32))).dtype
        dtype('float32')
    """
    if isinstance(fn, type | str | jnp.dtype):
        raise TypeError(
            f"autocast takes a function first, not {fn!r}. For a decorator with another dtype, "
            "write @autocast(dtype=...)."
        )
    transform = Autocast(CastPolicy.checked(dtype, keep, force, recompute, fuse, memory))
    return transform if fn is None else transform(fn)
