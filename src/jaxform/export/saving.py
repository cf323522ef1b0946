"""`save` and `load`: a program from `jax.export`, with its weights and its pytrees."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxform import Body, UnsupportedError
from jaxform._common import extras, primitives, trees

from . import files, structures
from .capture import capture

# A constant with more elements than this is stored beside the program, and not in it.
_SMALL = 1024


def save(
    path: files.Path,
    fn: Callable[..., Any],
    *args: Any,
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
    extras.require("flatbuffers", "export")
    captured = capture(fn, args, batch_axes)
    body, count = captured.program.pruned(), len(captured.weights)
    if callbacks := _callbacks(body):
        raise UnsupportedError(
            f"A program that calls Python cannot be saved. Remove:{''.join(callbacks)}"
        )
    header: dict[str, Any] = {
        "jax": jax.__version__,
        "parameters": captured.parameters,
        "args": structures.describe(captured.args, "args"),
        "results": structures.describe(captured.results, "result"),
    }
    hoisted = _large_constants(body)
    weights = [*hoisted.values(), *captured.weights]

    def run(weights: list[Any], inputs: list[Any]) -> list[Any]:
        given = [*jax.lax.stop_gradient(weights), *inputs]
        return _run(body, dict(zip(hoisted, given, strict=False)), given[len(hoisted) :])

    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(jax.typeof, weights)]
    exported = jax.export.export(
        jax.jit(run), platforms=[platforms] if isinstance(platforms, str) else platforms
    )(specs, list(captured.program.arguments[count:]))
    stored = [*map(_store, weights)]
    header["weights"] = [entry for entry, _ in stored]
    files.write(path, header, [exported.serialize(int(gradients)), *(data for _, data in stored)])


def _callbacks(body: Body) -> list[str]:
    found = []
    for op in body.ops:
        if op.primitive.name in primitives.CALLBACKS:
            found.append(f"\n  {op.primitive.name} at {op.source}")
        found += [line for inner in op.bodies for line in _callbacks(inner)]
    return found


def _large_constants(body: Body) -> dict[int, Any]:
    atoms = [v for op in body.ops for v in op.inputs if type(v) is Literal]
    values = [*body.constants.values(), *(v.val for v in atoms)]
    if any(isinstance(x, jax.core.Tracer | jax.Ref) for x in values):
        raise UnsupportedError(
            "A function that closes over a Ref or a traced value cannot be saved."
        )
    return {id(x): x for x in values if np.size(x) > _SMALL}


def _run(body: Body, hoisted: dict[int, Any], inputs: Sequence[Any]) -> list[Any]:
    values = {**body.constants, **dict(zip(body.inputs, inputs, strict=True))}

    def read(atoms: Sequence[Any]) -> list[Any]:
        found = (v.val if type(v) is Literal else values[v] for v in atoms)
        return [hoisted.get(id(x), x) for x in found]

    for op in body.ops:
        values.update(zip(op.outputs, op.run(*read(op.inputs)), strict=True))
    return read(body.outputs)


def _store(x: Any) -> tuple[dict[str, Any], Any]:
    impl = str(jax.random.key_impl(x)) if trees.is_key(x) else None
    data = np.asarray(jax.random.key_data(x) if impl else x, None if impl else jax.typeof(x).dtype)
    entry = {"shape": data.shape, "dtype": data.dtype.name, "key": impl}
    return entry, np.ascontiguousarray(data).reshape(-1).view(np.uint8).data


def _restore(entry: dict[str, Any], data: bytes) -> Any:
    dtype, shape = jnp.dtype(entry["dtype"]), entry["shape"]
    if math.prod(shape) * dtype.itemsize != len(data):
        raise ValueError(f"{len(data)} bytes are not an array of shape {shape}")
    array = np.frombuffer(data, dtype).reshape(shape)
    with jax.ensure_compile_time_eval(), jax.enable_x64():
        weight = jax.device_put(array)
        return jax.random.wrap_key_data(weight, impl=entry["key"]) if entry["key"] else weight


class Loaded:
    """A saved function. `docs/export.md` says which structures it takes and gives."""

    def __init__(self, exported: Any, header: dict[str, Any], weights: list[Any]) -> None:
        self._weights, self._results = weights, header["results"]
        self._device_count = exported.nr_devices
        self._parameters = [*zip(header["parameters"], header["args"]["tuple"], strict=True)]
        counts = (structures.count_arrays(header[part]) for part in ("args", "results"))
        if (*counts,) != (len(exported.in_avals) - len(weights), len(exported.out_avals)):
            raise ValueError("the header does not describe the program")
        self._call = jax.jit(
            exported.call if exported.has_vjp() else _without_gradients(exported.call)
        )

    def __call__(self, *args: Any) -> Any:
        if len(args) != len(self._parameters):
            raise TypeError(
                f"{self!r} takes {len(self._parameters)} argument(s), but got {len(args)}."
            )
        sizes: dict[str, Any] = {}
        pairs = zip(self._parameters, args, strict=True)
        inputs = [
            x for (name, node), arg in pairs for x in structures.match(node, arg, name, sizes)
        ]
        return structures.build(self._results, iter(self._call(self._weights, self._place(inputs))))

    def _place(self, inputs: list[Any]) -> list[Any]:
        """A program for several devices takes the first ones, unless its caller has chosen."""
        count, devices = self._device_count, jax.devices()
        if count == 1 or not jax.sharding.get_abstract_mesh().empty or any(map(_is_placed, inputs)):
            return inputs
        if count > len(devices):
            raise ValueError(f"{self!r} was saved for {count} devices, but JAX has {len(devices)}.")
        mesh = jax.sharding.Mesh(devices[:count], "devices")
        return jax.device_put(inputs, jax.NamedSharding(mesh, jax.P()))

    def __repr__(self) -> str:
        return f"<loaded function of ({', '.join(name for name, _ in self._parameters)})>"


def _is_placed(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) or (isinstance(x, jax.Array) and len(x.devices()) > 1)


def _without_gradients(call: Callable[..., Any]) -> Callable[..., Any]:
    def refuse(*_: Any) -> Any:
        raise UnsupportedError("To differentiate a loaded function, save it with gradients=True.")

    guarded = jax.custom_jvp(lambda weights, inputs: call(weights, inputs))
    guarded.defjvp(refuse)
    return guarded


def load(path: files.Path) -> Callable[..., Any]:
    """Read a file from `save`. Nothing in it is unpickled or run as Python.

    The function takes the pytrees that it was saved with, or plain containers with the same keys.
    It gives plain containers: an instance of a class comes back as a dict of its fields.

    Raises:
        ValueError: If the file is truncated, corrupt, foreign, or too new for this jaxform or JAX.
    """
    extras.require("flatbuffers", "export")
    header, sections = files.read(path)
    try:
        version, program = header["jax"], bytearray(sections[0])
        weights = [_restore(*pair) for pair in zip(header["weights"], sections[1:], strict=True)]
    except (LookupError, TypeError, ValueError) as error:
        raise files.unreadable(path, f"it is corrupt: its header is malformed ({error}).") from None
    try:
        exported = jax.export.deserialize(program)
        oldest, newest = (
            jax.export.minimum_supported_calling_convention_version,
            jax.export.maximum_supported_calling_convention_version,
        )
        if not oldest <= exported.calling_convention_version <= newest:
            raise ValueError(f"calling convention {exported.calling_convention_version}")
        exported.mlir_module()  # JAX would otherwise read the program only when it is called.
    except Exception as error:  # JAX has no one type for a program that it cannot read.
        cause = f"JAX {jax.__version__} cannot read its program ({str(error)[:200]})."
        raise files.unreadable(
            path, f"{cause} It was saved with JAX {version}, which can."
        ) from error
    try:
        return Loaded(exported, header, weights)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise files.unreadable(path, f"it is corrupt: its header is malformed ({error}).") from None
