"""The runs whose checkpoints are stored here.

To add a release's, run this file with that release installed: `python programs.py COMMIT NAME...`.
Each archive has Orbax's checkpoint after two steps, and the parameters after the third.
"""

import pathlib
import shutil
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

from jaxform.train import TrainStep

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


def loss(model, x, key, model_state):
    return jnp.mean((model(x + jax.random.normal(key, x.shape)) - 1) ** 2), model_state + 1


def model_of(dtype=jnp.float32):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(3, 2, use_bias=False, param_dtype=dtype, rngs=rngs), nnx.BatchNorm(2, rngs=rngs)
    )


ADAM = optax.adam(0.1)
# The optimiser, the step's options, and the dtype of the weights.
RUNS = {
    "bfloat16": (ADAM, {}, jnp.float32),
    "float16": (ADAM, {"dtype": jnp.float16}, jnp.float32),
    "half_weights": (ADAM, {}, jnp.bfloat16),
    "master": (ADAM, {"master": True, "trainable": "*kernel*"}, jnp.bfloat16),
    "master_of_nothing": (ADAM, {"master": True}, jnp.float32),
    "lookahead": (optax.lookahead(ADAM, 3, 0.5), {}, jnp.float32),
}


def start(name, **changes):
    optimizer, options, dtype = RUNS[name]
    step = TrainStep(loss, optimizer, **options | changes)
    return step, step.init(model_of(dtype), np.int32(0), jax.random.key(0))


def weights(state):
    return np.concatenate([np.float32(x).ravel() for x in jax.tree.leaves(nnx.state(state.params))])


if __name__ == "__main__":
    for name in sys.argv[2:]:
        step, state = start(name)
        state = step(step(state, X)[0], X)[0]
        with tempfile.TemporaryDirectory() as folder:
            with ocp.StandardCheckpointer() as checkpointer:
                checkpointer.save(pathlib.Path(folder, "state"), state)
            pathlib.Path(folder, "state", "commit_success.txt").write_text(
                ""
            )  # It names the folder.
            np.save(pathlib.Path(folder, "next.npy"), weights(step(state, X)[0]))
            shutil.make_archive(
                pathlib.Path(__file__).with_name(f"{sys.argv[1]}-{name}"), "zip", folder
            )
