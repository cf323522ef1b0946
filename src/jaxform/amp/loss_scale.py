"""Dynamic loss scaling, which keeps small gradients from vanishing in float16."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Hashable, Sequence
from typing import NoReturn, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxform._common import trees
from jaxform._common.trees import PyTree

T = TypeVar("T")

_FIELDS = ("value", "finite_steps", "growth_interval", "minimum", "maximum")
# Within these, a value and its reciprocal are both normal float32 numbers.
_SMALLEST_VALUE, _LARGEST_VALUE = 2.0**-126, 2.0**126
_LONGEST_INTERVAL = 2**31 - 1  # Steps are counted in int32.


def _is_float(x: object) -> bool:
    return isinstance(x, float | complex) or trees.is_inexact(x)


def all_finite(tree: PyTree, axis_name: Hashable | Sequence[Hashable] = None) -> jax.Array:
    """Whether every floating-point leaf of `tree` is free of infinities and NaNs.

    Args:
        tree: Any pytree. Other leaves are ignored.
        axis_name: Axes of a `shard_map` or `vmap` along which all must get one answer.
    """
    checks = [jnp.isfinite(x).all() for x in jax.tree.leaves(tree) if _is_float(x)]
    finite = jnp.stack(checks).all() if checks else jnp.array(True)
    if axis_name is None:
        return finite
    failures = jax.lax.psum(jnp.int32(~finite), axis_name)
    return failures == 0


def _checked(name: str, value: float | Array, kind: type, low: float, high: float) -> float:
    """A setting as a Python number. `kind` is `numbers.Real` or `numbers.Integral`."""
    is_scalar_array = trees.is_array(value) and not np.shape(value)
    number = cast(Array, value).item() if is_scalar_array else value
    is_of_kind = isinstance(number, kind) and not isinstance(number, bool)
    if not (is_of_kind and low <= number <= high):
        what = "an integer" if kind is numbers.Integral else "a number"
        raise ValueError(
            f"LossScale's {name} must be {what} from {low:g} to {high:g}, not {value!r}."
        )
    return cast(float, number)


def _is_one_boolean(x: ArrayLike) -> bool:
    if isinstance(x, bool):
        return True
    return trees.is_array(x) and not jnp.shape(x) and jnp.result_type(x) == jnp.bool_


@jax.tree_util.register_pytree_with_keys_class
class LossScale:
    """A factor for the loss that finds the largest value at which gradients stay finite.

    It is an immutable pytree. Its settings are leaves too, so a checkpoint holds them.

    Args:
        initial: The first value.
        growth_interval: It doubles after this many finite steps in a row.
        minimum: It halves after a step that is not finite, down to this.
        maximum: It never grows beyond this.

    Example:
        >>> import jax, jax.numpy as jnp, jaxform as jf
        >>> scale = jf.LossScale(initial=1024.0)
        >>> grads = scale.unscale(jax.grad(lambda w: scale.scale(w * w))(3.0))
        >>> float(grads), float(scale.update(jf.all_finite(grads)).value)
        (6.0, 1024.0)
    """

    value: jax.Array
    finite_steps: jax.Array
    growth_interval: jax.Array
    minimum: jax.Array
    maximum: jax.Array

    def __init__(
        self,
        initial: float = 2.0**15,
        growth_interval: int = 2000,
        minimum: float = 2.0**-14,
        maximum: float = 2.0**24,
    ) -> None:
        minimum = _checked("minimum", minimum, numbers.Real, _SMALLEST_VALUE, _LARGEST_VALUE)
        maximum = _checked("maximum", maximum, numbers.Real, minimum, _LARGEST_VALUE)
        initial = _checked("initial", initial, numbers.Real, minimum, maximum)
        interval = _checked(
            "growth_interval", growth_interval, numbers.Integral, 1, _LONGEST_INTERVAL
        )
        _register_with_flax()
        vars(self).update(  # This gets around `__setattr__`, which refuses.
            value=jnp.float32(initial),
            finite_steps=jnp.int32(0),
            growth_interval=jnp.int32(interval),
            minimum=jnp.float32(minimum),
            maximum=jnp.float32(maximum),
        )

    def scale(self, loss: T) -> T:
        """Multiply each floating-point leaf by the value, in float32 or wider."""
        return jax.tree.map(lambda x: _widen(x) * self.value if _is_float(x) else x, loss)

    def unscale(self, grads: T) -> T:
        """Divide each floating-point leaf by the value, keeping its dtype.

        Call it on the scale that scaled the loss, before `update`.
        """

        def divide(x: Array) -> Array:
            if not _is_float(x):
                return x
            return (_widen(x) / self.value).astype(jnp.result_type(x))

        return jax.tree.map(divide, grads)

    def update(self, finite: ArrayLike) -> LossScale:
        """The scale for the next step, given whether this one's gradients were `all_finite`."""
        if not _is_one_boolean(finite):
            raise TypeError("LossScale.update takes one boolean, as in update(all_finite(grads)).")
        steps = jnp.where(finite, self.finite_steps + 1, 0)
        grows = steps >= self.growth_interval
        if_finite = jnp.where(grows, 2 * self.value, self.value)
        value = jnp.where(finite, if_finite, self.value / 2)
        value = jnp.clip(value, self.minimum, self.maximum)
        steps = jnp.where(grows, 0, steps)
        leaves = value, steps, self.growth_interval, self.minimum, self.maximum
        return self.tree_unflatten(None, leaves)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("A LossScale is immutable. Its update method returns a new one.")

    def __repr__(self) -> str:
        return f"LossScale({', '.join(f'{name}={getattr(self, name)}' for name in _FIELDS)})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Hashable, Array]], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _FIELDS], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Sequence[Array]) -> LossScale:
        scale = cls.__new__(cls)
        vars(scale).update(zip(_FIELDS, leaves, strict=True))
        return scale


def _register_with_flax() -> None:
    """Let `flax.serialization` save a train state that holds a scale. Flax is never imported."""
    serialization = sys.modules.get("flax.serialization")
    if serialization is None:
        return

    def save(scale: LossScale) -> dict[str, Array]:
        return dict(vars(scale))

    def restore(_: LossScale, saved: dict[str, ArrayLike]) -> LossScale:
        return LossScale.tree_unflatten(None, [jnp.asarray(saved[name]) for name in _FIELDS])

    serialization.register_serialization_state(LossScale, save, restore, override=True)


def _widen(x: Array) -> jax.Array:
    x = jnp.asarray(x)
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x
