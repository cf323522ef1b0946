"""Float32, casting everything, casts placed by hand and autocast, on random weights.

It runs on whatever device JAX has. Sizes default to small on a CPU and to large elsewhere.
"""

import argparse
import functools
import time

import jax
import jax.numpy as jnp
import jmp
from jax import lax

import jaxform as jf
from measure import best_times, error, flat, gpt2, print_table


def by_hand(product, dtype, x, w):
    """What careful authors write: cast for the product, and do the rest in float32."""
    return product(x.astype(dtype), w.astype(dtype)).astype(jnp.float32)


def transformer(large):
    width, depth, batch, length = (768, 12, 16, 1024) if large else (256, 4, 4, 256)
    params = gpt2.random_params(8192, width, depth=depth, context=length)
    tokens = jax.random.randint(jax.random.key(1), (batch, length), 0, 8192)

    def loss(params, tokens, cast=lambda product, x, w: product(x, w)):
        def linear(p, x):
            return cast(jnp.matmul, x, p["w"]) + p["b"]

        x = params["wte"][tokens] + params["wpe"]
        for p in params["blocks"]:
            qkv = linear(p["qkv"], gpt2.layer_norm(p["ln1"], x))
            q, k, v = qkv.reshape(batch, length, 3, -1, gpt2.HEAD_SIZE).transpose(2, 0, 3, 1, 4)
            scores = cast(jnp.matmul, q, k.mT) / gpt2.HEAD_SIZE**0.5
            weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf))
            x += linear(p["out"], cast(jnp.matmul, weights, v).swapaxes(1, 2).reshape(x.shape))
            x += linear(p["down"], jax.nn.gelu(linear(p["up"], gpt2.layer_norm(p["ln2"], x))))
        logits = cast(jnp.matmul, gpt2.layer_norm(params["ln"], x), params["wte"].T)
        return gpt2.cross_entropy(logits, tokens)

    return loss, params, tokens


def convolutional(activation, large):
    """A residual network with batch normalisation."""
    channels, batch, side = (128, 128, 56) if large else (32, 16, 32)
    keys = jax.random.split(jax.random.key(0), 9)
    params = [
        jax.random.normal(k, (3, 3, channels, channels)) / (3 * channels**0.5) for k in keys[1:]
    ]
    layout = ("NHWC", "HWIO", "NHWC")
    conv = functools.partial(
        lax.conv_general_dilated, window_strides=(1, 1), padding="SAME", dimension_numbers=layout
    )

    def loss(params, x, cast=lambda product, x, w: product(x, w)):
        def layer(x, w):
            return jax.nn.standardize(cast(conv, x, w), axis=(0, 1, 2))

        for first, second in zip(params[::2], params[1::2], strict=True):
            x = activation(x + layer(activation(layer(x, first)), second))
        return -jax.nn.log_softmax(x.mean((1, 2)))[:, 0].mean()

    return loss, params, jax.random.normal(keys[0], (batch, side, side, channels))


def approaches(loss, dtype):
    policy = jmp.Policy(jnp.float32, dtype, jnp.float32)
    return {
        "float32": loss,
        "cast everything (jmp)": lambda *args: policy.cast_to_output(
            loss(*policy.cast_to_compute(args))
        ),
        "casts by hand": functools.partial(
            loss, cast=lambda product, *xs: by_hand(product, dtype, *xs)
        ),
        "autocast": jf.autocast(loss, dtype),
    }


def compare(loss, params, data, dtype):
    scale, steps, seconds = 1024.0, {}, {}
    functions = approaches(loss, dtype)
    for name, fn in functions.items():
        start = time.perf_counter()
        step = jax.jit(jax.grad(lambda *args, fn=fn: scale * fn(*args)))
        steps[name] = step.lower(params, data).compile()
        seconds[name] = time.perf_counter() - start
    times = best_times({k: functools.partial(step, params, data) for k, step in steps.items()}, 5)
    with jax.default_matmul_precision("highest"):
        exact = scale * flat(jax.jit(jax.grad(loss))(params, data))
    for name, step in steps.items():
        yield (
            name,
            f"{times[name] * 1e3:.0f} ms",
            f"{step.memory_analysis().temp_size_in_bytes / 1e6:.0f} MB",
            f"{jf.amp.explain(functions[name], params, data).stored_bytes / 1e6:.1f} MB",
            f"{seconds[name]:.1f} s",
            error(flat(step(params, data)), exact),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    default = "small" if jax.default_backend() == "cpu" else "large"
    parser.add_argument("--size", choices=("small", "large"), default=default)
    options = parser.parse_args()
    models = {
        "Transformer": transformer,
        "ReLU convolutional net": functools.partial(convolutional, jax.nn.relu),
        "SiLU convolutional net": functools.partial(convolutional, jax.nn.silu),
    }
    for title, build in models.items():
        print_table(
            f"{title}, {options.size}, {options.dtype}",
            ("Approach", "Step", "Compiled peak", "Residuals", "Compile", "Gradient error"),
            compare(*build(options.size == "large"), jnp.dtype(options.dtype)),
        )
