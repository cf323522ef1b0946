"""Building an ONNX graph. Values are known by their names."""

from __future__ import annotations

import ast
import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Literal, Var
from jax.typing import DTypeLike

from jaxform import Body, Op, stage
from jaxform._analysis.matmuls import is_matmul
from jaxform._analysis.primitives import names as _names
from jaxform._common import extras
from jaxform._common.tables import place
from jaxform._common.trees import PyTree

from . import dimensions

OPSET, IR_VERSION = 22, 10
_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}
_DTYPES = _names("bool bfloat16 float16 float32 float64") | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}

Rule = Callable[..., "str | Sequence[str]"]


def onnx() -> Any:
    return extras.require("onnx", "export")


def is_key(dtype: DTypeLike) -> bool:
    """Whether it is that of Threefry's keys, the only ones that can be converted."""
    return str(dtype) == "key<fry>"


def tensor_type(dtype: DTypeLike) -> int:
    if is_key(dtype):
        return onnx().TensorProto.INT64
    if str(np.dtype(dtype) if isinstance(dtype, type) else dtype) not in _DTYPES:
        raise NotImplementedError(f"ONNX has no arithmetic on {dtype}")
    return onnx().helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _dtype(type_: ShapedArray) -> str:
    return str(type_.dtype if isinstance(type_, jax.core.ShapedArray) else type_)


def _as_numpy(value: Any, dtype: DTypeLike) -> np.ndarray:
    if not is_key(dtype):
        return np.asarray(value, dtype)
    with jax.ensure_compile_time_eval():
        words = np.asarray(jax.random.key_data(value)).astype(np.uint64)
    return np.asarray(words[..., 0] << np.uint64(32) | words[..., 1]).view(np.int64)


def _is_empty(type_: ShapedArray) -> bool:
    shape = getattr(type_, "shape", ())
    return all(isinstance(size, int) for size in shape) and 0 in shape


def value_info(name: str, type_: ShapedArray) -> Any:
    shape = [size if isinstance(size, int) else str(size) for size in type_.shape]
    return onnx().helper.make_tensor_value_info(name, tensor_type(type_.dtype), shape)


@dataclasses.dataclass
class Shared:
    """What a graph has in common with the bodies of its loops and branches."""

    find_rule: Callable[[Op], Rule]
    # For each symbolic dimension, an input that has it, and the axis.
    dimensions: Mapping[str, tuple[str, int]]
    # The names of arrays, by their `id`s.
    paths: Mapping[int, str]
    initializers: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    known: dict[Any, tuple[str, Any]] = dataclasses.field(default_factory=dict)
    failures: dict[str, None] = dataclasses.field(default_factory=dict)
    domains: dict[str, None] = dataclasses.field(default_factory=lambda: {"": None})
    counter: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    # The user's operation that a rule is breaking down.
    origin: Op | None = None


class Graph:
    """What a rule adds its nodes to."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._nodes: list[Any] = []

    def node(
        self, op_type: str, *inputs: str, outputs: int | None = None, **attributes: Any
    ) -> Any:
        """Add an ONNX operator. Returns its output, or a list if `outputs` gives their number."""
        names = [self._name(op_type) for _ in range(1 if outputs is None else outputs)]
        origin = self._shared.origin  # A runtime's errors give the node's name.
        label = self._name(f"{op_type} at {place(origin.source)}" if origin else op_type)
        self._shared.domains[attributes.get("domain", "")] = None
        self._nodes.append(onnx().helper.make_node(op_type, inputs, names, label, **attributes))
        return names[0] if outputs is None else names

    def constant(self, value: Any, dtype: DTypeLike = np.int64) -> str:
        """An initialiser. One array, or equal small ones, are stored once."""
        tensor_type(dtype)
        path, array = self._shared.paths.get(id(value)), _as_numpy(value, dtype)
        identity = array.tobytes() if array.size <= 16 and not path else id(value)
        key = identity, array.shape, array.dtype
        if key not in self._shared.known:
            is_new = path and path not in self._shared.initializers
            self._shared.known[key] = path if path and is_new else self._name("constant"), value
            self._shared.initializers[self._shared.known[key][0]] = array
        return self._shared.known[key][0]

    def cast(self, x: str, dtype: DTypeLike) -> str:
        return self.node("Cast", x, to=tensor_type(dtype if is_key(dtype) else jnp.dtype(dtype)))

    def shape(self, sizes: Sequence[Any]) -> str:
        """A vector of int64, whose elements may be symbolic dimensions."""
        if all(isinstance(size, int | np.integer) for size in sizes):
            return self.constant(np.array(sizes, np.int64))
        expressions = (dimensions.parsed(str(size)) for size in sizes)
        return self.node("Concat", *map(self._dimension, expressions), axis=0)

    def inline(
        self, fn: Callable[..., PyTree], types: Sequence[ShapedArray], *inputs: str
    ) -> list[str]:
        """Add the operations of a JAX function, for inputs of the given types."""
        specs = [jax.ShapeDtypeStruct(type_.shape, type_.dtype) for type_ in types]
        return self._lower(stage(fn, *specs).pruned(), inputs)

    def _name(self, kind: str) -> str:
        return f"{kind}:{next(self._shared.counter)}"  # No argument's path looks like this.

    def _dimension(self, e: ast.expr, assumed: Mapping[str, str] = {}) -> str:
        """The value of a symbolic size. `assumed` has those of some of its variables."""
        part = lambda e: self._dimension(e, assumed)
        if isinstance(e, ast.Constant):
            return self.constant([e.value])
        if isinstance(e, ast.Name):
            return assumed.get(e.id) or self._variable(e.id)
        if isinstance(e, ast.UnaryOp):
            return self.node("Neg", part(e.operand))
        if isinstance(e, ast.BinOp):
            return self.node(_OPERATORS[type(e.op)], part(e.left), part(e.right))
        assert isinstance(e, ast.Call) and isinstance(e.func, ast.Name)
        a, b = map(part, e.args)
        if e.func.id == "floordiv":
            return self.node("Div", self.node("Sub", a, self.node("Mod", a, b)), b)
        return self.node(e.func.id.capitalize(), a, b)

    def _variable(self, name: str) -> str:
        """Solved from the size of an input that is linear in it, such as `16 * n` or `t + 1`."""
        if name not in (sources := dimensions.sources(self._shared.dimensions)):
            raise NotImplementedError(
                f"the dimension {name} does not follow from the inputs' sizes"
            )
        input_name, axis = self._shared.dimensions[sources[name]]
        size = self.node("Shape", input_name, start=axis, end=axis + 1)
        if sources[name] == name:
            return size
        e = dimensions.parsed(sources[name])
        at_0, at_1 = (self._dimension(e, {name: self.constant([n])}) for n in (0, 1))
        return self.node("Div", self.node("Sub", size, at_0), self.node("Sub", at_1, at_0))

    def _subgraph(
        self,
        build: Callable[..., Any],
        inputs: Sequence[ShapedArray],
        outputs: Sequence[ShapedArray],
    ) -> Any:
        """The graph of `build(graph, *input_names)`. It can read the values of this one."""
        inner, names = Graph(self._shared), [self._name("carry") for _ in inputs]
        results = [inner.node("Identity", x) for x in build(inner, *names)]
        infos = ([*map(value_info, *pair)] for pair in ((names, inputs), (results, outputs)))
        return onnx().helper.make_graph(inner._nodes, self._name("body"), *infos)

    def _lower(self, body: Body, inputs: Sequence[str]) -> list[str]:
        names, constants = dict(zip(body.inputs, inputs, strict=True)), body.constants
        readers = collections.defaultdict(list)
        for reader, atoms in (*((op, op.inputs) for op in body.ops), (None, body.outputs)):
            for v in atoms:
                readers[id(v)].append(reader)

        def read(v: Var | Literal) -> str:
            if type(v) is not Literal and v not in constants:
                return names[v]
            if _dtype(v.aval) not in _DTYPES and not is_key(_dtype(v.aval)):  # Its reader fails.
                return self._name("missing")
            return self.constant(v.val if type(v) is Literal else constants[v], v.aval.dtype)

        for op in body.ops:
            results = self._apply(_narrowed(op, readers), [*map(read, op.inputs)])
            names.update(zip(op.outputs, results, strict=True))
        return [*map(read, body.outputs)]

    def _apply(self, op: Op, inputs: Sequence[str]) -> list[str]:
        """A failure is noted and passed over, so that they can all be listed."""
        shared, outer = self._shared, self._shared.origin
        blamed = outer or op
        shared.origin = outer if op.bodies and op.bodies[0].role != "combiner" else blamed
        try:
            rule = shared.find_rule(op)
            for type_ in () if op.bodies else (*op.in_types, *op.out_types):
                tensor_type(_dtype(type_))
            if op.outputs and all(map(_is_empty, op.out_types)):  # Runtimes stumble over these.
                return [self.constant(np.zeros(t.shape), t.dtype) for t in op.out_types]
            results = rule(self, op, *inputs)
        except (NotImplementedError, jax.errors.InconclusiveDimensionOperation) as error:
            reason = f": {str(error).splitlines()[0]}" if str(error) else ""
            shared.failures[f"{blamed.primitive.name} at {blamed.source}{reason}"] = None
            return [self._name("missing") for _ in op.outputs]
        finally:
            shared.origin = outer
        listed = [results] if isinstance(results, str) else list(results or ())
        if len(listed) != len(op.outputs) or not all(isinstance(x, str) for x in listed):
            raise TypeError(
                f"The ONNX rule for {op.primitive.name}, at {op.source}, must return "
                f"{len(op.outputs)} name(s) from graph.node, not {results!r}."
            )
        return listed


def _narrowed(op: Op, readers: Mapping[int, list[Any]]) -> Op:
    """A product whose result is only rounded to its operands' dtype can run in that dtype."""
    if not is_matmul(op) or len({type_.dtype for type_ in op.in_types}) > 1:
        return op
    dtype, uses = op.in_types[0].dtype, readers[id(op.outputs[0])]
    is_rounded = all(use and use.params.get("new_dtype") == dtype for use in uses)
    return op.replace(preferred_element_type=dtype) if is_rounded else op
