"""`jax.shard_map`, which `jax.pmap` is built on."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import PartitionSpec

from jaxform._compat import constructs, values

from ..model import forms
from ..model.box import Box, Operand, is_leafwise
from ..model.construct import Builtin
from ..model.errors import UnsupportedError
from ..model.forms import Form
from ..model.frame import Frame
from ..model.program import Body, Op

_WHOLE = PartitionSpec()


def _spread(op: Op, items: Sequence[Operand], specs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Materialise the boxes that cannot be split leaf by leaf. Also gives each leaf's spec."""
    kept, leaf_specs = [], []
    for x, spec in zip(items, specs, strict=True):
        if isinstance(x, Box) and not any(spec):
            spec = _WHOLE
        elif isinstance(x, Box) and not is_leafwise(x):
            (x,) = op.unbox(x)
        kept.append(x)
        leaf_specs += [spec] * len(jax.tree.leaves(x))
    return kept, leaf_specs


def _merge(frame: Frame, leaves: list[Array], form: Form, axes: tuple[Any, ...]) -> bool:
    """Make the state the same on every shard. Returns whether it has changed."""
    changes = frame.state.changes(leaves, form)
    if not changes:
        return False
    name = type(frame.transform).__name__
    if not frame.transform._merges_shards:
        raise UnsupportedError(
            f"A rule changed {', '.join(changes)} inside shard_map, where each shard has its own "
            f"copy. Define {name}.merge_shards(self, before, after, axes) to combine them: for a "
            "sum, before + jax.lax.psum(after - before, axes)."
        )
    before = form.tree.unflatten(leaves)
    frame.state.set(frame.transform.merge_shards(before, frame.state.get(), axes))
    _, merged = frame.state.flatten()
    for path, type_ in zip(merged.paths(), merged.types, strict=True):
        if varying := values.varying_axes(type_) & set(axes):
            raise TypeError(
                f"{name}.merge_shards returned a state{path} that may differ along "
                f"{sorted(varying)}. Combine it with a collective, such as jax.lax.psum or pmax."
            )
    return True


class ShardMap(Builtin):
    kind = "shard"
    params = ("jaxpr", "mesh", "in_specs", "out_specs", "check_vma", "newly_manual_axes")

    def bodies(self, op: Op) -> Sequence[Body]:
        settings = (op.params[name] for name in ("mesh", "newly_manual_axes", "check_vma"))
        body = Body(
            op,
            op.params["jaxpr"],
            operands=range(len(op.inputs)),
            results=range(len(op.outputs)),
            context=functools.partial(constructs.inside_shard_map, *settings),
        )
        return [body]

    def apply(self, op: Op, *args: Any) -> Sequence[Operand]:
        (body,), frame = op.bodies, op._frame
        ambient, state = frame.ambient()
        inputs, in_specs = _spread(op, args, op.params["in_specs"])
        leaves, tree = jax.tree.flatten(inputs)
        returned: list[Any] = []

        def per_shard(*shards: Array) -> tuple[list[Any], list[Any]]:
            inner = frame.with_ambient(shards[: len(ambient)], state)
            before, _ = inner.state.flatten()
            results = body._under(inner)(*tree.unflatten(shards[len(ambient) :]))
            results, specs = _spread(op._but(frame=inner), results, op.params["out_specs"])
            changed = _merge(inner, before, state, constructs.manual_axes(op.params))
            after, form = inner.state.flatten() if changed else ([], None)
            returned[:] = form, [*map(Form.of, results)]
            outputs = [*after, *jax.tree.leaves(results)]
            specs = [*[_WHOLE] * len(after), *specs]
            return [*map(constructs.vary_as_spec, outputs, specs)], specs

        specs = [*[_WHOLE] * len(ambient), *in_specs]
        flat = constructs.bind_shard_map(
            op.primitive, per_shard, [*ambient, *leaves], specs, op.params
        )
        form, results = returned
        count = 0 if form is None else form.size
        if form is not None:
            frame.state.load(form, flat[:count])
        return forms.rebuild(results, flat[count:])
