"""`save`: a program from `jax.export`, with its weights and its pytrees."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jaxform import Body, UnsupportedError, stage
from jaxform._analysis import primitives
from jaxform._common import extras, flags, trees
from jaxform._common.trees import PyTree

from . import files, structures, weights
from .capture import Captured, capture

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def save(
    path: files.Path,
    fn: Callable[..., PyTree],
    *args: PyTree,
    batch_axes: Any = None,
    gradients: bool = False,
    platforms: Sequence[str] | None = None,
) -> None:
    """Write the program of `fn(*args)` to one file, with the weights that `fn` holds.

    If saving fails, a file that was already at `path` stays whole.

    Args:
        path: The file.
        fn: A function or a callable module.
        *args: Examples, or their `jax.ShapeDtypeStruct`s, whose shapes may be symbolic. A leaf
            that is not an array is fixed at its value.
        batch_axes: The axes that may have any one size, given as for `vmap`'s `in_axes`.
        gradients: Whether the loaded function can be differentiated, once, in reverse mode.
        platforms: Where it must run, such as `("cpu", "cuda")`. By default, where JAX runs now.

    Raises:
        UnsupportedError: If the program calls back into Python.
    """
    flags.check(gradients=gradients)
    extras.require("flatbuffers", "export")
    platforms = [platforms] if isinstance(platforms, str) else platforms
    supported = {*_PLATFORMS, jax.export.default_export_platform()}
    if platforms is not None and not (platforms and supported.issuperset(platforms)):
        raise ValueError(f"platforms must be some of {sorted(supported)}, not {platforms!r}.")

    def serialised() -> tuple[dict[str, Any], list[Any]]:
        return _serialise(capture(fn, args, batch_axes, has_values=True), gradients, platforms)

    parts = None
    if not jax.sharding.get_abstract_mesh().empty:
        # A function that does not use the caller's mesh should not need its devices.
        with contextlib.suppress(Exception), jax.set_mesh(None):
            parts = serialised()
    files.write(path, *(parts or serialised()))


def _serialise(captured: Captured, gradients: bool, platforms: Any) -> tuple[dict[str, Any], Any]:
    body, count = captured.program.pruned(), len(captured.weights)
    _refuse_callbacks(body)
    header: dict[str, Any] = {
        "jax": jax.__version__,
        "parameters": captured.parameters,
        "args": structures.describe(captured.args, "args"),
        "results": structures.describe(captured.results, "result"),
    }
    structures.link(header["results"], captured.results, header["args"], captured.args)
    hoisted = weights.find(body)
    on_mesh = any(jax.typeof(x).sharding.mesh.explicit_axes for x in hoisted.values())
    if on_mesh and jax.sharding.get_abstract_mesh().empty:
        raise ValueError(
            "The function closes over arrays that are on a mesh. For a file that runs on one "
            "device, close over jax.device_get(arrays). For one that needs the mesh's devices, "
            "save it inside jax.set_mesh."
        )
    held = [*hoisted.values(), *captured.weights]

    def run(held: list[Any], inputs: list[Array]) -> Sequence[Any]:
        operands = [*jax.lax.stop_gradient(held), *inputs]
        substitute = weights.Substitute(dict(zip(hoisted, operands, strict=False)))
        return substitute.evaluate(body, *operands[len(hoisted) :])

    def pull_back(held: list[Any], inputs: list[Array]) -> Any:
        results, vjp_fn = jax.vjp(lambda xs: [*filter(trees.is_inexact, run(held, xs))], inputs)
        return vjp_fn(results)

    specs = (
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(jax.typeof, held)],
        [x.update(weak_type=False) for x in captured.program.arguments[count:]],
    )
    if gradients:
        _refuse_callbacks(stage(pull_back, *specs).pruned())
    exported = jax.export.export(jax.jit(run), platforms=platforms)(*specs)
    stored = [*map(weights.store, held)]
    header["weights"] = [entry for entry, _ in stored]
    return header, [exported.serialize(int(gradients)), *(data for _, data in stored)]


def _refuse_callbacks(body: Body) -> None:
    if callbacks := "".join(_callbacks(body)):
        raise UnsupportedError(f"A program that calls Python cannot be saved. Remove:{callbacks}")


def _callbacks(body: Body) -> list[str]:
    callbacks = []
    for op in body.ops:
        if op.primitive.name in primitives.CALLBACKS:
            callbacks.append(f"\n  {op.primitive.name} at {op.source}")
        callbacks += [line for inner in op.bodies for line in _callbacks(inner)]
    return callbacks
