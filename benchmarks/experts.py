"""Time one layer of experts and its gradient, as the routing becomes uneven.

A *load* is the most tokens that any expert gets, over the mean. The clock's peer is PyTorch on the
CPU, if that is installed, with each expert's tokens picked out by hand. `--h100` estimates two
large layers instead, with the number of steps that their loops would take.
"""

import argparse
import functools
import importlib.util
import os

# Without a GPU, XLA cannot compile this sort for one.
os.environ["XLA_FLAGS"] = f"--xla_gpu_enable_cub_radix_sort=false {os.environ.get('XLA_FLAGS', '')}"

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxform as jf
import roofline
from jaxform._fuse.loops.mixtures import RoundCutter
from measure import best_times, error, flat, print_table

LOADS = 1, 1.2, 2, 4
# The tokens, their width, an expert's hidden width, the experts, and how many a token chooses.
ON_CPU = (512, 128, 256, 8, 2), (4096, 256, 512, 16, 2), (2048, 256, 128, 64, 4)
ON_H100 = (8192, 4096, 14336, 8, 2), (16384, 2048, 768, 128, 8)


def expert(p, x):
    return (jax.nn.silu(x @ p["gate"]) * (x @ p["up"])) @ p["down"]


def loss(chosen, params, x, scores):
    best, ids = lax.top_k(scores, chosen)
    gates = (jax.nn.one_hot(ids, scores.shape[1]) * jax.nn.softmax(best)[..., None]).sum(1)
    return jnp.square(jnp.einsum("te,etd->td", gates, jax.vmap(expert, (0, None))(params, x))).sum()


def evenly_routed(chosen, params, x, scores):
    """The limit for a specialist: one batched matmul, which is right only at a load of 1."""
    best, ids = lax.top_k(scores, chosen)
    order = jnp.argsort(ids.ravel())
    rows = x.astype(jnp.bfloat16)[order // chosen].reshape(scores.shape[1], -1, x.shape[1])
    rows = jax.vmap(expert)(params, rows).reshape(-1, x.shape[1])[jnp.argsort(order)]
    return jnp.square((rows.reshape(*ids.shape, -1) * jax.nn.softmax(best)[..., None]).sum(1)).sum()


def loads_of(scores, chosen):
    return np.bincount(np.argsort(-scores)[:, :chosen].ravel(), minlength=scores.shape[1])


def scores_with(load, tokens, count, chosen):
    """Random scores, with a bias that rises across the experts until the last has that load."""
    noise = np.random.default_rng(0).standard_normal((tokens, count), np.float32)
    for slope in np.linspace(0, 8, 161, dtype=np.float32):
        scores = noise + slope * np.linspace(-1, 1, count, dtype=np.float32)
        if loads_of(scores, chosen).max() >= load * tokens * chosen / count:
            break
    return scores


def shapes(width, hidden, count):
    return {"down": (count, hidden, width), **dict.fromkeys(("gate", "up"), (count, width, hidden))}


def torch_step(chosen, *args):
    torch = importlib.import_module("torch")
    args = jax.tree.map(lambda x: torch.tensor(np.asarray(x), requires_grad=True), args)
    params, x, scores = args

    def step():
        best, ids = scores.topk(chosen)
        order, sizes = ids.ravel().argsort(), ids.ravel().bincount(minlength=scores.shape[1])
        weights = (params[name].unbind() for name in ("gate", "up", "down"))
        each = zip(x[order // chosen].split(sizes.tolist()), *weights, strict=True)
        rows = torch.cat([(torch.nn.functional.silu(y @ a) * (y @ b)) @ c for y, a, b, c in each])
        gated = rows * best.softmax(-1).ravel()[order, None]
        total = torch.zeros_like(x).index_add(0, order // chosen, gated).square().sum()
        return [g.numpy() for g in torch.autograd.grad(total, jax.tree.leaves(args))]

    return step


def measured(tokens, width, hidden, count, chosen):
    rng, fn = np.random.default_rng(1), functools.partial(loss, chosen)
    normal = lambda shape: jnp.asarray(rng.standard_normal(shape, np.float32) / shape[-2] ** 0.5)
    params = {name: normal(shape) for name, shape in shapes(width, hidden, count).items()}
    x = normal((tokens, width)) * tokens**0.5
    forms = {"plain": fn, "fuse": jf.fuse(fn), "autocast": jf.autocast(fn)}
    steps = {name: jax.jit(jax.grad(form, (0, 1, 2))) for name, form in forms.items()}
    for load in LOADS:
        args = params, x, jnp.asarray(scores_with(load, tokens, count, chosen))
        runs = {name: functools.partial(step, *args) for name, step in steps.items()}
        if importlib.util.find_spec("torch"):
            runs["PyTorch"] = torch_step(chosen, *args)
        exact = flat(runs["plain"]())
        errors = [error(flat(run()), exact) for run in [*runs.values()][1:]]
        times = [f"{1e3 * seconds:.1f}" for seconds in best_times(runs, rounds=4).values()]
        layer = f"{chosen} of {count}, {tokens} tokens"
        yield layer, load, *times, *[""] * (4 - len(times)), ", ".join(errors)


def trips(fn, types, loads):
    """How many groups of experts overflow their first round, and their mean number of rounds."""
    ops = jf.stage(fn, *types).ops
    (operation,) = [op.params["operation"] for op in ops if "operation" in op.params]
    (_, group), (_, in_a_round) = RoundCutter(operation.plan)("cuda")
    fullest = np.sort(loads)[::-group] - operation.plan.capacity
    rounds = np.ceil(fullest[fullest > 0] / in_a_round)
    return len(rounds), rounds.mean() if len(rounds) else 0


def estimated(tokens, width, hidden, count, chosen):
    h100 = importlib.import_module("h100")
    half = {
        k: jax.ShapeDtypeStruct(v, jnp.bfloat16) for k, v in shapes(width, hidden, count).items()
    }
    types = half, *(jax.ShapeDtypeStruct((tokens, n), jnp.float32) for n in (width, count))
    fn, limit = (functools.partial(form, chosen) for form in (loss, evenly_routed))
    forms = jf.autocast(fn, fuse=False), limit, jf.autocast(fn)
    dense, even, ours = (h100.compiled(jax.grad(f, (0, 1, 2)), *types).as_text() for f in forms)
    ms = lambda *args: f"{1e3 * sum(kernel.seconds for kernel in roofline.kernels(*args)):.1f}"
    loads = (loads_of(scores_with(load, tokens, count, chosen), chosen) for load in LOADS)
    routed = (ms(ours, trips(jf.fuse(fn), types, each)) for each in loads)
    return f"{chosen} of {count}, {tokens} tokens", ms(dense), ms(even), *routed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--h100", action="store_true")
    if parser.parse_args().h100:
        headings = "Layer", "Every expert", "Exactly even", *(f"Load {load}" for load in LOADS)
        print_table("Estimated ms", headings, [estimated(*size) for size in ON_H100])
    else:
        headings = "Layer", "Load", "Plain JAX", "`fuse`", "Autocast", "PyTorch", "Errors"
        print_table("Measured ms", headings, (row for size in ON_CPU for row in measured(*size)))
