"""Time against memory for autocast's budgets, with checkpoints placed by hand as points.

Each step is compiled for an H100, and its time is estimated from its kernels.
"""

import argparse
import functools

import jax

import h100
import jaxform as jf
import networks
import roofline
from measure import print_table

POLICIES = {"every matmul": ("narrow", "wide"), "the smaller matmuls": ("narrow",), "nothing": ()}
SHARES = 1, 0.82, 0.5, 0.3, 0.15, 0.08
SIZES = {
    "llama": {"batch": 8, "depth": 12, "vocabulary": 32000},
    "gpt2": {"batch": 32, "vocabulary": 8192},
}


def cost(fn, types):
    """Gigabytes and milliseconds."""
    step = h100.compiled(jax.value_and_grad(fn), *types)
    seconds = sum(kernel.seconds for kernel in roofline.kernels(step.as_text()))
    return step.memory_analysis().temp_size_in_bytes / 1e9, 1e3 * seconds


def points(name):
    loss, types = networks.MODELS[name](**SIZES[name])
    by_hand = {
        f"keeps {label}": cost(functools.partial(loss, networks.Specialist(saved)), types)
        for label, saved in POLICIES.items()
    }
    plain = functools.partial(loss, networks.Plain())
    stored = jf.amp.explain(jf.autocast(plain), *types).stored_bytes
    budgets = {f"{x:.0%}": cost(jf.autocast(plain, memory=int(x * stored)), types) for x in SHARES}
    return by_hand, budgets


def chart(path, results):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(
        1, len(results), figsize=(9, 3.2), layout="constrained", squeeze=False
    )
    for panel, (name, (by_hand, budgets)) in zip(panels[0], results.items(), strict=True):
        panel.plot(*zip(*budgets.values(), strict=True), "o-", color="#e8710a", label="memory=")
        for (label, point), marker in zip(by_hand.items(), "s^D", strict=True):
            panel.plot(*point, marker, color="#55606e", label=f"by hand: {label}")
        panel.set(title=name, xlabel="Compiled peak (GB)", ylabel="Estimated time (ms)", xlim=0)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0, 0].legend(frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--chart", metavar="FILE", help="draw the times against the memory")
    options = parser.parse_args()
    results = {name: points(name) for name in options.models}
    rows = (
        (name, label, f"{milliseconds:.1f} ms", f"{gigabytes:.2f} GB")
        for name, (by_hand, budgets) in results.items()
        for label, (gigabytes, milliseconds) in (by_hand | budgets).items()
    )
    print_table(
        "Estimated for an H100", ("Model", "Policy or budget", "Time", "Compiled peak"), rows
    )
    if options.chart:
        chart(options.chart, results)
