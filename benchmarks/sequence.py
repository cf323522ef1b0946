"""One training step on a single long sequence that eight H100s share.

It only compiles, so it needs no GPU. The estimate leaves out the time spent sending.
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

import fsdp
import h100
import networks
import roofline
from jaxform.train import TrainStep
from measure import print_table

RUNS = (2**17, 1), (2**17, 8), (2**20, 8)


def row(depth, length, devices):
    loss = lambda params, batch: fsdp.loss(networks.Plain(), params, batch)
    mesh = Mesh(h100.devices(8)[:devices], ("sequence",))
    step = TrainStep(loss, optax.adamw(1e-4), mesh=mesh, sharding="fsdp", sequence_axes="sequence")
    batch = dict.fromkeys(("tokens", "labels"), jax.ShapeDtypeStruct((1, length), jnp.int32))
    compiled = step.lower(step.init(fsdp.parameters(depth)), batch).compile()
    text, plan = compiled.as_text(), compiled.memory_analysis()
    kernels = roofline.kernels(text)
    attention = sum(kernel.seconds for kernel in kernels if kernel.kind == "attention")
    return (
        f"{length:,}",
        devices,
        f"{sum(kernel.seconds for kernel in kernels):.2f}",
        f"{attention:.2f}",
        f"{(plan.argument_size_in_bytes + plan.temp_size_in_bytes) / 1e9:.1f}",
        f"{roofline.sent(text, devices).total() / 1e9:.1f}",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=4)
    depth = parser.parse_args().depth
    headings = "Tokens", "Devices", "Seconds", "Of attention", "GB held", "GB sent"
    print_table("Estimated for each H100", headings, (row(depth, *run) for run in RUNS))
