"""Data-parallel training in float16, with and without a loss scale.

The loss is weighted by 1e-6, as one small term of a larger objective might be. Adam does not mind
in float32, but in float16 the gradients vanish unless the loss is scaled.
"""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
from tqdm import tqdm

import digits
import jaxform as jf
from jaxform.train import TrainStep

MODEL, WEIGHT = digits.ConvNet(), 1e-6


def loss(params, batch):
    return WEIGHT * digits.loss(MODEL, params, batch)


def train(name, scale, steps):
    training, test = digits.load()
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    optimizer = optax.adam(1e-2, eps=1e-14)
    step = TrainStep(
        loss, optimizer, dtype=jnp.float16, mesh=mesh, microbatches=2, loss_scale=scale
    )
    state, history = step.init(digits.init(MODEL, 0)), []
    for batch in tqdm(digits.batches(training, 32 * mesh.size, steps, 0), name, steps, unit="step"):
        state, metrics = step(state, batch)
        history.append((float(metrics.loss) / WEIGHT, float(state.loss_scale.value)))
    return history, digits.accuracy(MODEL.apply, jax.device_get(state.params), test)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", default="data_parallel.png")
    options = parser.parse_args(argv)
    scales = {
        "dynamic scale": jf.LossScale(growth_interval=10, maximum=2.0**60),
        "no scale": jf.LossScale(1.0, minimum=1.0, maximum=1.0),
    }
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    accuracies = {}
    for name, scale in scales.items():
        history, accuracies[name] = train(name, scale, options.steps)
        losses, values = zip(*history, strict=True)
        left.semilogy(losses, label=name)
        right.semilogy(values, base=2)
    left.set(xlabel="step", ylabel="cross-entropy")
    right.set(xlabel="step", ylabel="loss scale")
    left.legend()
    figure.savefig(options.plot, dpi=90)
    for name, accuracy in accuracies.items():
        print(f"{name}: test accuracy {accuracy:.1%} on {jax.device_count()} device(s)")
    print(f"The curves are in {options.plot}.")
    return accuracies


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)  # With no accelerator, act as four devices.
    main()
