"""A model's weights: their names, their dtypes, and the files that hold them."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxform._common import trees
from jaxform._common.trees import PyTree

from .. import files
from .graph import tensor_type

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto, TensorProto

_ALIGNMENT = 2**16
# These only choose among the elements of their first input.
_CHOICES = "Gather", "Identity", "Reshape", "Slice", "Split", "Transpose"


def paths(fn: Callable[..., PyTree]) -> dict[int, str]:
    """By `id`, a name for each array that a module holds, or that a function refers to."""
    held: dict[str, PyTree] = {"self": fn}
    inner = inspect.unwrap(fn)
    if isinstance(inner, functools.partial):
        with contextlib.suppress(TypeError, ValueError):  # Not every callable has a signature.
            bound = inspect.signature(inner.func).bind_partial(*inner.args, **inner.keywords)
            held |= bound.arguments
        inner = inspect.unwrap(inner.func)
    if inspect.isfunction(inner):
        outer = inspect.getclosurevars(inner)
        held |= {**outer.globals, **outer.nonlocals}
    by_id: dict[int, str] = {}
    for name, tree in held.items():
        with contextlib.suppress(ValueError):  # JAX cannot flatten a dict with mixed keys.
            for path, x in jax.tree.leaves_with_path(tree):
                text = jax.tree_util.keystr(path).replace(".__wrapped__", "")
                by_id |= {id(x): name + text} if trees.is_array(x) else {}
    return by_id


def narrowed(nodes: Iterable[NodeProto], arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The initialisers, with those that are only ever rounded to half rounded already."""
    readers: dict[str, list[NodeProto | None]] = collections.defaultdict(list)

    def note(nodes: Iterable[NodeProto]) -> None:
        for node in nodes:
            for position, name in enumerate(node.input):
                readers[name].append(None if position else node)
            for graph in (each.g for each in node.attribute if each.HasField("g")):
                note(graph.node)

    def ends(name: str) -> Iterator[int | None]:
        """The type that each use casts it to. An output has no reader."""
        for node in readers[name] or [None]:
            if node is not None and node.op_type in _CHOICES:
                yield from (end for output in node.output for end in ends(output))
            else:
                yield node.attribute[0].i if node is not None and node.op_type == "Cast" else None

    note(nodes)
    halves: dict[object, DTypeLike] = {
        frozenset([tensor_type(dtype)]): dtype for dtype in (jnp.float16, jnp.bfloat16)
    }
    with np.errstate(over="ignore"):
        return {
            name: x.astype(halves.get(frozenset(ends(name)), x.dtype), copy=False)
            if x.dtype == np.float32
            else x
            for name, x in arrays.items()
        }


def declare(model: ModelProto, name: str, weight: np.ndarray) -> TensorProto:
    return model.graph.initializer.add(
        name=name, dims=weight.shape, data_type=tensor_type(weight.dtype)
    )


def write_beside(path: files.Path, model: ModelProto, weights: Mapping[str, np.ndarray]) -> None:
    """Write the model, and its weights to `path.data`. At every moment, `path` is a whole model.

    Two files cannot be replaced at once. So over an old model, the new one first gets its weights
    under a name that the old one does not use.
    """
    tensors = [declare(model, name, weight) for name, weight in weights.items()]
    final = f"{os.fspath(path)}.data"
    first = f"{final}.{secrets.token_hex(4)}" if os.path.exists(path) else final

    def refer_to(data: str) -> None:
        for tensor in tensors:
            tensor.external_data[0].value = os.path.basename(data)
        with files.replacing(path) as file:
            file.write(model.SerializeToString())

    with files.replacing(first) as file:
        for tensor, weight in zip(tensors, weights.values(), strict=True):
            _append(tensor, weight, file)
    try:
        refer_to(first)
    except BaseException:
        os.remove(first)
        raise
    if first != final:
        with open(first, "rb") as source, files.replacing(final) as file:
            shutil.copyfileobj(source, file)
        refer_to(final)
        os.remove(first)


def _append(tensor: TensorProto, weight: np.ndarray, file: IO[bytes]) -> None:
    file.write(bytes(-file.tell() % _ALIGNMENT))  # So that a runtime can map it into memory.
    tensor.data_location = tensor.EXTERNAL
    for key, value in (("location", ""), ("offset", file.tell()), ("length", weight.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    file.write(np.ascontiguousarray(weight).reshape(-1).view(np.uint8).data)
