"""What a ConvNeXt block pays for running its depthwise convolution in float32.

With jaxform's "cuda" extra it estimates a training step on an H100. With `--cpu` it times a smaller
batch on this machine instead.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
from jax import lax

import h100
import jaxform as jf
import networks
import roofline
from measure import best_times, print_table

# The side of the feature map and its channels, in each stage of ConvNeXt-T.
STAGES = (56, 96), (28, 192), (14, 384), (7, 768)
BATCH, BATCH_ON_CPU = 128, 4


def block(nn, p, x):
    """A 7 x 7 filter for each channel, a norm and an MLP, added to the stream."""
    numbers = ("NHWC", "HWIO", "NHWC")
    x = nn.cast(x)
    h = lax.conv_general_dilated(
        x, nn.cast(p["filter"]), (1, 1), "SAME", None, None, numbers, x.shape[-1]
    )
    h = jax.nn.gelu(nn.linear(p["up"], nn.norm(p["norm"], h)))
    return x + nn.cast(p["scale"]) * nn.linear(p["down"], h)


def loss(nn, p, x):
    return jnp.mean(jnp.square(block(nn, p, x).astype(jnp.float32)))


def argument_types(batch, side, width):
    array = lambda *shape: jax.ShapeDtypeStruct(shape, jnp.float32)
    params = {
        "filter": array(7, 7, 1, width),
        "norm": {"w": array(width), "b": array(width)},
        "up": {"w": array(width, 4 * width), "b": array(4 * width)},
        "down": {"w": array(4 * width, width), "b": array(width)},
        "scale": array(width),
    }
    return params, array(batch, side, side, width)


def steps():
    plain = functools.partial(loss, networks.Plain())
    is_convolution = lambda op: op.primitive is lax.conv_general_dilated_p
    losses = {
        "float32": plain,
        "Specialist": functools.partial(loss, networks.Specialist()),
        "Autocast": jf.autocast(plain),
        "With `force`": jf.autocast(plain, force=is_convolution),
    }
    return {name: jax.value_and_grad(fn, (0, 1)) for name, fn in losses.items()}


def estimated(side, width):
    for step in steps().values():
        compiled = h100.compiled(step, *argument_types(BATCH, side, width))
        seconds = sum(kernel.seconds for kernel in roofline.kernels(compiled.as_text()))
        yield f"{1e3 * seconds:.2f} ({compiled.memory_analysis().temp_size_in_bytes / 1e6:,.0f})"


def timed(side, width):
    draw = lambda type_: 0.1 * jax.random.normal(jax.random.key(0), type_.shape)
    args = jax.tree.map(draw, argument_types(BATCH_ON_CPU, side, width))
    runs = {name: functools.partial(jax.jit(step), *args) for name, step in steps().items()}
    return [f"{1e3 * seconds:.0f}" for seconds in best_times(runs, rounds=4).values()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    if parser.parse_args().cpu:
        cells, title = timed, f"Milliseconds for {BATCH_ON_CPU} images"
    else:
        cells, title = estimated, f"Estimated H100 milliseconds (and megabytes) for {BATCH} images"
    rows = ((f"{side} x {side} x {width}", *cells(side, width)) for side, width in STAGES)
    print_table(title, ("Block", *steps()), rows)
