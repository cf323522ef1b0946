"""A `custom_partitioning` that needs no mesh, and that the persistent compilation cache can hit.

JAX names the partitioning callback by its address, which is then in the cache's key. Here it is
named by what it computes.
"""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array
from jax._src import custom_partitioning as original
from jax._src import sharding_impls
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir
from jax.extend.core import Primitive
from jax.sharding import AxisType

from . import jaxprs

_Flat = Callable[..., Sequence[Array]]


def _for_lowering(name: str) -> Primitive:
    """A primitive with the types of its parameter `whole`."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, whole, **__: whole.out_avals)
    primitive.is_high = lambda *_, **__: False  # type: ignore[method-assign]
    return primitive


_partitioned_p, _on_a_line_p = _for_lowering("partitioned"), _for_lowering("on_a_line")


def call(
    fn: Callable[..., Sequence[Array]], args: Sequence[Array], identity: str, **rules: object
) -> list[Array]:
    """`fn(*args)`, with the arguments of `def_partition`. Only lowering may see the result.

    Calls with the same code, devices and `identity` must be partitioned in the same way.
    """
    whole = jax.make_jaxpr(fn)(*args)
    # JAX refuses a function that holds constants, and needs only the types of its results.
    outline = original.custom_partitioning(
        lambda *_: [jax.lax.full_like(x, 0) for x in whole.out_avals]
    )
    outline.def_partition(**rules)
    (eqn,) = jax.make_jaxpr(outline)(*args).eqns
    return _partitioned_p.bind(*args, whole=whole, identity=identity, **eqn.params)


def _lower(
    context: mlir.LoweringRuleContext,
    *args: ir.Value,
    whole: jaxprs.Jaxpr,
    identity: str,
    **params: object,
) -> Sequence[ir.Value]:
    module = context.module_context
    count = getattr(module.axis_context, "num_devices", 1)
    if count == 1:
        return mlir.lower_fun(functools.partial(jaxprs.evaluate, whole))(context, *args)
    devices = module.axis_context.device_assignment or tuple(
        _AnyDevice(i, module.platforms[0]) for i in range(count)
    )
    axes = dataclasses.replace(module.axis_context, device_assignment=devices)
    context = context.replace(module_context=module.replace(axis_context=axes))
    results = original._custom_partitioning_lowering_rule(context, *args, **params)
    attributes, callbacks = results[0].owner.attributes, original._sharding_callbacks
    callback = callbacks[ir.StringAttr(attributes["backend_config"]).value.encode()]
    code = re.sub("0x[0-9a-f]+", "", str(whole))
    name = hashlib.sha256(f"{identity} {code} {module.platforms} {count}".encode()).hexdigest()
    module.add_keepalive(callbacks.setdefault(name.encode(), callback))
    attributes["backend_config"] = ir.StringAttr.get(name)
    return results


mlir.register_lowering(_partitioned_p, _lower)


def on_a_line(
    fn: _Flat, on_mesh: Callable[[jax.sharding.AbstractMesh], _Flat], args: Sequence[Array]
) -> list[Array]:
    """`fn(*args)`, or on several devices, what `on_mesh` gives for a mesh with one axis of them.

    It is for a program whose types have no mesh. Only lowering may see the result.
    """
    return _on_a_line_p.bind(*args, whole=jax.make_jaxpr(fn)(*args), on_mesh=on_mesh)


def _lower_on_a_line(
    context: mlir.LoweringRuleContext,
    *args: ir.Value,
    whole: jaxprs.Jaxpr,
    on_mesh: Callable[[jax.sharding.AbstractMesh], _Flat],
) -> Sequence[ir.Value]:
    count = getattr(context.module_context.axis_context, "num_devices", 1)
    fn: _Flat = functools.partial(jaxprs.evaluate, whole)
    if count > 1:
        fn = on_mesh(jax.sharding.AbstractMesh((count,), ("devices",), (AxisType.Auto,)))
    return mlir.lower_fun(fn)(context, *args)


mlir.register_lowering(_on_a_line_p, _lower_on_a_line)


@dataclasses.dataclass(frozen=True)
class _AnyDevice:
    """JAX gives a lowering the devices only if it always needs them. Here their number does."""

    id: int
    platform: str
    device_kind: str = ""
    num_cores: None = None


def tiles(type_: jax.ShapeDtypeStruct) -> np.ndarray:
    """The number of the device that has each tile of an operand. A last dimension holds copies."""
    sharding, rank = type_.sharding, len(type_.shape)
    hlo = sharding._to_xla_hlo_sharding(rank)
    if not hlo.is_tiled():
        return np.arange(len(sharding._device_assignment)).reshape(*[1] * rank, -1)
    return np.reshape(hlo.tile_assignment_devices(), (*hlo.tile_assignment_dimensions()[:rank], -1))


def sharding(like: jax.ShapeDtypeStruct, devices: np.ndarray) -> jax.sharding.Sharding:
    """The inverse of `tiles`, for the devices of an operand."""
    proto = xla_client.OpSharding()
    if devices.size > devices.shape[-1]:
        proto.type = xla_client.OpSharding.Type.OTHER
        proto.replicate_on_last_tile_dim = devices.shape[-1] > 1
        proto.tile_assignment_dimensions = [*devices.shape[: None if devices.shape[-1] > 1 else -1]]
        proto.tile_assignment_devices = devices.ravel().tolist()
    return sharding_impls.GSPMDSharding(like.sharding._device_assignment, proto)


def line_of_devices(like: jax.ShapeDtypeStruct, name: str) -> jax.sharding.Mesh:
    """A mesh of one axis, along which each device's index is its number."""
    return jax.sharding.Mesh(np.array(like.sharding._device_assignment), (name,))
