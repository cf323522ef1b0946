"""One line of autocast against float32 and a specialist's bfloat16 code, on four real networks.

With an NVIDIA GPU, times and errors are measured. Without one, XLA compiles for an H100, and times
are estimated from its kernels.
"""

import argparse
import collections
import functools

import jax
import jax.numpy as jnp

import h100
import jaxform as jf
import networks
import roofline
from measure import best_times, error, flat, print_table

STANDARD = "gpt2", "llama", "vit", "resnet"
HEADINGS = "Model", "Approach", "Time", "Compiled peak", "Time ratio", "Memory ratio", "Error"
Score = collections.namedtuple("Score", "model approach seconds bytes ratios error")


def approaches(loss, dtype):
    plain = functools.partial(loss, networks.Plain())
    specialist = functools.partial(loss, networks.Specialist())
    return {"float32": plain, "specialist": specialist, "autocast": jf.autocast(plain, dtype)}


def dearest(kernels, count):
    """Kernels with the same results and traffic, from the dearest down."""
    groups = collections.defaultdict(list)
    for kernel in kernels:
        groups[kernel.kind, kernel.type[:60], round(kernel.bytes / 1e6)].append(kernel.seconds)
    ranked = sorted(groups.items(), key=lambda group: -sum(group[1]))[:count]
    return [(f"{1e3 * sum(times):.2f} ms", len(times), *key) for key, times in ranked]


def score(name, dtype, inference=False, listed=0):
    """A `Score` for each approach. It also prints the `listed` dearest kinds of kernel."""
    loss, types = networks.MODELS[name]()
    args = networks.arguments(types) if h100.HAS_GPU else None
    seconds, memory, errors, exact = {}, {}, collections.defaultdict(str), None
    for approach, fn in approaches(loss, jnp.dtype(dtype)).items():
        step = h100.compiled(fn if inference else jax.value_and_grad(fn), *types)
        kernels = roofline.kernels(step.as_text())
        memory[approach] = step.memory_analysis().temp_size_in_bytes
        seconds[approach] = sum(kernel.seconds for kernel in kernels)
        if h100.HAS_GPU:
            seconds |= best_times({approach: functools.partial(step, *args)}, 10)
            found = flat(step(*args) if inference else step(*args)[1])
            errors[approach] = "" if exact is None else error(found, exact)
            exact = found if exact is None else exact
        if listed:
            headings = "Estimated time", "Calls", "Kind", "Results", "MB moved"
            print_table(f"{name}, {approach}", headings, dearest(kernels, listed))
    for approach in seconds:
        ratios = [figure[approach] / figure["specialist"] for figure in (seconds, memory)]
        yield Score(name, approach, seconds[approach], memory[approach], ratios, errors[approach])


def cells(row):
    figures = f"{1e3 * row.seconds:.1f} ms", f"{row.bytes / 1e6:,.0f} MB"
    return row.model, row.approach, *figures, *(f"{x:.2f}" for x in row.ratios), row.error


def chart(path, title, scores):
    import matplotlib.pyplot as plt  # A machine that only has JAX can run the rest.

    figure, panels = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    colours = {"float32": "#b4b4b4", "specialist": "#55606e", "autocast": "#e8710a"}
    measures = ("Time (ms)", "seconds", 1e3), ("Memory (GB)", "bytes", 1e-9)
    for panel, (label, field, unit) in zip(panels, measures, strict=True):
        heights = {
            a: [getattr(s, field) * unit for s in scores if s.approach == a] for a in colours
        }
        models = list(dict.fromkeys(s.model for s in scores))
        bars = panel.grouped_bar(heights, tick_labels=models, colors=colours.values())
        for group in bars.bar_containers:
            panel.bar_label(group, fmt="%.0f" if field == "seconds" else "%.1f", fontsize=8)
        panel.set(ylabel=label)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=networks.MODELS, default=STANDARD)
    parser.add_argument("--inference", action="store_true", help="take no gradient")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--kernels", type=int, default=0, help="list this many of the dearest")
    parser.add_argument("--chart", metavar="FILE", help="draw the times and the memory")
    options = parser.parse_args()
    how = "measured on" if h100.HAS_GPU else "estimated, not measured, for an absent"
    title = f"Times are {how} {h100.devices()[0].device_kind}"
    settings = options.dtype, options.inference, options.kernels
    scores = [row for name in options.models for row in score(name, *settings)]
    print_table(title, HEADINGS, map(cells, scores))
    if options.chart:
        chart(options.chart, title, scores)
