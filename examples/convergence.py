"""Train a convolutional net and a transformer in float32, bfloat16 and FP8, and plot the curves."""

import argparse
import functools

import matplotlib.pyplot as plt
import numpy as np
import optax
from tqdm import tqdm

import digits
import jaxform as jf
from jaxform.train import TrainStep

COLOURS = {"float32": "tab:blue", "bfloat16": "tab:orange", "float8_e4m3fn": "tab:green"}


def train(model, dtype, seeds, steps):
    """For each seed, the losses and the final test accuracy."""
    training, test = digits.load()
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, steps))
    options = {"dtype": dtype, "force": "*" if "8" in dtype else ()}  # These layers are small.
    step = TrainStep(functools.partial(digits.loss, model), optimizer, **options)
    for seed in tqdm(range(seeds), desc=f"{type(model).__name__}, {dtype}", unit="seed"):
        state, losses = step.init(digits.init(model, seed)), []
        for batch in digits.batches(training, 64, steps, seed):
            state, metrics = step(state, batch)
            losses.append(float(metrics.loss))
        yield losses, digits.accuracy(jf.autocast(model.apply, **options), state.params, test)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--plot", default="convergence.png")
    options = parser.parse_args(argv)
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    accuracies = {}
    for model, panel in zip((digits.ConvNet(), digits.Transformer()), panels, strict=True):
        name = type(model).__name__
        for dtype, colour in COLOURS.items():
            losses, scores = zip(*train(model, dtype, options.seeds, options.steps), strict=True)
            accuracies[name, dtype] = scores
            panel.semilogy(np.mean(losses, 0), color=colour, label=dtype, linewidth=1, alpha=0.8)
        panel.set(title=name, xlabel="step")
    panels[0].set_ylabel(f"training loss, mean of {options.seeds} seeds")
    panels[0].legend()
    figure.savefig(options.plot, dpi=90)
    for (name, dtype), scores in accuracies.items():
        spread = f"{min(scores):.1%} to {max(scores):.1%}"
        print(f"{name:12}{dtype:14} test accuracy {np.mean(scores):.1%} ({spread})")
    print(f"The curves are in {options.plot}.")
    return accuracies


if __name__ == "__main__":
    main()
