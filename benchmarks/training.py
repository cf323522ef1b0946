"""`TrainStep` beside a careful hand-written step, and what it sends between devices."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxform as jf
from jaxform.train import TrainStep
from measure import best_times, gpt2, print_table

OPTIMIZER, MICROBATCHES, STEPS = optax.adam(1e-4), 2, 3


def hand_written(mesh):
    """The same precision, scaling, accumulation and skipping, with no checks and no options."""
    loss = jf.autocast(gpt2.loss, jnp.float16)

    def step(state, batch):
        params, opt_state, scale = state

        def accumulate(total, part):
            value, grads = jax.value_and_grad(lambda p: scale.scale(loss(p, part)))(params)
            return jax.tree.map(jnp.add, total, grads), value

        parts = batch.reshape(MICROBATCHES, -1, batch.shape[-1])
        total, values = lax.scan(accumulate, jax.tree.map(jnp.zeros_like, params), parts)
        mean = jax.tree.map(lambda x: x / MICROBATCHES, lax.pmean((total, values.sum()), "data"))
        grads, value = scale.unscale(mean)
        finite = jf.all_finite(grads)
        updates, new_opt_state = OPTIMIZER.update(grads, opt_state, params)
        new = optax.apply_updates(params, updates), new_opt_state
        kept = jax.tree.map(functools.partial(jnp.where, finite), new, (params, opt_state))
        return (*kept, scale.update(finite)), (value, optax.tree.norm(grads))

    sharded = jax.shard_map(
        step, mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=False
    )
    return jax.jit(sharded, donate_argnums=0)


def stepping(step, state, batch):
    def run():
        nonlocal state
        for _ in range(STEPS):
            state, _ = step(state, batch)
        return state

    return run


def reduced_bytes(text):
    results = " ".join(re.findall(r"= (.*) all-reduce(?:-start)?\(", text))
    shapes = re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", results)
    return sum(
        int(bits) // 8 * math.prod(map(int, filter(None, s.split(",")))) for bits, s in shapes
    )


def rows(params):
    tokens = jax.random.randint(jax.random.key(0), (16, 64), 0, 1024)
    for count in (n for n in (1, 2, 4, 8) if n <= jax.device_count()):
        mesh = jax.make_mesh((count,), ("data",), devices=jax.devices()[:count])
        batch = jax.device_put(tokens, NamedSharding(mesh, P("data")))
        step = TrainStep(
            gpt2.loss, OPTIMIZER, dtype=jnp.float16, mesh=mesh, microbatches=MICROBATCHES
        )
        state, twin = step.init(params), step.init(params)
        sent = reduced_bytes(step.lower(state, batch).compile().as_text())
        by_hand = stepping(
            hand_written(mesh), (twin.params, twin.opt_state, twin.loss_scale), batch
        )
        ours, theirs = best_times({0: stepping(step, state, batch), 1: by_hand}, 15).values()
        times = (f"{t / STEPS * 1e3:.1f} ms" for t in (ours, theirs))
        yield count, *times, f"{ours / theirs:.3f}", f"{sent:,}"


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    params = gpt2.random_params(1024, 128, depth=2, context=64)
    size = sum(x.nbytes for x in jax.tree.leaves(params))
    print_table(
        f"A float16 step of a transformer with {size:,} bytes of parameters",
        ("Devices", "TrainStep", "Hand-written", "Ratio", "All-reduce bytes"),
        rows(params),
    )
