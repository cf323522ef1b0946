"""Primitives whose code combines two scalars: scatters, reductions and window selections."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr

from jaxform._compat import constructs, equations, jaxprs

from ..model.box import Operand
from ..model.construct import Builtin, Construct
from ..model.errors import UnsupportedError
from ..model.program import Body, Op

SCATTER_KINDS = ("", "-add", "-sub", "-mul", "-min", "-max")


def _only_primitive(jaxpr: Jaxpr) -> Any:
    """The primitive that a jaxpr applies to its inputs, if that is all it does."""
    parts = jaxprs.parts(jaxpr)
    if len(parts.eqns) != 1:
        return None
    (eqn,) = parts.eqns
    is_direct = eqn.invars == list(parts.inputs) and eqn.outvars == list(parts.outputs)
    return eqn.primitive if is_direct else None


class Scatter(Builtin):
    """The combiner of `scatter-add` and its kin is part of the primitive, like a sum's `add`.

    So `any_primitive` takes them whole, and only a rule for the combiner's own primitive enters.
    """

    params = ("update_jaxpr", "update_consts")

    def select(self, params: Mapping[str, object]) -> Construct | None:
        return None if params["update_jaxpr"] is None else self

    def is_first_order(self, op: Op) -> bool:
        return op.primitive is not lax.scatter_p

    def bodies(self, op: Op) -> Sequence[Body]:
        return [Body(op, op.params["update_jaxpr"], "combiner")]

    def apply(self, op: Op, *args: Any) -> Sequence[Operand]:
        original, combiner = op.params["update_jaxpr"], op.bodies[0].rewrite()
        arrays = op.unbox(*args)
        if self.is_first_order(op) and _only_primitive(combiner) is _only_primitive(original):
            return op.bind(*arrays)
        # The derivative of `scatter-add` would assume the old combiner. A plain scatter has none.
        return [equations.bind(lax.scatter_p, arrays, {**op.params, "update_jaxpr": combiner})]


class ReduceConstruct(Builtin):
    params = ("jaxpr", "computation")

    def bodies(self, op: Op) -> Sequence[Body]:
        return [Body(op, op.params["jaxpr"], "combiner")]

    def apply(self, op: Op, *args: Any) -> Sequence[Operand]:
        jaxpr = op.bodies[0].rewrite()

        def computation(xs: Sequence[Operand], ys: Sequence[Operand]) -> Any:
            results = jaxprs.evaluate(jaxpr, *jax.tree.leaves((xs, ys)))
            return jax.tree.structure(xs).unflatten(results)

        return op.bind(*op.unbox(*args), jaxpr=jaxpr, computation=computation)


class Selector(Builtin):
    """The derivatives of max and min pooling, which name their comparison by its primitive."""

    params = ("select_prim",)

    def is_first_order(self, op: Op) -> bool:
        return True

    def bodies(self, op: Op) -> Sequence[Body]:
        jaxpr = constructs.select_jaxpr(op.params["select_prim"], op.in_types[1].dtype)
        return [Body(op, jaxpr, "combiner")]

    def apply(self, op: Op, *args: Any) -> Sequence[Operand]:
        comparison = _only_primitive(op.bodies[0].rewrite())
        if comparison not in (lax.ge_p, lax.le_p):
            name = op.params["select_prim"].name
            raise UnsupportedError(
                f"{op.primitive.name} can compare only with ge or le, but the rule for {name} does "
                "something else. Have it return op(x, y) when that primitive is in op.inside."
            )
        return op.bind(*op.unbox(*args), select_prim=comparison)
