"""Timing, errors, printing and the examples' transformer, for all the benchmarks."""

import importlib
import itertools
import os
import pathlib
import platform
import sys
import time

import jax
import numpy as np

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
gpt2 = importlib.import_module("gpt2")


def best_times(runs, rounds=7, clock=time.perf_counter):
    """The least time of each named function. They take turns, so that they share any noise."""
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(rounds):
        for name, run in runs.items():
            start = clock()
            jax.block_until_ready(run())
            best[name] = min(best[name], clock() - start)
    return best


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)], dtype=np.float64)


def error(found, exact):
    """The relative L2 error of a flat array, as text."""
    return f"{np.linalg.norm(found - exact) / np.linalg.norm(exact):.1e}"


def print_table(title, headings, rows):
    machine = f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores"
    print(f"\n{title} (JAX {jax.__version__}; {machine})\n")
    for row in itertools.chain([headings, ["---"] * len(headings)], rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
