"""`to_onnx`: from a function to a checked model."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import IO, Any

import jax
import numpy as np
from jax.extend.core import Primitive

from jaxform import Op, UnsupportedError
from jaxform._common.trees import PyTree

from .. import files
from ..capture import Captured, capture, is_spec
from . import control, elementwise, indexing, products, reductions, shapes, tools
from .graph import IR_VERSION, OPSET, Graph, Rule, Shared, onnx, tensor_type, value_info

RULES = {
    **control.RULES,
    **elementwise.RULES,
    **indexing.RULES,
    **products.RULES,
    **reductions.RULES,
    **shapes.RULES,
}

# A protocol buffer holds at most 2 GiB, and the graph needs some of that.
_LARGEST_INLINE = 2 * 10**9
_SMALL = 1024
_ALIGNMENT = 2**16


def to_onnx(
    fn: Callable[..., PyTree],
    *args: PyTree,
    batch_axes: Any = None,
    rules: Mapping[Primitive, Rule] | None = None,
    path: files.Path | None = None,
    external_data: bool | None = None,
) -> Any:
    """Convert `fn(*args)` to an `onnx.ModelProto`, which has passed ONNX's full check.

    Its inputs are the arrays of `args` in the order of their leaves, and its outputs those of the
    results. Each is named by its path, such as `batch['image']` or `result[0]`. The arrays that
    `fn` holds or closes over become initialisers.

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
    model, weights = _without_weights(capture(fn, args, batch_axes), rules or {})
    if external_data is None:
        external_data = (
            path is not None and sum(w.nbytes for w in weights.values()) > _LARGEST_INLINE
        )
    if path is None or not external_data:
        for name, weight in weights.items():
            _declare(model, name, weight).raw_data = weight.tobytes()
        if path is not None:
            with files.replacing(path) as file:
                file.write(model.SerializeToString())
        return model
    beside = f"{os.fspath(path)}.data"
    with files.replacing(path) as file, files.replacing(beside) as data:
        for name, weight in weights.items():
            _write_external(_declare(model, name, weight), weight, data, os.path.basename(beside))
        file.write(model.SerializeToString())
    return model


def _find_rule(extra: Mapping[Primitive, Rule], op: Op) -> Rule:
    if op.primitive is tools.emit_p:
        return tools.emitted
    rule = extra.get(op.primitive) or RULES.get(op.primitive.name)
    if rule is None and control.body_of_call(op) is None:
        raise NotImplementedError
    return rule or control.call


def _without_weights(
    captured: Captured, extra: Mapping[Primitive, Rule]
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
    shared = Shared(functools.partial(_find_rule, extra), dimensions)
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
        results = g._lower(body, [*held, *captured.names])
        inputs = [*map(value_info, captured.names, types)]
        outputs = [value_info(name, v.aval) for name, v in zip(names, body.outputs, strict=True)]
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
    large = {name: x for name, x in shared.initializers.items() if x.size > _SMALL}
    small = [
        onnx().numpy_helper.from_array(x, n)
        for n, x in shared.initializers.items()
        if n not in large
    ]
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


def _declare(model: Any, name: str, weight: np.ndarray) -> Any:
    return model.graph.initializer.add(
        name=name, dims=weight.shape, data_type=tensor_type(weight.dtype)
    )


def _write_external(tensor: Any, weight: np.ndarray, file: IO[bytes], location: str) -> None:
    file.write(bytes(-file.tell() % _ALIGNMENT))  # So that a runtime can map it into memory.
    tensor.data_location = tensor.EXTERNAL
    for key, value in (("location", location), ("offset", file.tell()), ("length", weight.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    file.write(np.ascontiguousarray(weight).reshape(-1).view(np.uint8).data)
