"""Running a function with some of its matmuls rounded, and measuring what that changes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxform import Program, UnsupportedError, materialize
from jaxform._common.functions import Flat
from jaxform._common.trees import is_inexact

from ..analysis import matmul_ids, routers
from ..autocast import autocast
from ..policy import ROUTER, CastPolicy, full_precision
from .gradients import Gradients, Measured, results
from .probe import Probe
from .trips import Trips

# Each gives a random projection of every matmul's effect on the results.
_COTANGENTS = 4
# Loops may take this many times the steps that they take in float32, and two more.
_MORE_STEPS = 1.25
_SCALES = 2.0**15, 2.0**10, 2.0**5, 1.0
_ENDLESS = 2**31 - 1


class Outcome(NamedTuple):
    """How far a run is from float32's. It is `slow` if its loops ran out of steps."""

    error: float
    slow: bool
    loss_scale: float = 1.0

    def meets(self, tolerance: float) -> bool:
        return self.error <= tolerance and not self.slow


class Trials:
    """`groups` numbers the argument that each of the program's inputs belongs to."""

    def __init__(self, program: Program, policy: CastPolicy, groups: Sequence[int]) -> None:
        self._program, self._policy, named = program, policy, matmul_ids.by_name(program)
        self._count = len(named)
        self._numbers = tuple((op.key, i) for i, ops in enumerate(named.values()) for op in ops)
        marked = matmul_ids.in_scope(program, routers.find(program), ROUTER, program.arguments)
        self._marked, self._paths = marked, program.paths
        self._gradients = Gradients.of(program, groups)
        self._scales = (
            _SCALES if policy.dtype == jnp.float16 and self._gradients.indices else (1.0,)
        )
        self._switchable = jax.jit(Trips().with_state(self._probed))
        widened = autocast(full_precision(program), recompute=False, fuse=False)
        run = jax.jit(Trips().with_state(functools.partial(self._measured, widened)))
        self._exact, left = run(jnp.int32(_ENDLESS), jnp.float32(1), *program.arguments)
        self._steps = min(int(_MORE_STEPS * (_ENDLESS - int(left))) + 3, _ENDLESS)

    @property
    def is_finite(self) -> bool:
        """Whether the float32 results hold no NaN."""
        return not any(np.isnan(_in_float64(x)).any() for x in self._exact.results)

    @property
    def has_gradient(self) -> bool:
        return bool(self._exact.gradients)

    def emulated(self, rounded: Collection[int]) -> Outcome:
        """The outcome with these matmuls rounded. Nothing is compiled."""
        return self._outcome(self._switchable, self._on(rounded), *self._program.arguments)

    def real(self, program: Program) -> Outcome:
        """The outcome of another program with the same arguments."""
        run = Trips().with_state(functools.partial(self._measured, program))
        return self._outcome(jax.jit(run), *program.arguments)

    def effects(self) -> list[float]:
        """The error that each matmul causes by itself."""
        try:
            effects = self._first_order() if all(map(is_inexact, self._exact.results)) else None
        except (ValueError, TypeError, NotImplementedError, UnsupportedError):
            effects = None  # JAX cannot take a `while` loop or a callback backwards.
        if effects is not None:
            return effects
        outcomes = (self.emulated([i]) for i in range(self._count))
        return [math.inf if each.slow else each.error for each in outcomes]

    def _first_order(self) -> list[float]:
        scale = self._scales[0]
        if len(self._scales) > 1:  # If rounding overflows at every scale, a modest one serves.
            scale = max(self.emulated(range(self._count)).loss_scale, self._scales[-2])

        @jax.jit
        def pulled(cotangents: Measured, *xs: Array) -> Array:
            probed = lambda on: self._probed(jnp.float32(scale), on, *xs)
            return jax.vjp(probed, self._on(()))[1](cotangents)[0]

        def signs(arrays: list[Array]) -> list[Array]:
            norm = _norm(arrays) or 1.0
            return [_like(x, rng.choice([-1.0, 1.0], x.shape) / norm) for x in arrays]

        rng, exact, slopes = np.random.default_rng(0), self._exact, []
        is_scalar = sum(x.size for x in jax.tree.leaves(exact)) == 1
        for _ in range(1 if is_scalar else _COTANGENTS):
            cotangents = [signs([x])[0] for x in exact.results], [*map(signs, exact.gradients)]
            slopes.append(_in_float64(pulled(Measured(*cotangents), *self._program.arguments)))
        sizes = np.sqrt(np.mean(np.square(slopes), 0))
        return [math.inf if math.isnan(size) else float(size) for size in sizes]

    def _probed(self, scale: Array, switches: Array, *xs: Array) -> Measured:
        probe = Probe(
            self._policy, switches, self._numbers, bool(self._gradients.indices), self._paths
        )
        run = lambda *xs: [*map(materialize, probe.evaluate(self._marked, *xs))]
        return self._measured(run, scale, *xs)

    def _measured(self, fn: Flat, scale: Array, *xs: Array) -> Measured:
        return self._gradients.measure(lambda *xs: results(self._program, fn(*xs)), scale, xs)

    def _on(self, rounded: Collection[int]) -> np.ndarray:
        return np.isin(np.arange(self._count), list(rounded)).astype(np.float32)

    def _outcome(self, run: Callable[..., tuple[Measured, Array]], *xs: ArrayLike) -> Outcome:
        """A float16 gradient gets the largest loss scale at which it is finite, as in training."""
        for scale in self._scales:
            try:
                got, left = jax.block_until_ready(
                    run(jnp.int32(self._steps), jnp.float32(scale), *xs)
                )
            except jax.errors.JaxRuntimeError:  # One of its own checks failed, unlike in float32.
                return Outcome(math.inf, slow=False)
            pairs = zip(got.gradients, self._exact.gradients, strict=True)
            errors = [_error(*pair) for pair in pairs]
            if math.inf not in errors:
                break
        errors += [_error([x], [y]) for x, y in zip(got.results, self._exact.results, strict=True)]
        return Outcome(max(errors, default=0.0), int(left) <= 0, scale)


def _like(x: Array, numbers: np.ndarray) -> Array:
    return jax.device_put(np.asarray(numbers).astype(x.dtype), x.sharding)


def _in_float64(x: Array) -> np.ndarray:
    return np.asarray(x, np.complex128 if jnp.iscomplexobj(x) else np.float64)


def _norm(arrays: Sequence[Array]) -> float:
    return math.hypot(*(np.linalg.norm(x[np.isfinite(x)]) for x in map(_in_float64, arrays)))


def _error(got: Sequence[Array], exact: Sequence[Array]) -> float:
    """The relative L2 error of some arrays together, or for integers the share that differ."""
    distances = []
    for ours, theirs in zip(map(_in_float64, got), map(_in_float64, exact), strict=True):
        differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
        if not is_inexact(exact[0]):
            return float(differs.mean())
        distances.append(np.linalg.norm(ours[differs] - theirs[differs]))
    size = math.hypot(*distances) / (_norm(exact) or 1.0)
    return math.inf if math.isnan(size) else size
