"""Seeded random programs for `jaxform.autocast`.

    python -m tests.amp.fuzz.run --seed 0 --count 200  # every oracle
    python -m tests.amp.fuzz.run --seed 0 --count 999 --trace-only  # exceptions and types
    python -m tests.amp.fuzz.run --seed 17 --count 1 --show      # one program again

Program `seed + i` is the same whatever the count. Each is Python source over float32 (n, n) values,
whose matmuls go through `P`, so it can be run plainly, under autocast, or as a reference that
rounds only the operands of matmuls (in the backward pass too). Findings, worst first:

    exception  autocast raises, and the plain function does not
    types      the tree, a shape, a dtype or a weak type differs
    nonfinite  NaN or infinity where the plain function and the references have none
    accuracy   the error is over FACTOR times the reference's, even if that rounds results too
    stored     it is over FACTOR times the reference's, but rounding results (rule 3) explains it

One rounding is luck, above all before a comparison, so a reference's error is the worst of several
rounding grids. Failures are minimised and printed. The exit status is 1 if any but `stored` occur.
"""

import argparse
import collections
import dataclasses
import functools
import sys
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxform as jf
from tests.amp.fuzz.programs import Block, Step, build, generate, source
from tests.amp.fuzz.templates import MODES, PRODUCTS

FACTOR, GRIDS = 4, 12
FAILURES = "exception", "types", "nonfinite", "accuracy"


def arrays(case):
    rng = np.random.default_rng(case.seed)
    x, w, u, *xs = rng.normal(size=(5, case.n, case.n)).astype(np.float32)
    ids = rng.integers(case.n, size=case.n, dtype=np.int32)
    return (*map(jnp.asarray, (x, w, u, ids)), jax.random.key(0)), jnp.asarray(np.stack(xs))


def references(case):
    """The case with rounded operands, and with rounded results too."""
    grid = {}

    def rounded(a):
        if a.dtype != jnp.float32:
            return a
        return lax.optimization_barrier(a.astype(case.dtype)).astype(jnp.float32)

    @jax.custom_jvp
    def rounds_cotangent(a):
        return a

    rounds_cotangent.defjvp(lambda p, t: (rounds_cotangent(p[0]), rounded(t[0])))
    for tier, after in (("operands", rounds_cotangent), ("results", rounded)):
        matmul = lambda op, a, b, after=after: after(
            op(rounded(jnp.asarray(a)), rounded(jnp.asarray(b)))
        )
        grid[tier] = jax.jit(build(case, matmul, lambda f: f))
    return grid


def jittered(case, inputs, i):
    """Inputs moved by about one half-precision step, so that everything rounds another way."""
    rng, eps = np.random.default_rng(i), float(jnp.finfo(case.dtype).eps)

    def move(a):
        if a.dtype != jnp.float32 or i == 0:
            return a
        return jnp.asarray(np.asarray(a) * (1 + 2 * eps * rng.uniform(-1, 1, a.shape)), jnp.float32)

    return jax.tree.map(move, inputs)


def types_of(tree):
    return jax.tree.map(lambda a: (a.shape, str(a.dtype), a.weak_type), tree)


def leaves(tree):
    return [np.asarray(a, np.float64) for a in jax.tree.leaves(tree)]


def check(case, trace_only=False):
    """Returns a verdict, a line that explains it, and the error over the reference's."""
    inputs, exact = arrays(case), lambda op, a, b: op(a, b)
    cast = functools.partial(jf.autocast, dtype=case.dtype, recompute=case.recompute)
    plain, mixed = jax.jit(build(case, exact, lambda f: f)), build(case, exact, cast)
    mixed = jax.jit(mixed) if case.jit or trace_only else mixed
    try:
        want = plain.eval_shape(*inputs) if trace_only else plain(*inputs)
    except Exception as error:
        return "invalid", f"{type(error).__name__}: {str(error)[:100]}", None
    try:
        got = mixed.eval_shape(*inputs) if trace_only else jax.block_until_ready(mixed(*inputs))
    except Exception as error:
        return "exception", f"{type(error).__name__}: {str(error).strip()[:300]}", None
    if types_of(got) != types_of(want):
        return "types", f"{types_of(got)} != {types_of(want)}", None
    if trace_only:
        return "ok", "", None
    want, got = leaves(want), leaves(got)
    if not all(np.isfinite(a).all() for a in want):
        return "plain_nonfinite", "", None

    def errors(results, truths):
        pairs = zip(leaves(results), leaves(truths), strict=False)
        return np.nan_to_num([np.linalg.norm(a - b) for a, b in pairs], nan=np.inf, posinf=np.inf)

    # No result is asked to be closer than one rounding of itself, or than float32's own noise.
    sizes = np.array([np.linalg.norm(a) for a in want])
    floor = sizes * float(jnp.finfo(case.dtype).eps) / 4 + 1e-5 * (1 + sizes.max())
    mine, ratios = errors(got, want), {}
    if np.all(mine <= FACTOR * floor):  # No reference could fail it, so none is compiled.
        return "ok", "", None
    for tier, reference in references(case).items():
        samples = [jittered(case, inputs, i) for i in range(GRIDS)]
        try:
            worst = np.max([errors(reference(*s), plain(*s)) for s in samples], 0)
        except Exception as error:
            return "no_reference", f"{type(error).__name__}: {str(error)[:100]}", None
        if not np.isfinite(worst).all():
            return "reference_nonfinite", "", None
        ratios[tier] = float(np.max(mine / np.maximum(worst, floor)))
        if ratios[tier] <= FACTOR:
            break
    ratio = ratios["operands"]
    if ratio <= FACTOR:
        return "ok", "", ratio
    text = (
        f"error {np.max(mine / (sizes + 1e-9)):.2g} of the result; over the references': {ratios}"
    )
    if not np.isfinite(mine).all():
        return "nonfinite", text, ratio
    return "accuracy" if ratios["results"] > FACTOR else "stored", text, ratio


def renamed(block, names):
    get = lambda v: names.get(v, v)
    steps = (
        Step(s.name, s.kind, tuple(map(get, s.args)), tuple(renamed(b, names) for b in s.blocks))
        for s in block.steps
    )
    return Block(block.params, tuple(steps), get(block.result))


def smaller_blocks(block):
    for i, step in reversed([*enumerate(block.steps)]):
        before, after = block.steps[:i], block.steps[i + 1 :]
        tail = Block(block.params, after, block.result)
        rest = lambda v, tail=tail, name=step.name: renamed(tail, {name: v})
        for arg in dict.fromkeys(step.args):  # Drop the step.
            yield Block(block.params, before + rest(arg).steps, rest(arg).result)
        for k, inner in enumerate(step.blocks):
            flat = renamed(
                inner, dict(zip(inner.params, step.args, strict=False))
            )  # Inline its body.
            tail = rest(flat.result)
            yield Block(block.params, before + flat.steps + tail.steps, tail.result)
            for less in smaller_blocks(inner):
                new = dataclasses.replace(
                    step, blocks=(*step.blocks[:k], less, *step.blocks[k + 1 :])
                )
                yield Block(block.params, (*before, new, *after), block.result)
        if step.kind in PRODUCTS and step.kind != "matmul":
            yield Block(
                block.params,
                (*before, dataclasses.replace(step, kind="matmul"), *after),
                block.result,
            )


def minimise(case, verdict, text, seconds):
    """Greedy. An exception is chased by tracing alone, if that shows it."""
    same = lambda v, t: v == verdict and (v != "exception" or t[:25] == text[:25])
    cheap = verdict in ("exception", "types") and same(*check(case, True)[:2])
    stop, skip, progress = time.process_time() + seconds, 0, False
    while time.process_time() < stop:
        tries = [dataclasses.replace(case, body=b) for b in smaller_blocks(case.body)]
        simpler = ("value", "grad")[: {"value": 0, "grad": 1}.get(case.mode, 2)]
        tries += [dataclasses.replace(case, mode=mode) for mode in simpler]
        if skip >= len(tries):
            if not progress:
                break
            skip, progress = 0, False
            continue
        found, why, _ = check(tries[skip], cheap)
        if same(found, why):
            case, text, progress = tries[skip], why, True
        else:
            skip += 1
    return case, text


def show(case):
    print(f"# {case.dtype}, n={case.n}, recompute={case.recompute}, jit={case.jit}")
    print(f"{source(case)}\n{MODES[case.mode]}\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--trace-only", action="store_true")
    parser.add_argument(
        "--optimise", action="store_true", help="let LLVM optimise, which is slower"
    )
    parser.add_argument("--show", action="store_true", help="print every program")
    parser.add_argument("--minimise", type=float, default=20, help="CPU seconds for each failure")
    parser.add_argument("--seconds", type=float, default=np.inf, help="start no program after this")
    options, tally, ratios = parser.parse_args(), collections.Counter(), []
    warnings.simplefilter("ignore")
    jax.config.update("jax_disable_most_optimizations", not options.optimise)
    start = time.monotonic()
    for seed in range(options.seed, options.seed + options.count):
        if time.monotonic() - start > options.seconds:
            break
        case = generate(seed)
        if options.show:
            show(case)
        verdict, text, ratio = check(case, options.trace_only)
        tally[verdict] += 1
        ratios += [] if ratio is None else [ratio]
        if verdict != "ok":
            print(f"seed {seed} ({case.mode}): {verdict} {text}", flush=True)
        if verdict in (*FAILURES, "stored") and options.minimise:
            case, text = minimise(case, verdict, text, options.minimise)
            print(f"# minimised: {text}")
            show(case)
        if seed % 25 == 24:
            jax.clear_caches()
    print(
        f"JAX {jax.__version__}, {tally.total()} programs from seed {options.seed}: {dict(tally)}"
    )
    if ratios:
        quantiles = np.quantile(ratios, [0.5, 0.9, 0.99, 1], method="lower").round(2)
        print(f"Error over the reference's in {len(ratios)} (median, 90%, 99%, worst):", *quantiles)
    return int(any(tally[kind] for kind in FAILURES))


if __name__ == "__main__":
    sys.exit(main())
