"""One AdamW step of a Llama of 8 billion parameters on eight H100s, beside one written by hand.

It only compiles, so it needs no GPU.
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import h100
import networks
import roofline
from jaxform.train import TrainStep
from measure import print_table

DEVICES, LENGTH, WIDTH, WORDS = 8, 4096, 4096, 128256
OPTIMIZER = optax.adamw(1e-4)


def parameters(depth):
    _, (params, *_) = networks.llama(DEVICES, LENGTH, WIDTH, 1, WORDS)
    stacked = lambda x: x.update(shape=(depth, *x.shape))
    return {**params, "head": params["embed"], "blocks": jax.tree.map(stacked, params["blocks"][0])}


def loss(nn, params, batch, gather=lambda tree: tree, hint=lambda x: x):
    """Each layer is computed again for the backward pass, as is usual at this size."""
    layer = jax.checkpoint(lambda x, p: (hint(networks.llama_block(nn, gather(p), x)), None))
    x, _ = lax.scan(
        layer, hint(nn.cast(gather(params["embed"])[batch["tokens"]])), params["blocks"]
    )
    return nn.head(nn.norm(params["ln"], x), gather(params["head"]), batch["labels"])


def by_hand(mesh, params, batch):
    """Weights are cast, then gathered where they are used, and activations stay split."""
    on = lambda *spec: NamedSharding(mesh, P(*spec))
    split = lambda x: on(*[None] * (x.ndim - 1), "data") if x.size > 2**20 else on()
    place = lambda tree: jax.tree.map(lambda x: x.update(sharding=split(x)), tree)

    def gather(x):
        if x.ndim < 2:
            return x
        half = lax.with_sharding_constraint(x.astype(jnp.bfloat16), split(x))
        return lax.with_sharding_constraint(half, on())

    def step(params, opt_state, batch):
        hints = (
            lambda tree: jax.tree.map(gather, tree),
            lambda x: lax.with_sharding_constraint(x, on("data")),
        )
        value, grads = jax.value_and_grad(loss, 1)(networks.Specialist(), params, batch, *hints)
        updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), value

    state = place((params, jax.eval_shape(OPTIMIZER.init, params)))
    results = jax.tree.map(lambda x: x.sharding, state), on()
    batch = jax.tree.map(lambda x: x.update(sharding=on("data")), batch)
    return jax.jit(step, donate_argnums=(0, 1), out_shardings=results).lower(*state, batch)


def by_train_step(mesh, params, batch):
    plain = lambda params, batch: loss(networks.Plain(), params, batch)
    step = TrainStep(plain, OPTIMIZER, mesh=mesh, sharding="fsdp")
    return step.lower(step.init(params), batch)


def score(name, lowered):
    step = lowered.compile()
    text, plan = step.as_text(), step.memory_analysis()
    kernels, sent = roofline.kernels(text), roofline.sent(text, DEVICES)
    held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return (
        name,
        f"{(held + plan.temp_size_in_bytes) / 1e9:.1f} GB",
        f"{sent.total() / 1e9:.1f} GB",
        ", ".join(
            f"{' '.join(kind)} {size / 1e9:.1f}" for kind, size in sent.most_common() if size > 5e7
        ),
        sum(kernel.count for kernel in kernels if kernel.kind == "attention"),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=32)
    params = parameters(parser.parse_args().depth)
    mesh = Mesh(h100.devices(DEVICES), ("data",))
    batch = dict.fromkeys(("tokens", "labels"), jax.ShapeDtypeStruct((DEVICES, LENGTH), jnp.int32))
    steps = {"by hand": by_hand, "TrainStep": by_train_step}
    print_table(
        f"{sum(x.size for x in jax.tree.leaves(params)) / 1e9:.2f} billion parameters, per device",
        ("Step", "Memory", "Sent", "Of which", "cuDNN attention calls"),
        [score(name, build(mesh, params, batch)) for name, build in steps.items()],
    )
