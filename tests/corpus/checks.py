"""Running a program of the corpus in every context that it allows."""

import jax
import jax.numpy as jnp

from tests.helpers import inexact

# `jax.jit` cannot differentiate these either: their rules close over a tracer.
NO_STAGED_GRAD = {"custom_jvp_closure", "custom_vjp_closure"}
# These have a body that cannot take extra operands or results.
SEALED = {
    *("composite", "conjugate_gradients", "custom_linear_solve"),
    *("custom_transpose", "custom_vmap", "hijax_primitive", "pallas_call", "partitioned"),
    *("partitioned_on_mesh", "reduce_combiner", "reduce_window_combiner", "run_state"),
    "scatter_apply",
}
if jax.__version_info__ >= (0, 11):  # It became a hijax primitive, and was a custom derivative.
    SEALED.add("custom_root")


def _loss(out):
    return sum(jnp.sum(jnp.abs(x + 2.0) ** 2).astype(jnp.float32) for x in inexact(out))


def in_contexts(name, program, fn):
    """The value, gradient and batch of `fn`, from one compiled function."""

    def of_first(x):
        return fn(x, *program.args[1:])

    def everything(x):
        results = {"value": of_first(x)}
        if program.differentiable and name not in NO_STAGED_GRAD:
            results["grad"] = jax.grad(lambda x: _loss(of_first(x)))(x)
        if program.batchable:
            results["vmap"] = jax.vmap(of_first)(jax.tree.map(lambda x: jnp.stack([x, x / 2]), x))
        return results

    return jax.jit(everything)(program.args[0])
