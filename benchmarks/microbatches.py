"""What microbatches cost: a step's memory, arithmetic and reductions, from the compiled program."""

import jax
import jax.numpy as jnp
import optax

from jaxform import debug
from jaxform.train import TrainStep
from measure import gpt2, print_table
from training import reduced_bytes

xent = optax.softmax_cross_entropy_with_integer_labels


def masked_mean(params, batch):
    logits, mask = gpt2.forward(params, batch["tokens"])[:, :-1], batch["mask"][:, 1:]
    return jnp.sum(xent(logits, batch["tokens"][:, 1:]) * mask) / mask.sum()


def contrastive(params, batch):
    left, right = (gpt2.forward(params, half)[:, -1] for half in jnp.split(batch["tokens"], 2, 1))
    return xent(left @ right.T, jnp.arange(len(left))).mean()


def rows(params, batch, mesh):
    size = sum(x.nbytes for x in jax.tree.leaves(params))
    for loss in (masked_mean, contrastive):
        whole = None
        for count in (1, 2, 8, 32):
            step = TrainStep(loss, optax.adam(1e-4), mesh=mesh, microbatches=count)
            state = step.init(params)
            compiled, flops = (
                step.lower(state, batch).compile(),
                debug.cost(step, state, batch).matmul_flops,
            )
            whole = whole or flops
            loops = compiled.as_text().split("\nENTRY")[0]
            memory = f"{compiled.memory_analysis().temp_size_in_bytes / 1e6:.0f} MB"
            reduced = reduced_bytes(compiled.as_text()) / size, reduced_bytes(loops)
            yield (
                loss.__name__,
                count,
                memory,
                f"{flops / whole:.2f}",
                f"{reduced[0]:.2f}",
                reduced[1],
            )


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    tokens = jnp.zeros((256, 256), jnp.int32)
    print_table(
        "A bfloat16 step of a transformer, on 256 x 256 tokens and four devices",
        (
            "Loss",
            "Microbatches",
            "A device's work space",
            "Matmul work",
            "Reduced, over the parameters",
            "In loops",
        ),
        rows(
            gpt2.random_params(1024, 128, depth=4, context=256),
            {"tokens": tokens, "mask": tokens > 0},
            jax.make_mesh((4,), ("data",)),
        ),
    )
