"""The parameters of JAX's calls, loops and `shard_map` that differ by release or are private."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jax import Array
from jax._src import config, core, linear_util, shard_map, sharding_impls
from jax._src import mesh as mesh_lib
from jax.extend.core import Primitive
from jax.typing import DTypeLike

from .version import SINCE_0_11

if SINCE_0_11:
    from jax._src import flattree

    _flatten = flattree.flatten
else:
    from jax._src.tree_util import FlatTree

    _flatten = FlatTree.flatten

Thunk = linear_util.WrappedFun
UNSPECIFIED_SHARDING = sharding_impls.UNSPECIFIED

SCAN_LAYOUT_PARAMS = ("ft_in", "ft_out") if SINCE_0_11 else ("num_consts", "num_carry")
# Where `eval_jaxpr` and `composite` keep their body.
CALL_BODY_PARAM = "call_jaxpr" if SINCE_0_11 else "jaxpr"


def is_plain_jit(params: Mapping[str, Any]) -> bool:
    """Whether a `jit` says nothing about where or how its arrays are held."""
    shardings = (*params["in_shardings"], *params["out_shardings"])
    layouts = (*params["in_layouts"], *params["out_layouts"])
    return (
        all(isinstance(sharding, sharding_impls.UnspecifiedValue) for sharding in shardings)
        and all(layout is None for layout in layouts)
        and not params["compiler_options_kvs"]
    )


def scan_layout(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are its carry."""
    if SINCE_0_11:
        consts, carry, _ = params["ft_in"].unpack()
        return len(consts), len(carry)
    return params["num_consts"], params["num_carry"]


def scan_layout_params(consts: int, carry: int, xs: int, ys: int) -> dict[str, Any]:
    if not SINCE_0_11:
        return {"num_consts": consts, "num_carry": carry}
    return {
        "ft_in": flattree.pack(tuple(map(flattree.nones, (consts, carry, xs)))),
        "ft_out": flattree.pack(tuple(map(flattree.nones, (carry, ys)))),
    }


def manual_axes(params: Mapping[str, Any]) -> tuple[Any, ...]:
    """The axes that a `shard_map` maps over, in the mesh's order."""
    return tuple(a for a in params["mesh"].axis_names if a in params["newly_manual_axes"])


@contextlib.contextmanager
def inside_shard_map(mesh: Any, axes: frozenset[Any], check_vma: bool) -> Iterator[None]:
    """The context in which JAX traces the body of a `shard_map`."""
    with (
        shard_map._extend_axis_env(mesh, axes),
        mesh_lib.use_abstract_mesh(shard_map._as_manual_mesh(mesh, axes)),
        config._check_vma(check_vma),
    ):
        yield


def bind_shard_map(
    primitive: Primitive,
    body: Callable[..., tuple[Sequence[Any], Sequence[Any]]],
    args: Sequence[Array],
    in_specs: Sequence[Any],
    params: Mapping[str, object],
) -> list[Any]:
    """Apply a `shard_map` like the one with `params`. `body` returns its outputs and specs."""

    def flat_body(*shards: Array) -> Any:
        outputs, specs = body(*shards)
        return _flatten(list(outputs)).with_aux(tuple(specs))

    bound = primitive.get_bind_params(dict(params))
    bound.update(
        subfuns=(flat_body,),
        in_specs=tuple(in_specs),
        debug_info=bound["debug_info"].with_unknown_names(),
    )
    return list(primitive.bind(*args, **bound))


def select_jaxpr(primitive: Primitive, dtype: DTypeLike) -> Any:
    """A scalar comparison, as the jaxpr that `select_and_scatter_add` does not spell out."""
    operands = [core.Var(core.ShapedArray((), dtype)) for _ in range(2)]
    result = core.Var(core.ShapedArray((), bool))
    eqn = core.new_jaxpr_eqn(operands, [result], primitive, {}, core.no_effects)
    info = core.DebugInfo("jaxform", primitive.name, None, None)
    return core.Jaxpr((), operands, [result], [eqn], debug_info=info)


def vary_as_spec(x: Array, spec: Any) -> Any:
    """Mark a shard's output as varying along the axes that it is concatenated over."""
    if not config._check_vma.value or not isinstance(spec, sharding_impls.PartitionSpec):
        return x
    return core.pvary(x, tuple(shard_map._spec_to_vma(spec) - core.typeof(x).mat.varying))
