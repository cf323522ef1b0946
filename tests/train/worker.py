"""One of two processes: `python -m tests.train.worker ADDRESS RANK`. It prints what it saw."""

import functools
import json
import sys

import jax
import jax.numpy as jnp
import optax
from jax.experimental import multihost_utils
from jaxlib import _jax

import jaxform as jf
from jaxform._compat import hosts
from jaxform.train import TrainStep, global_batch
from tests.train import language
from tests.train.problem import BATCH, PARAMS, loss, poisoned

if __name__ == "__main__":
    # The collectives would otherwise listen on the address that the host's name resolves to.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    address, rank = sys.argv[1], int(sys.argv[2])
    jax.distributed.initialize(
        address,
        2,
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    step = TrainStep(
        lambda params, batch, key: loss(params, batch),
        optax.sgd(0.1, 0.9),
        dtype=jnp.float32,
        mesh=mesh,
        microbatches=2,
        loss_scale=jf.LossScale(),
    )
    state, skipped = step.init(PARAMS, key=jax.random.key(0)), []
    for batch in (BATCH, poisoned(BATCH, 31), BATCH):
        mine = jax.tree.map(lambda x: x[16 * rank : 16 * rank + 16], batch)
        state, metrics = step(state, global_batch(mine, mesh))
        skipped.append(bool(metrics.skipped))
    found, grid = [state.params], jax.make_mesh((2, 2), ("data", "model"))
    for sharding, axes in (("fsdp", None), (language.by_role, "data")):
        options = {"mesh": grid, "sharding": sharding, "batch_axes": axes, "microbatches": 2}
        step = TrainStep(language.loss, optax.sgd(0.1, 0.9), dtype=jnp.float32, **options)
        mine = jax.tree.map(lambda x: x[4 * rank : 4 * rank + 4], language.BATCH)
        state, batch = step.init(language.PARAMS), global_batch(mine, grid, batch_axes=axes)
        state, _ = step(step(state, batch)[0], batch)
        found.append(multihost_utils.process_allgather(state.params, tiled=True))
    # Each process has half of every sequence.
    line = jax.make_mesh((4,), ("time",))
    step = TrainStep(language.attending, optax.sgd(0.1), mesh=line, sequence_axes="time")
    mine = language.LONG[:, 64 * rank : 64 * rank + 64]
    state, _ = step(step.init(language.PARAMS), global_batch(mine, line, sequence_axes="time"))
    found.append(state.params)
    verdict = hosts.first_said("Whose trial counts?", str(rank))
    print(json.dumps([skipped, verdict, jax.tree.map(lambda w: w.tolist(), found)]))
