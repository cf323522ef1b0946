"""How much longer a training step takes to trace and lower with jaxform than in plain JAX.

With the `checkpoints` extra, KerasHub's architectures are timed too.
"""

import functools
import gc
import importlib.util
import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxform as jf
import networks
from jaxform.train import TrainStep
from measure import print_table

DEPTH, BATCH, MICROBATCHES = 30, 8, 4
OPTIMIZER = optax.adamw(1e-3)
X = jnp.ones((8, 8))


def written_by_hand(name):
    loss, (params, *batch) = networks.MODELS[name](batch=BATCH, depth=DEPTH)
    return lambda params, batch: loss(networks.Plain(), params, *batch), params, batch


def from_keras_hub(name, **options):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras_hub

    sizes = {"hidden_dim": 128, "intermediate_dim": 256, "num_query_heads": 4}
    backbone = getattr(keras_hub.models, f"{name}Backbone")
    model = backbone(1000, num_layers=DEPTH, num_key_value_heads=2, **sizes, **options)
    fixed = [variable.value for variable in model.non_trainable_variables]

    def loss(params, batch):
        hidden, _ = model.stateless_call(params, fixed, batch)
        logits = hidden @ params[0].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["token_ids"]).mean()

    params = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in model.trainable_variables]
    ids = np.ones((BATCH, 512), np.int32)
    return loss, params, {"token_ids": ids, "padding_mask": ids}


def softmaxes():
    def loss(x, _):
        return functools.reduce(lambda x, _: jax.nn.softmax(x @ x), range(100), x).sum()

    return loss, X, None


def nested_scans():
    def level(depth, x):
        x = jnp.tanh(x @ x)
        return lax.scan(lambda x, _: (level(depth - 1, x), None), x, length=2)[0] if depth else x

    return lambda x, _: level(DEPTH, x).sum(), X, None


def plain_step(loss, microbatches):
    def gradient(params, batch):
        if microbatches == 1:
            return jax.grad(loss)(params, batch)
        parts = jax.tree.map(lambda x: x.reshape(microbatches, -1, *x.shape[1:]), batch)
        add = lambda total, part: (jax.tree.map(jnp.add, total, jax.grad(loss)(params, part)), None)
        return lax.scan(add, jax.tree.map(jnp.zeros_like, params), parts)[0]

    def step(params, state, batch):
        updates, state = OPTIMIZER.update(gradient(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    return step


def seconds(lower):
    """The least of three times, each with JAX's caches empty."""
    times = []
    for _ in range(3):
        jax.clear_caches()
        gc.collect()
        start = time.process_time()
        lower()
        times.append(time.process_time() - start)
    return min(times)


def of_gradient(loss, params, batch):
    return seconds(lambda: jax.jit(jax.grad(loss)).lower(params, batch))


def step_ratio(loss, params, batch, microbatches):
    def ours():
        step = TrainStep(loss, OPTIMIZER, microbatches=microbatches, unpad=False)
        step.lower(step.init(params), batch)

    state = jax.eval_shape(OPTIMIZER.init, params)
    plain = lambda: jax.jit(plain_step(loss, microbatches)).lower(params, state, batch)
    return seconds(ours) / seconds(plain)


def row(name, make):
    loss, params, batch = make()
    plain = of_gradient(loss, params, batch)
    transformed = [jf.autocast(loss, fuse=False), jf.autocast(loss)]
    ratios = [of_gradient(fn, params, batch) / plain for fn in transformed]
    if batch is not None:
        stored = jf.amp.explain(jf.autocast(loss), params, batch).stored_bytes
        ratios.append(of_gradient(jf.autocast(loss, memory=stored // 2), params, batch) / plain)
        ratios += [step_ratio(loss, params, batch, count) for count in (1, MICROBATCHES)]
    cells = [f"{ratio:.1f}" for ratio in ratios]
    return name, f"{plain:.1f} s", *cells, *[""] * (5 - len(cells))


PROGRAMS = {
    "GPT-2": functools.partial(written_by_hand, "gpt2"),
    "Llama": functools.partial(written_by_hand, "llama"),
    "ViT": functools.partial(written_by_hand, "vit"),
    "100 softmaxes": softmaxes,
    f"Scans nested {DEPTH} deep": nested_scans,
}
IN_KERAS_HUB = {
    "KerasHub's Llama 3": functools.partial(from_keras_hub, "Llama3"),
    "KerasHub's Gemma 2": functools.partial(
        from_keras_hub, "Gemma", head_dim=32, use_post_ffw_norm=True, attention_logit_soft_cap=50.0
    ),
    "KerasHub's Mixtral": functools.partial(from_keras_hub, "Mixtral", num_experts=4),
}

if __name__ == "__main__":
    programs = PROGRAMS | (IN_KERAS_HUB if importlib.util.find_spec("keras_hub") else {})
    headings = "`fuse=False`", "Autocast", "Half the memory", "`TrainStep`", "4 microbatches"
    rows = (row(name, make) for name, make in programs.items())
    print_table("Times plain JAX's time to lower", ("Program", "Plain JAX", *headings), rows)
