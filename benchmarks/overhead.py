"""What a transform costs: tracing in the staged style, and dispatch in the eager one."""

import functools
import time

import jax
import jax.numpy as jnp
import quax
from jax import lax

import jaxform as jf
from measure import best_times, print_table

X = jnp.ones((4, 4))


class Swap(jf.Transform):
    @jf.rule(lax.sin_p)
    def sin(self, op, x):
        return lax.cos(x)


class Held(jf.Box):
    array: jax.Array

    def materialize(self):
        return self.array


class SwapBoxed(jf.Transform):
    """As with quax, every value is in a box."""

    @jf.rule(jf.any_primitive)
    def other(self, op, *args):
        return Held((lax.cos if op.primitive is lax.sin_p else op)(*op.unbox(*args)))

    def unbox_operand(self, op, box):
        # With a rule for any primitive, a scan refuses a box unless this is overridden.
        return jf.materialize(box)


class Swapped(quax.ArrayValue):
    array: jax.Array

    def aval(self):
        return jax.typeof(self.array)

    def materialise(self):
        return self.array

    @staticmethod
    def default(primitive, values, params):
        arrays = [x.array if isinstance(x, Swapped) else x for x in values]
        return Swapped(
            lax.cos(*arrays) if primitive is lax.sin_p else primitive.bind(*arrays, **params)
        )


TRANSFORMS = {
    "plain JAX": lambda fn: fn,
    "jaxform": Swap(),
    "quax": lambda fn: lambda x: quax.quaxify(fn)(Swapped(x)).array,
}


def chain(equations):
    def fn(x):
        for _ in range(equations // 4):
            x = lax.add(lax.sin(lax.mul(lax.tanh(x), x)), x)
        return x

    return fn


def calls(count=100):
    layer = jax.jit(chain(20))
    return lambda x: functools.reduce(lambda x, _: layer(x), range(count), x)


def operators(x):
    for _ in range(100):
        x = jnp.sin(jnp.tanh(x) * x) + x
    return x


def trace(transform, build):
    jax.make_jaxpr(lambda x: transform(build())(x))(X)


def tracing():
    programs = {
        "2,000 equations": lambda: chain(2000),
        "20,000 equations": lambda: chain(20_000),
        "one jit called 100 times": calls,
    }
    for name, build in programs.items():
        runs = {k: functools.partial(trace, t, build) for k, t in TRANSFORMS.items()}
        plain, *others = best_times(runs, clock=time.process_time).values()
        yield name, f"{plain * 1e3:.0f} ms", *(f"{t / plain:.2f}x" for t in others)


def dispatch():
    transforms = {**TRANSFORMS, "jaxform": Swap().eager, "boxed": SwapBoxed().eager}
    for name, fn in (("jax.lax", chain(400)), ("jax.numpy", operators)):
        times = best_times({k: functools.partial(t(fn), X) for k, t in transforms.items()})
        yield name, *(f"{t / 400 * 1e6:.0f} µs" for t in times.values())


def simplified():
    def fn(x):
        return jnp.sin(x) * jnp.exp(jnp.cos(x)) / (1 + x * x)

    def layers(x):
        return lax.scan(lambda x, _: (jax.nn.gelu(jnp.sin(x @ X) + x @ X), None), x, length=3)[
            0
        ].sum()

    programs = {
        "third derivative": (jax.grad(jax.grad(jax.grad(fn))), X[0, 0]),
        "Hessian of a scan": (jax.hessian(layers), X),
        "grad of autocast of a boxed transform": (jax.grad(jf.autocast(SwapBoxed()(layers))), X),
    }
    for name, (program, x) in programs.items():
        yield name, *(sum(1 for _ in jf.walk(f, x)) for f in (program, jf.simplify(program)))


if __name__ == "__main__":
    print_table("Time to trace", ("Program", *TRANSFORMS), tracing())
    print_table(
        "Eager time per operation", ("Calls", *TRANSFORMS, "jaxform, all boxed"), dispatch()
    )
    print_table("Equations", ("Program", "before", "after simplify"), simplified())
