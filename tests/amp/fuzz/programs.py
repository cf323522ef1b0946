"""Generating a program from a seed, and turning it into a function."""

import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxform as jf
from tests.amp.fuzz.templates import (
    CLOSED,
    CONSTRUCTS,
    INPUTS,
    MODES,
    OTHERS,
    PRODUCTS,
    SOFTMAXES,
    TEMPLATES,
)


def conv(dilation, groups, x, kernel):
    return lax.conv_general_dilated(
        x, kernel, (1,), "SAME", None, (dilation,), ("NWC", "WIO", "NWC"), groups
    )


def through_ref(a, b):
    ref = jax.new_ref(a)
    ref[0] += b[1]
    return ref[...]


def with_vjp(f):
    g = jax.custom_vjp(lambda a, b: f(a, b))
    g.defvjp(lambda a, b: (f(a, b), (a, b)), lambda saved, ct: jax.vjp(f, *saved)[1](ct / 2))
    return g


def with_saved_vjp(f):
    g = jax.custom_vjp(lambda a, b: f(a, b))
    g.defvjp(lambda a, b: jax.vjp(f, a, b), lambda pull, ct: pull(ct / 2))
    return g


def with_jvp(f):
    g = jax.custom_jvp(lambda a, b: f(a, b))
    g.defjvp(lambda primals, tangents: (g(*primals), jax.jvp(f, primals, tangents)[1] / 2))
    return g


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    kind: str
    args: tuple
    blocks: tuple = ()


@dataclasses.dataclass(frozen=True)
class Block:
    params: tuple
    steps: tuple
    result: str


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    body: Block
    mode: str
    dtype: str
    n: int
    recompute: bool
    jit: bool


def generate(seed):
    rng, names = random.Random(seed), (f"v{i}" for i in range(10**6))
    mode = rng.choice([*MODES, "value", "value", "grad", "grad", "grad"])

    def block(params, outer, depth, closed, reverse):
        scope, steps = [*outer, *params], []
        for _ in range(rng.randint(3, 8) if depth == 0 else rng.randint(1, 3)):
            weights = (3.5 if steps else 9, 1.5, 4, (2, 1, 0.5, 0)[depth])
            kind = rng.choice([*rng.choices((PRODUCTS, SOFTMAXES, OTHERS, CONSTRUCTS), weights)[0]])
            if kind == "while" and reverse:
                kind = "fori"
            if closed and kind == "cond":
                kind = "cond_data"
            args = [scope[-1] if rng.random() < 0.8 else rng.choice(scope), rng.choice(scope)]
            if rng.random() < 0.2:
                args.reverse()
            shut = kind in CLOSED
            blocks = tuple(
                block(
                    (next(names), next(names)),
                    [] if shut else scope,
                    depth + 1,
                    closed or shut,
                    reverse or kind == "inner_grad",
                )
                for hole in ("{f}", "{g}")
                if hole in TEMPLATES[kind]
            )
            steps.append(Step(next(names), kind, tuple(args), blocks))
            scope.append(steps[-1].name)
        return Block(params, tuple(steps), scope[-1])

    body = block(INPUTS[::-1], [], 0, False, mode not in ("value", "jvp"))
    dtype = rng.choice(["bfloat16", "bfloat16", "float16"])
    n = rng.choice([8, 10, 16])  # Autocast would round no narrower matmul.
    return Case(seed, body, mode, dtype, n, rng.random() < 0.9, rng.random() < 0.96)


def source(case):
    def lines(block, pad, shut):
        for step in block.steps:
            for letter, inner in zip("fg", step.blocks, strict=False):
                yield f"{pad}def {letter}_{step.name}({', '.join(inner.params)}):"
                if step.kind in CLOSED:
                    yield f"{pad}    w, u, ids, key = constants()"
                yield from lines(inner, pad + "    ", step.kind in CLOSED)
                # Branches and carries must agree on weak types, whatever the body ends with.
                yield f"{pad}    return jnp.asarray({inner.result}, jnp.float32)"
            text = TEMPLATES[step.kind].format(*step.args, f=f"f_{step.name}", g=f"g_{step.name}")
            yield f"{pad}{step.name} = {text}"

    out = case.body.result
    return "\n".join(
        [
            "def f(x, w, u, ids, key):",
            *lines(case.body, "    ", False),
            f"    return {out}, ids + 1",
        ]
    )


def build(case, matmul, cast):
    """The case as a function of its arrays, with this `P` and this `A`."""
    n, rng = case.n, np.random.default_rng(case.seed + 1)
    matrix, probe, other = rng.normal(size=(3, n, n)).astype(np.float32)
    order = rng.integers(n, size=n, dtype=np.int32)
    space = {
        **globals(),
        "checkpoint_name": checkpoint_name,
        "partial": functools.partial,
        "policies": jax.checkpoint_policies,
        "full": jf.full_precision,
        "n": n,
        "C": matrix,
        "mask": np.tril(np.ones((n, n), bool)),
        "constants": lambda: (*map(jnp.asarray, (matrix, other, order)), jax.random.key(1)),
        "loss": lambda f: lambda *args: jnp.sum(f(*args)[0] * probe) / n,
        "P": matmul,
        "A": cast,
        "nested": cast,
    }
    exec(f"{source(case)}\ndef run(args, xs):\n    return {MODES[case.mode]}", space)
    return space["run"]
