"""Running a function with some of its products rounded, and measuring what that changes."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxform import Program, UnsupportedError, materialize
from jaxform._common.trees import is_array, is_inexact, is_key

from .. import units
from ..autocasting import autocast
from ..policy import Policy, full_precision
from .probe import Probe
from .trips import Trips

# Each gives a random projection of every unit's effect on the results.
_COTANGENTS = 4
# Loops may take this many times the steps that they take in float32, and two more.
_MORE_STEPS = 1.25
_ENDLESS = 2**31 - 1


class Outcome(NamedTuple):
    """How far a run is from float32's. It is `slow` if its loops ran out of steps."""

    error: float
    slow: bool

    def meets(self, tolerance: float) -> bool:
        return self.error <= tolerance and not self.slow


class Trials:
    def __init__(self, program: Program, policy: Policy) -> None:
        self._program, self._policy, self._count = program, policy, units.count(program)
        self._switchable = jax.jit(Trips().with_state(self._probed))
        widened = autocast(full_precision(program), recompute=False, fuse=False)
        run = jax.jit(Trips().with_state(lambda *xs: _results(program, widened(*xs))))
        self._exact, left = run(jnp.int32(_ENDLESS), *program.arguments)
        self._steps = min(int(_MORE_STEPS * (_ENDLESS - int(left))) + 3, _ENDLESS)

    @property
    def is_finite(self) -> bool:
        """Whether the float32 results hold no NaN."""
        return not any(np.isnan(_wide(x)).any() for x in self._exact)

    def emulated(self, rounded: Collection[int]) -> Outcome:
        """The outcome with these units rounded. Nothing is compiled."""
        return self._outcome(self._switchable, self._on(rounded), *self._program.arguments)

    def real(self, program: Program) -> Outcome:
        """The outcome of another program with the same arguments."""
        run = Trips().with_state(lambda *xs: _results(program, program(*xs)))
        return self._outcome(jax.jit(run), *program.arguments)

    def effects(self) -> list[float]:
        """The error that each unit causes by itself."""
        try:
            found = self._first_order() if all(map(is_inexact, self._exact)) else None
        except (ValueError, TypeError, NotImplementedError, UnsupportedError):
            found = None  # JAX cannot take a `while` loop or a callback backwards.
        if found is not None:
            return found
        outcomes = (self.emulated([i]) for i in range(self._count))
        return [math.inf if each.slow else each.error for each in outcomes]

    def _first_order(self) -> list[float]:
        @jax.jit
        def pulled(cotangents: list[Array], *xs: Array) -> Array:
            return jax.vjp(lambda on: self._probed(on, *xs), self._on(()))[1](cotangents)[0]

        rng, slopes = np.random.default_rng(0), []
        is_scalar = sum(x.size for x in self._exact) == 1
        for _ in range(1 if is_scalar else _COTANGENTS):
            signs = [rng.choice([-1.0, 1.0], x.shape) / (_norm(x) or 1.0) for x in self._exact]
            cotangents = [*map(_like, self._exact, signs)]
            slopes.append(_wide(pulled(cotangents, *self._program.arguments)))
        sizes = np.sqrt(np.mean(np.square(slopes), 0))
        return [math.inf if math.isnan(size) else float(size) for size in sizes]

    def _probed(self, switches: Array, *xs: Array) -> list[Array]:
        outputs = Probe(self._policy, switches).evaluate(self._program, *xs)
        return _results(self._program, [*map(materialize, outputs)])

    def _on(self, rounded: Collection[int]) -> np.ndarray:
        return np.isin(np.arange(self._count), list(rounded)).astype(np.float32)

    def _outcome(self, run: Callable[..., tuple[list[Array], Array]], *xs: ArrayLike) -> Outcome:
        try:
            results, left = jax.block_until_ready(run(jnp.int32(self._steps), *xs))
        except jax.errors.JaxRuntimeError:  # A check of its own has failed, as in float32 none did.
            return Outcome(math.inf, slow=False)
        return Outcome(max(map(_error, results, self._exact), default=0.0), int(left) <= 0)


def _results(program: Program, outputs: Sequence[Array]) -> list[Array]:
    leaves = jax.tree.leaves(program.unflatten(outputs))
    return [x for x in leaves if is_array(x) and not is_key(x) and x.size]


def _like(x: Array, numbers: np.ndarray) -> Array:
    return jax.device_put(np.asarray(numbers).astype(x.dtype), x.sharding)


def _wide(x: Array) -> np.ndarray:
    return np.asarray(x, np.complex128 if jnp.iscomplexobj(x) else np.float64)


def _norm(x: Array) -> float:
    return float(np.linalg.norm((wide := _wide(x))[np.isfinite(wide)]))


def _error(got: Array, exact: Array) -> float:
    """The relative L2 error, or for integers the share that differ."""
    ours, theirs = _wide(got), _wide(exact)
    differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    if not is_inexact(exact) or not differs.any():
        return float(differs.mean())
    distance = ours[differs] - theirs[differs]
    size = float(np.linalg.norm(distance)) / (_norm(exact) or 1.0)
    return math.inf if math.isnan(size) else size
