"""Several devices."""

from functools import partial

import jax
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from .base import default_args, make_mesh, program, shard


@program("shard_map with psum")
def shard_map_psum(x, w, *, marker=lax.sin):
    return shard(lambda a, b: lax.psum(marker(a @ b), "i"), P())(x, w)


@program("shard_map with ppermute inside scan")
def shard_map_ppermute(x, w, *, marker=lax.sin):
    ring = [(i, (i + 1) % 4) for i in range(4)]

    def f(a, b):
        step = lambda c, _: (lax.ppermute(marker(c @ b), "i", ring), None)
        return lax.scan(step, a, length=2)[0]

    return jax.jit(shard(f, P("i")))(x, w)


@program("shard_map with all_gather and axis_index, check_vma off")
def shard_map_all_gather(x, w, *, marker=lax.sin):
    def f(a, b):
        return marker(lax.all_gather(a, "i", tiled=True) @ b) * lax.axis_index("i")

    return jax.jit(shard(f, P("i"), check_vma=False))(x, w)


@program("pmap with pmean")
def pmap(x, w, *, marker=lax.sin):
    f = lambda row, b: row + lax.pmean(marker(row @ b), "i")
    return jax.pmap(f, "i", in_axes=(0, None))(x, w)


@program("vmap with a named axis and a collective inside jit")
def vmap_collective(x, w, *, marker=lax.sin):
    f = jax.jit(lambda row: row * lax.psum(marker(row @ w), "rows"))
    return jax.vmap(f, axis_name="rows")(x)


def explicit_args():
    mesh = make_mesh(kind=AxisType.Explicit)
    shardings = NamedSharding(mesh, P("i")), NamedSharding(mesh, P())
    return jax.device_put(default_args(), shardings)


@program("explicit sharding in the type of a scan carry", args=explicit_args)
def explicit_sharding(x, w, *, marker=lax.sin):
    @jax.jit
    def f(a, b):
        return lax.scan(lambda c, _: (marker(c @ b), None), a, length=2)[0]

    return f(x, w)


@program("custom_partitioning", grad=False, vmap=False)
def partitioned(x, w, *, marker=lax.sin):
    layer = lambda a, b: marker(a @ b)

    def partition(mesh, arg_shapes, result_shape):
        shardings = tuple(s.sharding for s in arg_shapes)
        return mesh, layer, result_shape.sharding, shardings

    f = custom_partitioning(layer)
    f.def_partition(partition=partition, sharding_rule="i j, j k -> i k")
    return jax.jit(f)(x, w)


@program(
    "custom_partitioning on a mesh, where the callback supplies the code", grad=False, vmap=False
)
def partitioned_on_mesh(x, w, *, marker=lax.sin):
    rows = NamedSharding(make_mesh(), P("i"))
    f = partial(partitioned, marker=marker)
    return jax.jit(f, in_shardings=(rows, None))(x, w)
