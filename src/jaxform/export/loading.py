"""`load`: a saved program as a function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import jax
from jax import Array

from jaxform import UnsupportedError
from jaxform._common import extras
from jaxform._common.functions import warn
from jaxform._common.trees import PyTree, is_inexact

from . import files, structures, weights

T = TypeVar("T")
Arrays = list[Array]
# From the weights and the arguments' arrays to the results'.
Call = Callable[[Arrays, Arrays], Arrays]


class Loaded:
    """A saved function. `docs/export.md` says which structures it takes and gives."""

    def __init__(self, exported: Any, header: dict[str, Any], weights: list[Any]) -> None:
        self._weights, self._results = weights, header["results"]
        self._args, self._device_count = header["args"], exported.nr_devices
        if missing := structures.missing(self._results):
            warn(f"The file has no value for the results {missing}, so each will be None.")
        self._parameters = [*zip(header["parameters"], header["args"]["tuple"], strict=True)]
        counts = (structures.count_arrays(header[part]) for part in ("args", "results"))
        if (*counts,) != (len(exported.in_avals) - len(weights), len(exported.out_avals)):
            raise ValueError("the header does not describe the program")
        wrap = _with_gradients if exported.has_vjp() else _without_gradients
        self._call = jax.jit(wrap(exported.call))

    def __call__(self, *args: PyTree) -> PyTree:
        if len(args) != len(self._parameters):
            raise TypeError(
                f"{self!r} takes {len(self._parameters)} argument(s), but got {len(args)}."
            )
        sizes: dict[str, Any] = {}
        pairs = zip(self._parameters, args, strict=True)
        inputs = [
            x for (name, node), arg in pairs for x in structures.match(node, arg, name, sizes)
        ]
        outputs = self._call(self._weights, self._place(inputs))
        others = structures.other_leaves(self._args, args)
        return structures.build(self._results, iter(outputs), others)

    def _place(self, inputs: list[Array]) -> list[Any]:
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


def _is_placed(x: object) -> bool:
    return isinstance(x, jax.core.Tracer) or (isinstance(x, jax.Array) and len(x.devices()) > 1)


def _in_turns(fn: Callable[..., T]) -> Callable[..., T]:
    """JAX cannot batch a compiled program, so under `vmap` it runs once for each example."""
    return jax.custom_batching.sequential_vmap(lambda *args: fn(*args))


def _with_gradients(call: Call) -> Call:
    def pull(weights: Arrays, inputs: Arrays, cotangents: Arrays) -> list[Array | None]:
        _, back = jax.vjp(lambda inputs: [*filter(is_inexact, call(weights, inputs))], inputs)
        pairs = zip(inputs, *back(cotangents), strict=True)
        return [grad if is_inexact(x) else None for x, grad in pairs]

    def backward(args: tuple[Arrays, Arrays], cotangents: Arrays) -> tuple[None, PyTree]:
        return None, _in_turns(pull)(*args, [*filter(is_inexact, cotangents)])

    guarded = jax.custom_vjp(lambda weights, inputs: _in_turns(call)(weights, inputs))
    guarded.defvjp(lambda *args: (guarded(*args), args), backward)
    return guarded


def _without_gradients(call: Call) -> Call:
    def refuse(*_: object) -> NoReturn:
        raise UnsupportedError("To differentiate a loaded function, save it with gradients=True.")

    guarded = jax.custom_jvp(lambda weights, inputs: _in_turns(call)(weights, inputs))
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
        held = [
            weights.restore(*pair) for pair in zip(header["weights"], sections[1:], strict=True)
        ]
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
        return Loaded(exported, header, held)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise files.unreadable(path, f"it is corrupt: its header is malformed ({error}).") from None
