"""Following the axis of examples through the operations that prepare masks and labels."""

from __future__ import annotations

from collections.abc import Mapping

from jaxform._common import primitives
from jaxform.graph import Node, Value


def is_summed(node: Node, axes: Mapping[Value, int]) -> bool:
    """Whether it adds up the examples, given the axis that they are along in some values."""
    name, params = node.op.primitive.name, node.op.params
    found = [axes.get(v) for v in node.inputs]
    if name == "reduce_sum":
        return found[0] in params["axes"]
    if name == "dot_general":
        return any(a in dims for a, dims in zip(found, params["dimension_numbers"][0], strict=True))
    return name == "scatter-add" and found[0] is None and found[1] is not None


def is_one(node: Node, axes: Mapping[Value, int]) -> bool:
    """Whether it takes single examples out of several."""
    name, axis = node.op.primitive.name, axes.get(node.inputs[0])
    if axis is None or node.inputs[0].type.shape[axis] == 1:
        return False
    if name in ("dynamic_slice", "slice", "split"):
        return node.outputs[0].type.shape[axis] == 1
    return name == "unstack" and node.op.params["axis"] == axis


def axis_after(node: Node, axes: Mapping[Value, int]) -> int | None:
    """Where they are in its first result, if that is known."""
    name, params = node.op.primitive.name, node.op.params
    old, axis = next(((v, axes[v]) for v in node.inputs if v in axes), (None, None))
    if old is None or axis is None:
        return None
    if name == "transpose":
        return params["permutation"].index(axis)
    if name == "broadcast_in_dim":
        return params["broadcast_dimensions"][axis]
    if name in primitives.REDUCTIONS:
        return None if axis in params["axes"] else axis - sum(d < axis for d in params["axes"])
    before, after = old.type.shape, getattr(node.outputs[0].type, "shape", ())
    is_merged = name == "reshape" and axis == 0 and after and after[0] % before[0] == 0
    return axis if is_merged or after[axis : axis + 1] == before[axis : axis + 1] else None
