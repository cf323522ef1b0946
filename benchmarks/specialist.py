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


def score(name, options):
    loss, types = networks.MODELS[name]()
    args = networks.arguments(types) if h100.HAS_GPU else None
    seconds, memory, errors, exact = {}, {}, collections.defaultdict(str), None
    for approach, fn in approaches(loss, jnp.dtype(options.dtype)).items():
        step = h100.compiled(fn if options.inference else jax.value_and_grad(fn), *types)
        kernels = roofline.kernels(step.as_text())
        memory[approach] = step.memory_analysis().temp_size_in_bytes
        seconds[approach] = sum(kernel.seconds for kernel in kernels)
        if h100.HAS_GPU:
            seconds |= best_times({approach: functools.partial(step, *args)}, 10)
            found = flat(step(*args) if options.inference else step(*args)[1])
            errors[approach] = "" if exact is None else error(found, exact)
            exact = found if exact is None else exact
        if options.kernels:
            headings = "Estimated time", "Calls", "Kind", "Results", "MB moved"
            print_table(f"{name}, {approach}", headings, dearest(kernels, options.kernels))
    for approach in seconds:
        time, room = (figure[approach] / figure["specialist"] for figure in (seconds, memory))
        figures = f"{1e3 * seconds[approach]:.1f} ms", f"{memory[approach] / 1e6:,.0f} MB"
        yield name, approach, *figures, f"{time:.2f}", f"{room:.2f}", errors[approach]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=networks.MODELS, default=networks.MODELS)
    parser.add_argument("--inference", action="store_true", help="take no gradient")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--kernels", type=int, default=0, help="list this many of the dearest")
    options = parser.parse_args()
    how = "measured" if h100.HAS_GPU else "estimated, not measured, for an absent"
    print_table(
        f"Times are {how} {'on ' * h100.HAS_GPU}{h100.devices()[0].device_kind}",
        ("Model", "Approach", "Time", "Compiled peak", "Time ratio", "Memory ratio", "Error"),
        [row for name in options.models for row in score(name, options)],
    )
