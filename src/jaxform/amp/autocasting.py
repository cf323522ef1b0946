"""`autocast`: the four passes, in order."""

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
from jaxform._tiling.transform import may_fuse

from . import contents, units
from .adapters.splitting import split_updates
from .attention import hardware
from .budget.fitting import run_within
from .casts.loops import RoundOnce
from .decide import routers
from .decide.decisions import Decisions, Place
from .fusion import MixedFuse
from .idle import warn_of_idle_patterns
from .kernels.widening import Wide
from .policy import CHOSEN, ROUTER, Patterns, Policy
from .rules import Rules
from .store.plan import Plan

P = ParamSpec("P")
R = TypeVar("R")


class Autocast(Transform):
    """The transform behind `autocast`.

    Attributes:
        place: For a nested body, what the rest of the program means to it.
        paths: The names of the inputs, if the function is a piece of a program that was `marked`.
        copies: How many devices each run the function, and so share the memory budget.
    """

    traces_floats: ClassVar[bool] = False
    accepts_boxes: ClassVar[bool] = False

    policy: Policy
    place: Place | None = None
    paths: tuple[str, ...] | None = None
    copies: int = 1

    def evaluate(self, body: Body, *args: Array | Box) -> Sequence[Array | Box]:
        policy = self.policy
        has_loops = policy.dtype != jnp.float32 and contents.of_body(body).loops
        if self.place is not None or not (has_loops or policy.memory is not None):
            return self._cast(body, args)
        program = stage(lambda *xs: self._cast(body, xs), *args).pruned()
        run = functools.partial(RoundOnce(policy.dtype).evaluate, program) if has_loops else program
        if policy.memory is None:
            return [*map(materialize, run(*args))]
        program = stage(lambda *xs: [*map(materialize, run(*xs))], *args).pruned()
        return run_within(policy.memory, self.copies, program, *map(materialize, args))

    def _cast(self, body: Body, args: Sequence[Array | Box]) -> Sequence[Array | Box]:
        paths = self.paths or body.paths if self.place is None else ()
        body = self._prepared(body, args) if self.place is None else body
        decided = Decisions(body, self.policy, self.place, paths)
        plan, held = Plan(decided), contents.of_body(body)
        is_asked = bool(self.policy.keep or held.requests or decided.place.reason)
        may_widen = (held.halves and is_asked) or any(isinstance(x, Wide) for x in args)
        rules = Rules(decided, plan, functools.partial(Autocast, self.policy), may_widen).all()
        results = body.run(*args, rules=rules, regions=plan.regions, share=True)
        if decided.place.has_rules:
            pairs = zip(map(materialize, results), body.results, strict=True)
            return [x if index is None else axis_first(x) for x, index in pairs]
        return [
            x if isinstance(x, Wide) and decided.place.is_call else materialize(x) for x in results
        ]

    def with_budget(self, memory: int | None) -> Autocast:
        return dataclasses.replace(self, policy=dataclasses.replace(self.policy, memory=memory))

    def marked(self, body: Body, args: Sequence[Array | Box], paths: Sequence[str]) -> Body:
        """A whole program, after any warnings, and with what only the whole of it shows.

        Routers and the products that `keep` names are marked, and low-rank updates are split off.
        """
        policy = self.policy
        if policy.fp8:
            _warn_of_an_older_gpu()
        if policy.patterns:
            chosen = units.named(body, policy.keep)
            warn_of_idle_patterns(Decisions(body, policy, None, paths), paths, chosen)
            keys = [op.key for ops in chosen.values() for op in ops]
            body = units.in_scope(body, keys, CHOSEN, args)
        if policy.dtype == jnp.float32 or not contents.of_body(body).undecided:
            return body
        return split_updates(units.in_scope(body, routers.find(body), ROUTER, args), args)

    def _prepared(self, body: Body, args: Sequence[Array | Box]) -> Body:
        """The whole function, marked and then fused."""
        if self.paths is None:
            body = self.marked(body, args, body.paths)
        if self.policy.fuse and contents.of_body(body).undecided and may_fuse(body):
            body = stage(functools.partial(MixedFuse(self.policy).evaluate, body), *args)
        return body


def _warn_of_an_older_gpu() -> None:
    device = jax.local_devices()[0]
    if hardware.compute_capability() < (8, 9):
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
    too. Everything else runs as it was written, and the dtypes of arguments, results and
    gradients do not change. `jaxform.amp.explain` shows each decision.

    Args:
        fn: Any JAX function or callable module. Leave it out to get a decorator.
        dtype: `jnp.bfloat16`, `jnp.float16` (train it with a `LossScale`), `jnp.float32` to
            turn autocast off, also within an outer one, or `jnp.float8_e4m3fn`, which is bfloat16
            with the large products of an activation and a weight in FP8.
        keep: Products to leave in float32. Each entry is a predicate on an `Op`, or a glob for
            `op.scope` or for the path of the argument that supplies an operand, such as
            `"*layers[2].weight"`, or a name from `jaxform.amp.tune`. Only `*` and `?` are special.
        force: Products to run in `dtype` although autocast would not. `keep` takes priority.
        recompute: Keep only half-precision results for the backward pass, and repeat the cheap
            work between them. This changes no result of the function.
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
        >>> layer(jnp.ones((2, 3)), jnp.ones((3, 4))).dtype
        dtype('float32')
    """
    if isinstance(fn, type | str | jnp.dtype):
        raise TypeError(
            f"autocast takes a function first, not {fn!r}. For a decorator with another dtype, "
            "write @autocast(dtype=...)."
        )
    transform = Autocast(Policy.checked(dtype, keep, force, recompute, fuse, memory))
    return transform if fn is None else transform(fn)
