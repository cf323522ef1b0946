"""A loaded function refuses static values other than those that it was saved with."""

import dataclasses
import enum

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


HOLDERS = Gain, Registered, Static, lambda setting: {"w": X, "setting": setting}
CHANGES = (2.0, 5.0), (1j, 2j), (Mode.ONE, Mode.TWO), (Config(1), Config(2)), (jnp.sin, jnp.cos)


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_change_is_refused_by_its_path(holder, tmp_path):
    for saved, other in CHANGES:
        export.save(tmp_path / "f", lambda model: 2 * X, holder(saved))
        served = export.load(tmp_path / "f")
        assert_close(served(holder(saved)), 2 * X)
        with pytest.raises(ValueError, match=r"^model.* is fixed at"):
            served(holder(other))


def test_vmap(tmp_path):
    export.save(tmp_path / "f", jnp.cumsum, X)
    xs = normal(0, 4, 3)
    assert_close(jax.jit(jax.vmap(export.load(tmp_path / "f")))(xs), jnp.cumsum(xs, 1))


def test_a_shape_that_is_no_shape(tmp_path):
    w = np.ones(2000, np.float32)
    export.save(tmp_path / "f", lambda x: x[0] * w, X)
    header, sections = files.read(tmp_path / "f")
    header["weights"][0]["shape"] = ["a", 10**13]
    files.write(tmp_path / "f", header, sections)
    with pytest.raises(ValueError, match="header is malformed"):
        export.load(tmp_path / "f")
