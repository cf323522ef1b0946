"""Running a function with some of its matmuls rounded, and measuring what that changes."""

from __future__ import annotations

import contextlib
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

# How many random cotangents are tried. Each gives a projection of every matmul's effect.
_COTANGENTS = 4
# Loops may take this many times the steps that they take in float32, and two more.
_MORE_STEPS = 1.25
# Those two, and one that is left over, since a run counts as slow when it has none left.
_SPARE_STEPS = 3
# The loss scales that a float16 gradient is tried with, in order.
_MODEST_SCALE = 2.0**5
_SCALES = 2.0**15, 2.0**10, _MODEST_SCALE, 1.0
# The largest int32, as a number of steps that no loop uses up.
_ENDLESS = 2**31 - 1

# From the allowed steps, a loss scale and the inputs to what was measured and the steps left.
_Run = Callable[..., tuple[Measured, Array]]


class Outcome(NamedTuple):
    """How far a run is from float32's. It is `slow` if its loops ran out of steps."""

    error: float
    slow: bool
    loss_scale: float = 1.0

    def meets(self, tolerance: float) -> bool:
        return self.error <= tolerance and not self.slow

    @property
    def reported_error(self) -> float:
        """It is infinite for a slow run, which was cut short."""
        return math.inf if self.slow else self.error


class Trials:
    """Runs a program once in float32, and compares other runs with that one.

    `groups` numbers the argument that each of the program's inputs belongs to.
    """

    def __init__(self, program: Program, policy: CastPolicy, groups: Sequence[int]) -> None:
        self._program, self._policy = program, policy
        named = matmul_ids.by_name(program)
        self._count = len(named)
        self._numbers = tuple((op.key, i) for i, ops in enumerate(named.values()) for op in ops)
        self._marked = matmul_ids.in_scope(
            program, routers.find(program), ROUTER, program.arguments
        )
        self._paths = program.paths
        self._gradients = Gradients.of(program, groups)
        self._needs_loss_scale = policy.dtype == jnp.float16 and bool(self._gradients.indices)
        self._switchable = jax.jit(Trips().with_state(self._probed))

        in_float32 = autocast(full_precision(program), recompute=False, fuse=False)
        run = self._compiled(in_float32)
        self._exact, steps_left = run(jnp.int32(_ENDLESS), jnp.float32(1), *program.arguments)
        steps_taken = _ENDLESS - int(steps_left)
        self._allowed_steps = min(int(_MORE_STEPS * steps_taken) + _SPARE_STEPS, _ENDLESS)

    @property
    def is_finite(self) -> bool:
        """Whether the float32 results hold no NaN."""
        return not any(np.isnan(_in_float64(x)).any() for x in self._exact.results)

    @property
    def has_gradient(self) -> bool:
        return bool(self._exact.gradients)

    def emulated(self, rounded: Collection[int]) -> Outcome:
        """The outcome with these matmuls rounded. Nothing is compiled."""
        return self._outcome(self._switchable, self._switches(rounded), *self._program.arguments)

    def real(self, program: Program) -> Outcome:
        """The outcome of another program with the same arguments."""
        return self._outcome(self._compiled(program), *program.arguments)

    def effects(self) -> list[float]:
        """The error that each matmul causes by itself."""
        if all(map(is_inexact, self._exact.results)):
            # JAX cannot take a `while` loop or a callback backwards.
            with contextlib.suppress(ValueError, TypeError, NotImplementedError, UnsupportedError):
                return self._first_order_effects()
        return [self.emulated([i]).reported_error for i in range(self._count)]

    def _first_order_effects(self) -> list[float]:
        """Estimate every matmul's effect at once, from the derivatives by the switches.

        For a cotangent of random signs, the mean square of `dot(cotangent, error)` is the squared
        norm of the error. One backward pass gives that product for every switch.
        """
        scale = 1.0
        if self._needs_loss_scale:  # If rounding overflows at every scale, a modest one serves.
            all_rounded = self.emulated(range(self._count))
            scale = max(all_rounded.loss_scale, _MODEST_SCALE)

        @jax.jit
        def by_switch(cotangents: Measured, *xs: Array) -> Array:
            probed = lambda switches: self._probed(jnp.float32(scale), switches, *xs)
            _, backward = jax.vjp(probed, self._switches(rounded=()))
            return backward(cotangents)[0]

        rng = np.random.default_rng(0)
        is_scalar = sum(x.size for x in jax.tree.leaves(self._exact)) == 1
        slopes = []
        for _ in range(1 if is_scalar else _COTANGENTS):
            cotangents = Measured(
                results=[_random_signs(rng, [x])[0] for x in self._exact.results],
                gradients=[_random_signs(rng, arrays) for arrays in self._exact.gradients],
            )
            slopes.append(_in_float64(by_switch(cotangents, *self._program.arguments)))
        sizes = np.sqrt(np.mean(np.square(slopes), 0))
        return [math.inf if math.isnan(size) else float(size) for size in sizes]

    def _compiled(self, fn: Flat) -> _Run:
        return jax.jit(Trips().with_state(functools.partial(self._measured, fn)))

    def _probed(self, scale: Array, switches: Array, *xs: Array) -> Measured:
        is_differentiated = bool(self._gradients.indices)
        probe = Probe(self._policy, switches, self._numbers, is_differentiated, self._paths)

        def run(*xs: Array) -> list[Array]:
            return [materialize(y) for y in probe.evaluate(self._marked, *xs)]

        return self._measured(run, scale, *xs)

    def _measured(self, fn: Flat, scale: Array, *xs: Array) -> Measured:
        return self._gradients.measure(lambda *xs: results(self._program, fn(*xs)), scale, xs)

    def _switches(self, rounded: Collection[int]) -> np.ndarray:
        """A 1 for each matmul that is rounded, and a 0 for the others."""
        return np.isin(np.arange(self._count), list(rounded)).astype(np.float32)

    def _outcome(self, run: _Run, *xs: ArrayLike) -> Outcome:
        """A float16 gradient gets the largest loss scale at which it is finite, as in training."""
        scales = _SCALES if self._needs_loss_scale else (1.0,)
        for scale in scales:
            try:
                outputs = run(jnp.int32(self._allowed_steps), jnp.float32(scale), *xs)
                got, steps_left = jax.block_until_ready(outputs)
            except jax.errors.JaxRuntimeError:  # One of its own checks failed, unlike in float32.
                return Outcome(math.inf, slow=False)
            gradients = zip(got.gradients, self._exact.gradients, strict=True)
            errors = [_error(ours, exact) for ours, exact in gradients]
            if math.inf not in errors:
                break
        for ours, exact in zip(got.results, self._exact.results, strict=True):
            errors.append(_error([ours], [exact]))
        return Outcome(max(errors, default=0.0), slow=int(steps_left) <= 0, loss_scale=scale)


def _random_signs(rng: np.random.Generator, arrays: list[Array]) -> list[Array]:
    """Cotangents for some arrays. Dividing by the arrays' norm makes the errors relative."""
    norm = _norm(arrays) or 1.0
    cotangents = []
    for x in arrays:
        signs = np.asarray(rng.choice([-1.0, 1.0], x.shape) / norm)
        cotangents.append(jax.device_put(signs.astype(x.dtype), x.sharding))
    return cotangents


def _in_float64(x: Array) -> np.ndarray:
    return np.asarray(x, np.complex128 if jnp.iscomplexobj(x) else np.float64)


def _norm(arrays: Sequence[Array]) -> float:
    """The L2 norm of all their finite elements together."""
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
