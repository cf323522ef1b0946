"""`to_onnx`: from a function to a checked model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jaxform import Op, UnsupportedError
from jaxform._common import promotion
from jaxform._common.trees import PyTree

from .. import files
from ..capture import Captured, capture, is_spec
from . import (
    control,
    elementwise,
    indexing,
    matmuls,
    randomness,
    reductions,
    shapes,
    special,
    tools,
    weights,
    windows,
)
from .graph import IR_VERSION, OPSET, Graph, Rule, Shared, is_key, onnx, value_info

RULES = {
    **control.RULES,
    **elementwise.RULES,
    **indexing.RULES,
    **matmuls.RULES,
    **randomness.RULES,
    **reductions.RULES,
    **special.RULES,
    **windows.RULES,
    **shapes.RULES,
}

# A protocol buffer holds at most 2 GiB, and the graph needs some of that.
_LARGEST_INLINE = 2 * 10**9
_SMALL = 1024


def to_onnx(
    fn: Callable[..., PyTree],
    *args: PyTree,
    batch_axes: Any = None,
    rules: Mapping[Primitive, Rule] | None = None,
    path: files.Path | None = None,
    external_data: bool | None = None,
) -> Any:
    """Convert `fn(*args)` to an `onnx.ModelProto`, which has passed ONNX's full check.

    Its inputs are the arrays of `args` in the order of their leaves, and its outputs are the arrays
    and numbers of the results. Each is named by its path, such as `batch['image']` or `result[0]`.
    The arrays that `fn` holds or closes over become initialisers, named by their paths. A random
    key goes in and out as its `jax.random.key_data`.

    Args:
        fn: A function or a callable module.
        *args: Examples, or their `jax.ShapeDtypeStruct`s, whose shapes may be symbolic.
        batch_axes: The axes that may have any one size, given as for `vmap`'s `in_axes`.
        rules: More rules, or replacements, each called as `rule(graph, op, *input_names)`.
        path: Where to write the model, if anywhere.
        external_data: Whether the weights go in a second file, `path` + ".data". By default they
            do if they are larger than 2 GB. The model that is returned then only refers to them.

    Raises:
        UnsupportedError: Lists each operation that has no ONNX form, with its line.
    """
    if external_data and path is None:
        raise ValueError("external_data needs a path to write the weights beside.")
    if wrong := [key for key in rules or {} if not isinstance(key, Primitive)]:
        raise TypeError(
            f"The keys of rules must be primitives, such as jax.lax.erf_p, not {wrong[0]!r}."
        )
    captured = capture(fn, args, batch_axes, has_values=False)
    model, large = _without_weights(captured, weights.paths(fn), rules or {})
    if external_data is None:
        external_data = path is not None and sum(w.nbytes for w in large.values()) > _LARGEST_INLINE
    if path is None or not external_data:
        for name, weight in large.items():
            weights.declare(model, name, weight).raw_data = weight.tobytes()
        if path is not None:
            with files.replacing(path) as file:
                file.write(model.SerializeToString())
        return model
    weights.write_beside(path, model, large)
    return model


def _find_rule(extra: Mapping[Primitive, Rule], op: Op) -> Rule:
    if op.primitive is tools.emit_p:
        return tools.emitted
    rule = extra.get(op.primitive) or RULES.get(op.primitive.name)
    if rule is None and control.body_of_call(op) is None:
        raise NotImplementedError
    return rule or control.call


def _keys_through(
    convert: Callable[[Graph, None, str], str],
    g: Graph,
    xs: Sequence[str],
    types: Sequence[ShapedArray],
) -> list[str]:
    return [convert(g, None, x) if is_key(t.dtype) else x for x, t in zip(xs, types, strict=True)]


def _edge(name: str, type_: ShapedArray) -> Any:
    """An input or an output. A key is what `jax.random.key_data` gives."""
    return value_info(
        name, ShapedArray((*type_.shape, 2), np.uint32) if is_key(type_.dtype) else type_
    )


@promotion.standard()
def _without_weights(
    captured: Captured, weight_names: Mapping[int, str], extra: Mapping[Primitive, Rule]
) -> tuple[Any, dict[str, Any]]:
    """The checked model, less its large initialisers, which the checker would copy."""
    helper, body = onnx().helper, captured.program.pruned()
    types = [v.aval for v in body.inputs[len(captured.weights) :]]
    dimensions = {
        str(size): (name, axis)
        for name, type_ in zip(captured.names, types, strict=True)
        for axis, size in enumerate(type_.shape)
        if not isinstance(size, int)
    }
    free = {
        i: x
        for i, x in weight_names.items()
        if x not in captured.names and not x.startswith("result")
    }
    shared = Shared(functools.partial(_find_rule, extra), dimensions, free)
    g = Graph(shared)
    paths = [path for path, x in jax.tree.leaves_with_path(captured.results) if is_spec(x)]
    stem = "result" + "_" * any(name.startswith("result") for name in captured.names)
    names = [stem + jax.tree_util.keystr(path) for path in paths]
    if not names:
        raise ValueError("The function returns no array, and an ONNX model must.")
    try:
        read = {id(v) for atoms in (*(op.inputs for op in body.ops), body.outputs) for v in atoms}
        pairs = zip(body.inputs, captured.weights, strict=False)
        held = [g.constant(x, v.aval.dtype) if id(v) in read else "" for v, x in pairs]
        given = _keys_through(randomness.wrap, g, captured.names, types)
        out_types = [v.aval for v in body.outputs]
        results = _keys_through(randomness.unwrap, g, g._lower(body, [*held, *given]), out_types)
        inputs, outputs = [*map(_edge, captured.names, types)], [*map(_edge, names, out_types)]
    except NotImplementedError as error:
        shared.failures[f"an argument, a weight or a result: {error}"] = None
    if shared.failures:
        raise UnsupportedError(
            "\n  ".join(["These cannot be converted to ONNX:", *shared.failures])
            + "\nRewrite them, or give each primitive a rule with to_onnx(..., rules={...})."
        )
    nodes = [
        *g._nodes,
        *(helper.make_node("Identity", [x], [y]) for x, y in zip(results, names, strict=True)),
    ]
    arrays = weights.narrowed(nodes, shared.initializers)
    large = {name: x for name, x in arrays.items() if x.size > _SMALL}
    small = [onnx().numpy_helper.from_array(x, n) for n, x in arrays.items() if n not in large]
    graph = helper.make_graph(
        nodes, "jaxform", [*inputs, *map(value_info, large, large.values())], outputs, small
    )
    model = helper.make_model(
        graph,
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid(name, 1 if name else OPSET) for name in shared.domains],
        producer_name="jaxform",
    )
    try:
        onnx().checker.check_model(model, full_check=True)
    except (onnx().checker.ValidationError, onnx().shape_inference.InferenceError) as error:
        raise UnsupportedError(f"ONNX does not accept the converted model: {error}") from error
    del model.graph.input[len(inputs) :]
    return model, large
