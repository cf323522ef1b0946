"""Values and their types."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array
from jax._src import ad_util, core, dtypes
from jax._src.lax import lax as lax_internal

Type: TypeAlias = jax.core.ShapedArray
PyTree: TypeAlias = Any
Tracer = core.Tracer


def is_array(x: object) -> bool:
    """Whether `x` is traced when it is passed to a transformed function."""
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype != dtypes.float0 and core.valid_jaxtype(x)
    if isinstance(x, jax.Array | core.Tracer | core.Ref):
        return True
    # What is left is values of hijax types, which register themselves.
    return (
        type(x) in core.pytype_aval_mappings
        and not isinstance(x, str | type)
        and core.typeof(x).is_high
    )


def type_of(x: Any) -> Type:
    """The JAX type of an array, a Python scalar or a `ShapeDtypeStruct`."""
    if isinstance(x, core.Tracer):
        return x.aval
    if isinstance(x, core.AbstractValue):
        return x
    if isinstance(x, jax.ShapeDtypeStruct):
        return core.shaped_abstractify(x)
    return core.typeof(dtypes.canonicalize_value(x))


def is_array_type(type_: Type) -> bool:
    """False for Refs, tokens and hijax types."""
    return isinstance(type_, core.ShapedArray)


def same_shape_and_dtype(a: Type, b: Type) -> bool:
    return all(getattr(a, key, None) == getattr(b, key, None) for key in ("shape", "dtype"))


def as_array(x: Any) -> Any:
    """Turn a Python scalar or a NumPy array into a JAX array, keeping a weak type."""
    if isinstance(x, core.Tracer | jax.Array) or not is_array_type(type_of(x)):
        return x
    if type_of(x).dtype == dtypes.float0:
        return x
    return core.trace_ctx.trace.stage_value(dtypes.canonicalize_value(x))


def zeros(type_: Type) -> Any:
    return ad_util.zeros_like_aval(type_)


def unify(a: Type, b: Type) -> Type | None:
    """The type that a loop would give a carry that starts as `a` and becomes `b`, if any."""
    if a == b:
        return a
    if not (is_array_type(a) and is_array_type(b)) or a.shape != b.shape:
        return None
    if a.dtype != b.dtype:
        weak, other = (a, b) if a.weak_type else (b, a)
        if not weak.weak_type or dtypes.issubdtype(other.dtype, dtypes.extended):
            return None
        with jax.numpy_dtype_promotion("standard"):
            number = dtypes.scalar_type_of(np.zeros((), weak.dtype))(0)
            dtype = dtypes.result_type(number, other.dtype)
        if dtype != other.dtype and not other.weak_type:
            return None
    else:
        dtype = a.dtype
    varying = a.mat.varying | b.mat.varying
    base = b if b.mat.varying - a.mat.varying else a
    return base.update(
        dtype=dtype,
        weak_type=a.weak_type and b.weak_type,
        manual_axis_type=base.mat.update(varying=varying),
    )


def coerce(x: Any, type_: Type) -> Any:
    """Give `x` the dtype, weakness, varying mesh axes and explicit sharding of `type_`."""
    have = type_of(x)
    if have == type_ or not is_array_type(type_):
        return x
    if have.dtype != type_.dtype or have.weak_type != type_.weak_type:
        x = lax_internal._convert_element_type(x, type_.dtype, type_.weak_type)
    if missing := type_.mat.varying - have.mat.varying:
        x = jax.lax.pcast(x, tuple(missing), to="varying")
    if have.sharding.spec != type_.sharding.spec and type_.sharding.mesh.explicit_axes:
        with jax.sharding.use_abstract_mesh(type_.sharding.mesh):
            x = jax.sharding.reshard(x, type_.sharding.spec)
    return x


def varying_axes(type_: Type) -> frozenset[Any]:
    """The `shard_map` axes along which a value may differ."""
    return type_.mat.varying


def format_types(types: Sequence[Type]) -> str:
    return ", ".join(type_.str_short(short_dtypes=True) for type_ in types)


def is_of_current_trace(x: object) -> bool:
    """Whether `x` is a tracer that will be invalid once the innermost transformation ends."""
    return isinstance(x, core.Tracer) and x._trace is core.trace_ctx.trace


def zero_tangent(x: Array) -> Any:
    return zeros(type_of(x).to_tangent_aval())


def vary_together(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside a `shard_map`, let each array vary along every axis that any of them does."""
    return list(core.auto_insert_reshard(*arrays))


def as_struct(type_: Type) -> jax.ShapeDtypeStruct:
    sharding = None if type_.sharding.mesh.empty else type_.sharding
    return jax.ShapeDtypeStruct(
        type_.shape,
        type_.dtype,
        weak_type=type_.weak_type,
        sharding=sharding,
        manual_axis_type=type_.mat,
    )
