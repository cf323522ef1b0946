"""A loaded function refuses static values other than those that it was saved with."""

import dataclasses
import enum
from fractions import Fraction

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxform import export
from jaxform.export import files
from tests.helpers import assert_close, normal

X = jnp.ones(3)
Mode = enum.Enum("Mode", "ONE TWO")


class Gain(nnx.Module):
    def __init__(self, setting):
        self.w, self.setting = nnx.Param(X), setting


@jax.tree_util.register_pytree_node_class
class Registered:
    def __init__(self, setting, w=X):
        self.w, self.setting = w, setting

    def tree_flatten(self):
        return (self.w,), self.setting

    @classmethod
    def tree_unflatten(cls, setting, children):
        return cls(setting, *children)


class Static(eqx.Module):
    setting: object = eqx.field(static=True)
    w: jax.Array = eqx.field(default_factory=lambda: X)


@dataclasses.dataclass(frozen=True)
class Config:
    scale: float


class Private:
    def __init__(self, scale):
        self._scale = scale


def times(factor):
    return lambda x: factor * x


HOLDERS = Gain, Registered, Static, lambda setting: {"w": X, "setting": setting}
CHANGES = (2.0, 5.0), (1j, 2j), (Mode.ONE, Mode.TWO), (Config(1), Config(2)), (jnp.sin, jnp.cos)
CHANGES += (Fraction(1, 2), Fraction(1, 4)), (Private(2), Private(3)), (times(2), times(3))


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_change_is_refused_by_its_path(holder, tmp_path):
    for saved, other in CHANGES:
        export.save(tmp_path / "f", lambda model: 2 * X, holder(saved))
        served = export.load(tmp_path / "f")
        assert_close(served(holder(saved)), 2 * X)
        with pytest.raises(ValueError, match=r"^model.* is fixed at"):
            served(holder(other))


BATCHED = {
    "vmap": jax.vmap,
    "vmap of jit": lambda f: jax.vmap(jax.jit(f)),
    "vmap of a loop": lambda f: lambda xs: jax.vmap(lambda xs: jax.lax.map(f, xs))(xs[None]),
    "vmap of grad": lambda f: jax.vmap(jax.grad(lambda x: f(x)[0].sum())),
    "grad of vmap": lambda f: jax.grad(lambda xs: jax.vmap(f)(xs)[0].var()),
    "jacrev": lambda f: lambda xs: jax.jacrev(f, has_aux=True)(xs[0]),
}


@pytest.mark.parametrize("name", BATCHED)
def test_vmap(name, tmp_path):
    fn, xs = lambda x, n: (jnp.cumsum(jnp.sin(x * X)) * n, x.argmax()), normal(0, 4, 3)
    export.save(tmp_path / "f", fn, X, jnp.int32(1), gradients="grad" in name or "jac" in name)
    run = lambda f: BATCHED[name](lambda x: f(x, jnp.int32(2)))(xs)
    assert_close(run(export.load(tmp_path / "f")), run(fn))


def test_a_shape_that_is_no_shape(tmp_path):
    w = np.ones(2000, np.float32)
    export.save(tmp_path / "f", lambda x: x[0] * w, X)
    header, sections = files.read(tmp_path / "f")
    header["weights"][0]["shape"] = ["a", 10**13]
    files.write(tmp_path / "f", header, sections)
    with pytest.raises(ValueError, match="header is malformed"):
        export.load(tmp_path / "f")


def test_no_result_is_dropped(tmp_path):
    path, x = tmp_path / "saved", jnp.ones(2)
    export.save(path, lambda x, first, second: (2 * x, 1 - 2j, second), x, jnp.sin, jnp.cos)
    assert export.load(path)(x, jnp.sin, jnp.cos)[1:] == (1 - 2j, jnp.cos)
    for result in (b"bytes", {1}, jnp.tanh):
        with pytest.raises(TypeError, match=r"result\[1\] is a \w+, which cannot be exported"):
            export.save(path, lambda x, result=result: (x, result), x)
