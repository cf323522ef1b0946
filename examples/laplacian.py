"""The forward Laplacian: each value carries its Jacobian and its Laplacian, in one pass."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core.primitives import custom_jvp_call_p, custom_vjp_call_p

import jaxform as jf


class Jet(jf.Box):
    """`jacobian` has one more axis than `value`, at the end."""

    slices_by_leaf = True

    value: jax.Array
    jacobian: jax.Array
    laplacian: jax.Array

    def materialize(self):
        return self.value

    def join(self, other):  # A loop's carry may start as a constant.
        return self, Jet(other, jnp.zeros_like(self.jacobian), jnp.zeros_like(other))


class Forward(jf.Transform):
    # Taking these whole lets `jax.jvp` use their own derivative rules.
    @jf.rule(jf.any_primitive, lax.linear_solve_p, custom_jvp_call_p, custom_vjp_call_p)
    def push(self, op, *args):
        jets = {i: x for i, x in enumerate(args) if isinstance(x, Jet)}
        if not jets:
            return op(*args)
        value, jacobian, laplacian = (
            {i: getattr(x, name) for i, x in jets.items()}
            for name in ("value", "jacobian", "laplacian")
        )
        fn = lambda some: op(*(some.get(i, x) for i, x in enumerate(args)))
        along = lambda point, direction: jax.jvp(fn, (point,), (direction,))[1]
        twice = lambda column: jax.jvp(lambda point: along(point, column), (value,), (column,))
        columns, curvatures = jax.vmap(twice, -1, -1)(jacobian)

        def boxed(y, columns, curvatures, passed):
            is_float = jnp.issubdtype(y.dtype, jnp.floating)
            return Jet(y, columns, curvatures.sum(-1) + passed) if is_float else y

        return jax.tree.map(boxed, fn(value), columns, curvatures, along(value, laplacian))

    def unbox_result(self, box):
        return box


def laplacian(fn, x):
    return Forward()(fn)(Jet(x, jnp.eye(len(x)), jnp.zeros_like(x))).laplacian


def energy(x):
    table = jnp.outer(x, jax.nn.softmax(x)) + 3 * jnp.eye(len(x))
    total, _ = lax.scan(lambda total, row: (total + jax.nn.relu(row) @ x, None), 0.0, table)
    return total + jax.nn.softplus(jnp.linalg.solve(table, x)).sum()


if __name__ == "__main__":
    print("the Laplacian is", laplacian(energy, jnp.array([0.3, -0.7, 1.1])))
