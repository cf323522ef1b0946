"""Gathering each split weight just where it is used.

Left to itself, the compiler may split the activations as the weights are, and send those. Autocast
runs after this, so a weight is rounded before it is gathered, and gathered again for the backward
pass rather than kept.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import ClassVar

from jax import Array, lax
from jax.extend.core import Literal
from jax.sharding import PartitionSpec

from jaxform import Body, Op, Transform
from jaxform._analysis import primitives
from jaxform._common.functions import unchanged
from jaxform._common.meshes import MeshAxes

from .placement import without

Specs = Sequence[PartitionSpec | None]


class Gather(Transform):
    """Every `PartitionSpec` here has an entry for each dimension.

    Attributes:
        axes: The batch's axes of the mesh.
        operands: How each operand of the construct around the body is split, if it is a weight.
        of_argument: The same for the whole function, given an argument.
    """

    traces_floats: ClassVar[bool] = False

    axes: MeshAxes
    operands: tuple[PartitionSpec | None, ...] = ()
    of_argument: Callable[[Array], PartitionSpec | None] | None = None

    def evaluate(self, body: Body, *args: Array) -> Sequence[Array]:
        inherited = (None if i is None else self.operands[i] for i in body.operands)
        incoming = map(self.of_argument, args) if self.of_argument else inherited
        specs = {
            var: _trailing(spec, var.aval.ndim)
            for i, (var, spec) in enumerate(zip(body.inputs, incoming, strict=True))
            if spec is not None and i not in body.carries
        }
        rules: dict[Op, Callable[..., Array | Sequence[Array]]] = {}
        for op in body.ops:
            operands = [None if type(v) is Literal else specs.get(v) for v in op.inputs]
            operands = [s if s and s != without(self.axes, s) else None for s in operands]
            if not any(operands):
                rules |= {op: unchanged} if op.bodies or op.has_lazy_rules else {}
            elif op.kind in primitives.OPEN - {"shard"}:
                rules[op] = functools.partial(_inside, Gather(self.axes, tuple(operands)))
            elif (spec := _still_split(op, operands)) is not None:
                specs[op.outputs[0]] = spec
            elif op.primitive.name == "gather":
                rules[op] = _looked_up
            else:
                rules[op] = functools.partial(self._gathered, operands)
        return body.run(*args, rules=rules)

    def _gathered(self, specs: Specs, op: Op, *args: Array) -> Array | Sequence[Array]:
        def gathered(x: Array, spec: PartitionSpec) -> Array:
            # In the backward pass, the pair scatters the gradient.
            x = lax.with_sharding_constraint(x, spec)
            return lax.with_sharding_constraint(x, without(self.axes, spec))

        pairs = zip(args, specs, strict=True)
        return unchanged(op, *(x if spec is None else gathered(x, spec) for x, spec in pairs))


def _inside(transform: Transform, op: Op, *args: Array) -> Array | Sequence[Array]:
    return op.using(transform)(*args)


def _looked_up(op: Op, table: Array, indices: Array) -> Array:
    """Only the rows that are looked up need to move."""
    features = op.params["dimension_numbers"].offset_dims
    rows = op(table, indices)
    spec = (None if d in features else PartitionSpec.UNCONSTRAINED for d in range(rows.ndim))
    return lax.with_sharding_constraint(rows, PartitionSpec(*spec))


def _trailing(spec: PartitionSpec, rank: int) -> PartitionSpec:
    """A loop's body sees one layer of a stack."""
    return PartitionSpec(*spec[max(len(spec) - rank, 0) :])


def _still_split(op: Op, specs: Specs) -> PartitionSpec | None:
    """How the result is split, if the operation only prepares a weight and needs no gathering."""
    name, spec = op.primitive.name, next(filter(None, specs))
    old, new = op.in_types[specs.index(spec)], op.out_types[0]
    if name in ("dynamic_slice", "slice"):
        is_whole = all(a == b or not s for a, b, s in zip(old.shape, new.shape, spec, strict=True))
        return spec if is_whole else None
    if name == "squeeze":
        return PartitionSpec(*(s for d, s in enumerate(spec) if d not in op.params["dimensions"]))
    if name not in primitives.ELEMENTWISE or new.dtype.itemsize > old.dtype.itemsize:
        return None
    are_weights = all(s == spec or not t.shape for s, t in zip(specs, op.in_types, strict=True))
    return spec if are_weights and old.shape == new.shape else None
