"""Choosing which of a plan's axes each axis of the mesh splits.

Any choice gives the same result, and divides the work. One that differs from the arrays' own
sharding costs an exchange between the devices.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax

from jaxform._common import meshes
from jaxform._common.meshes import MeshRoles
from jaxform.graph import Value

from ..terms.model import Term
from ..terms.named_axes import Axes, Axis
from ..terms.plans import Devices, MeshShare, Plan

# An Auto mesh does not say what it splits. A sequence is taken to be split if the examples are too
# few for the devices and each would get this many queries, or else if it is this long.
_SHORTEST_SHARE, _LONG = 512, 8192
# With fewer queries than this for each device, they are not shared out.
_FEWEST_QUERIES = 8


def devices_of(values: Sequence[Value], operands: Sequence[Term], rows: Axes) -> Devices | None:
    """The mesh of a region's operands, or None if the compiler has nothing to split."""
    mesh = meshes.mesh_of([value.type for value in values])
    sizes = {name: mesh.shape[name] for name in mesh.axis_names if name not in mesh.manual_axes}
    sizes = {name: count for name, count in sizes.items() if count > 1}
    is_static = all(isinstance(axis.size, int) for x in operands for axis in x.axes)
    if not sizes or not is_static:
        return None
    roles = meshes.ROLES.value
    if roles is None and not set(mesh.auto_axes).intersection(sizes):
        roles = _from_types([value.type for value in values], operands, rows)
    return Devices(tuple(sizes.items()), roles)


def _from_types(
    types: Sequence[jax.core.ShapedArray], operands: Sequence[Term], rows: Axes
) -> MeshRoles:
    batch: dict[str, None] = {}
    sequence: dict[str, None] = {}
    for type_, x in zip(types, operands, strict=True):
        # The elements before each axis, which is where a dimension that it leads begins.
        starts = {math.prod(a.size for a in x.axes[:i]): axis for i, axis in enumerate(x.axes)}
        for dim, entry in enumerate(type_.sharding.spec if x.has(rows) else ()):
            names = dict.fromkeys(meshes.axes_of(entry))
            if starts.get(math.prod(type_.shape[:dim])) in rows:
                sequence |= names
            elif dim == 0:
                batch |= names
    return MeshRoles(tuple(batch), tuple(sequence))


def choose(plan: Plan) -> tuple[MeshShare, ...]:
    """Nothing if attention is best left to the compiler, as it is unless the sequence is split."""
    if plan.devices is None or not all(plan.row in x.axes for x in plan.results):
        return ()
    sizes, roles = dict(plan.devices.sizes), plan.devices.roles
    # The queries are the largest operand along the rows that is not along the keys.
    by_row = (x for x in plan.operands if plan.row in x.axes and not x.has(plan.columns))
    order = max((x.axes for x in by_row), key=len, default=(plan.row,))
    axes = [axis for axis in order if _is_apart(plan, axis)]
    examples = axes[:1] if axes and axes[0] is order[0] else []
    if roles is None:
        roles = _guessed(sizes, math.prod(axis.size for axis in examples), plan.row.size)
    if not roles.sequence:
        return ()

    # Whole heads are best, as each then runs as it would on one device. Any tensor parallelism
    # comes before the sequence's axes, so that it keeps the heads that it has.
    heads = [axis for axis in axes if axis not in examples]
    shares: list[MeshShare] = []
    for name in sorted(sizes, key=lambda name: (name not in roles.batch, name in roles.sequence)):
        options = [*examples, *heads] if name in roles.batch else [*heads, *examples]
        shares += _exactly(name, sizes[name], options, shares) or _of_queries(
            plan, MeshShare(name, plan.row, sizes[name]), shares
        )
    return tuple(shares)


def parts_of(axis: Axis, shares: Sequence[MeshShare]) -> int:
    return math.prod(share.parts for share in shares if share.axis is axis)


def _exactly(
    name: str, size: int, axes: Sequence[Axis], earlier: Sequence[MeshShare]
) -> list[MeshShare]:
    """A mesh axis spread over some axes, such as the groups of heads and the heads of a group."""
    shares = []
    for axis in axes:
        parts = math.gcd(size, axis.size // parts_of(axis, earlier))
        shares += [MeshShare(name, axis, parts)] * (parts > 1)
        size //= parts
    return shares if size == 1 else []


def _of_queries(plan: Plan, share: MeshShare, earlier: Sequence[MeshShare]) -> list[MeshShare]:
    parts = parts_of(plan.row, [*earlier, share])
    may_pad = plan.row.size % parts == 0 or not plan.has_nonlinear_derivative
    return [share] if may_pad and plan.row.size >= _FEWEST_QUERIES * parts else []


def _is_apart(plan: Plan, axis: Axis) -> bool:
    """Whether it is like the examples or the heads, whose positions have nothing in common."""
    is_other = axis is not plan.row and axis not in plan.columns
    is_mixed = any(x.mixes([axis]) for x in plan.terms)
    return is_other and not is_mixed and all(axis in x.axes for x in plan.results)


def _guessed(sizes: dict[str, int], examples: int, length: int) -> MeshRoles:
    batch = meshes.dividing(sizes, examples)
    others = tuple(name for name in sizes if name not in batch)
    if others and length >= _SHORTEST_SHARE * math.prod(sizes[name] for name in others):
        return MeshRoles(batch, others)
    return MeshRoles(batch, batch if length >= _LONG else ())
