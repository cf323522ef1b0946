"""An option that is on or off takes only a boolean, and one that would do nothing is refused."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxform as jf
from jaxform import export, harvest, invert
from jaxform.train import TrainStep

step = functools.partial(TrainStep, jnp.vdot, optax.sgd(0.1))
FLAGS = [
    *((functools.partial(jf.autocast, jnp.sin), name) for name in ("fuse", "recompute")),
    *((step, name) for name in ("fuse", "recompute", "has_aux", "independent", "master")),
    *(
        (functools.partial(fn, jnp.sin, tag="tag"), "exclusive")
        for fn in (harvest.harvest, harvest.reap, harvest.plant, harvest.call_and_reap)
    ),
    *(
        (functools.partial(fn, jnp.exp), "reduce_ildj")
        for fn in (invert.ildj, invert.inverse_and_ildj)
    ),
    (functools.partial(jf.Transform().with_state, jnp.sin), "eager"),
    (lambda **flag: export.save("saved", jnp.sin, jnp.ones(2), **flag), "gradients"),
]


@pytest.mark.parametrize(("make", "name"), FLAGS)
def test_a_flag_takes_only_a_boolean(make, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for value in ("no", "False", 0, 1.0, []):
        with pytest.raises(TypeError, match=f"{name} must be True or False, not "):
            make(**{name: value})
    for value in (True, False, np.True_):
        make(**{name: value})


def test_a_weight_needs_independent_shares():
    with pytest.raises(ValueError, match="weight needs independent=True"):
        step(weight=len, microbatches=2)
