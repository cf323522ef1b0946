"""Defining a primitive, through JAX's rule tables."""

import functools
from collections.abc import Callable, Sequence

import jax
from jax._src import ad_util, core, dispatch
from jax._src.interpreters import ad, batching, mlir
from jax.extend.core import Primitive

Arrays = Sequence[jax.Array]
# None stands for a zero, or in a transpose for an operand that the primitive is linear in.
Some = Sequence[jax.Array | None]
MappedAxes = Sequence[int | None]


def define(
    name: str,
    *,
    types: Callable[..., Sequence[jax.core.ShapedArray]],
    lower: Callable[..., Arrays],
    jvp: Callable[..., tuple[Arrays, Some]],
    transpose: Callable[..., Some],
    batch: Callable[..., tuple[Arrays, MappedAxes]],
) -> Primitive:
    """A pure primitive with a list of results. Each rule also gets its parameters.

    Args:
        name: The primitive's name.
        types: From the operands' types.
        lower: From the platform and the operands. The platform is None for an exported program.
        jvp: From the operands and their tangents.
        transpose: From the cotangents, the operands and their types.
        batch: From the operands and their axes.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(dispatch.apply_primitive, primitive))
    primitive.def_abstract_eval(lambda *operands, **params: list(types(operands, **params)))

    def lowering(context: mlir.LoweringRuleContext, *args: object, **params: object) -> object:
        module = context.module_context
        first, *others = context.platforms or module.platforms
        platform = None if others or module.lowering_parameters.for_export else first

        def checked(*xs: jax.Array) -> Arrays:
            results = lower(platform, xs, **params)
            got, wanted = (
                [f"{t.dtype}{list(t.shape)}" for t in each]
                for each in (map(core.typeof, results), context.avals_out)
            )
            if got != wanted:
                raise TypeError(f"On {platform}, lower returned {got}, but must return {wanted}.")
            return results

        return mlir.lower_fun(checked, multiple_results=True)(context, *args)

    def jvp_rule(primals: Arrays, tangents: Arrays, **params: object) -> tuple[Arrays, Arrays]:
        results, outputs = jvp(primals, _without_zeros(tangents), **params)
        zeros = (ad_util.Zero(core.typeof(x).to_tangent_aval()) for x in results)
        return list(results), [z if t is None else t for t, z in zip(outputs, zeros, strict=True)]

    def transpose_rule(cotangents: Arrays, *args: jax.Array, **params: object) -> Some:
        defined = [None if ad.is_undefined_primal(x) else x for x in args]
        types = [x.aval if ad.is_undefined_primal(x) else core.typeof(x) for x in args]
        return list(transpose(_without_zeros(cotangents), defined, types, **params))

    mlir.register_lowering(primitive, lowering)
    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = jvp_rule, transpose_rule
    batching.primitive_batchers[primitive] = batch
    return primitive


def _without_zeros(tangents: Arrays) -> Some:
    return [
        None if type(t) is ad_util.Zero or core.typeof(t).dtype == jax.dtypes.float0 else t
        for t in tangents
    ]
