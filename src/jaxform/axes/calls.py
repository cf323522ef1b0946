"""The signature of a whole call, such as a function with a custom derivative.

The labels of the equations inside are joined through the variables that they share. A class of
joined labels can be cut if no equation mixes or reduces it. For a custom derivative, that must
hold in the rule too.

    def normalise(x):                   x          (i, j)
        total = x.sum(1)                total      (i,)       j is reduced
        return x / total[:, None]       result     (i, j)

So the call has the labels (i, None) -> (i, None).
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal, Var
from jax.typing import ArrayLike

from jaxform import Body, Op, Transform, UnsupportedError
from jaxform._analysis import primitives
from jaxform._common.meshes import vary
from jaxform._common.trees import PyTree, is_key
from jaxform.graph import Node

from . import counters, derivatives, table
from .signatures import Label, Shape, Signature

# A rule may call a function that has a rule of its own. They are read ahead only this deep.
_DEEPEST_RULE = 3
# Functions with a custom derivative whose rules are being read, each with where it was defined.
_Around = tuple[Hashable, ...]


def signature(op: Op, counted: Sequence[int | None] = ()) -> Signature | None:
    """What an operation does along each of its axes, or None if that is not known.

    A `jit` or a function with a custom derivative counts as one operation, whose rule is kept.

    Args:
        op: The operation.
        counted: For each component of the indices of a gather or a scatter, the dimension of the
            indices along which it is known to count 0, 1, 2, or None.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxform as jf
        >>> from jaxform import axes
        >>> (op,) = jf.stage(lambda x: jnp.cumsum(x, 1), jnp.ones((4, 6))).ops
        >>> axes.signature(op).labels(0)
        [0, None]
    """
    return _signature(op, counted, ())


def of_node(node: Node) -> Signature | None:
    """The signature of an operation of a graph, if `on_pieces` may run it outside that graph."""
    op = node.op
    if not _can_run_anywhere(op):
        return None
    is_indexing = op.primitive.name == "gather" or op.primitive.name.startswith("scatter")
    counted = counters.of_indices(op, counters.of_values(node.inputs)) if is_indexing else ()
    return signature(op, counted)


def _can_run_anywhere(op: Op) -> bool:
    """Whether an operation means the same outside its program, so that `on_pieces` may run it."""
    if op.effects or op.primitive.name in primitives.MARKERS | {"device_put"}:
        return False
    if not all(isinstance(t, jax.core.ShapedArray) for t in (*op.in_types, *op.out_types)):
        return False
    if op.kind in primitives.CUSTOM_DERIVATIVES | {"call"}:
        return True
    if any(body.role != "combiner" for body in op.bodies):
        return False
    try:
        hash(tuple(op.params.values()))
    except TypeError:
        return False
    return True


def _signature(op: Op, counted: Sequence[int | None], around: _Around) -> Signature | None:
    if op.kind not in primitives.CUSTOM_DERIVATIVES | {"call"}:
        return table.of_primitive(op, counted)
    op = op.using(Transform())
    function = derivatives.function_of(op)
    code = _Code.of(function.body, around)
    if code is None:
        return None
    if op.kind == "call":
        return _of_call(op, [(function, code)], code)
    jaxpr = function.body.jaxpr
    definition = code, getattr(jaxpr, "jaxpr", jaxpr).debug_info.func_src_info
    if definition in around:  # Most rules call their own function.
        return _of_call(
            op, [(function, code)], CustomCallOnPieces(code, around.index(definition), op)
        )
    varied = derivatives.differentiable_operands(op)
    if not varied:
        return _of_call(op, [(function, code)], code)
    if len(around) == _DEEPEST_RULE:
        return _of_call(op, [(function, code)], CustomCallOnPieces(code, object(), op))
    try:
        rule = derivatives.rule_of(op, varied)
    except Exception:  # The user's rule may raise. It does so again if a gradient needs it.
        return None
    rule_code = _Code.of(rule.body, (*around, definition))
    if rule_code is None:
        return None
    call = CustomCallOnPieces(
        code, (op.kind, rule_code), op, derivatives.nonlinear_arrays(op, rule)
    )
    return _of_call(op, [(function, code), (rule, rule_code)], call)


def _of_call(
    op: Op,
    programs: Sequence[tuple[derivatives.RuleProgram, _Code]],
    on_pieces: _Code | CustomCallOnPieces,
) -> Signature:
    """Join the labels at the edges of each program to the dimensions of the call's arrays."""
    shapes = tuple(type_.shape for type_ in (*op.in_types, *op.out_types))
    classes = _Classes()
    for number, (program, code) in enumerate(programs):
        for array, labels in zip((*program.inputs, *program.outputs), code.edges, strict=True):
            for dim, label in enumerate(labels):
                classes.join((array, dim), None if label is None else ("program", number, label))
    keys = [[(array, dim) for dim in range(len(shape))] for array, shape in enumerate(shapes)]
    classes.forbid_repeats(keys)
    dimensions = tuple(map(classes.labels, keys))
    return Signature(dimensions, shapes, len(op.inputs), on_pieces)


@dataclasses.dataclass(frozen=True)
class CustomCallOnPieces:
    """Runs a call with a custom derivative on pieces.

    Two are equal if their functions and their rules have the same equations. So a function that
    is traced again on each call is compiled only once.

    Attributes:
        rule: What stands for the rule in that comparison.
        nonlinear: The arrays of the call whose derivative is not linear.
    """

    function: _Code
    rule: Hashable
    op: Op = dataclasses.field(compare=False)
    nonlinear: frozenset[int] = frozenset()

    def __call__(self, operands: Sequence[Array], shapes: Sequence[Shape], /) -> list[Array]:
        every = [*map(np.shape, operands), *shapes]

        def run(varied: tuple[int, ...] | None, _: PyTree, pieces: Sequence[Array]) -> list[Array]:
            if varied is None:
                return self.function(pieces, shapes)
            rule, code = self._rule(varied)
            wanted = [every[array] for array in rule.outputs]
            if code is None or not code.can_run(pieces, wanted):
                raise UnsupportedError(
                    f"A higher derivative of {self.op.name} at {self.op.source} mixes an axis that "
                    "the function itself does not, so it cannot run on blocks. Leave it out of "
                    "jaxform.fuse."
                )
            return code(pieces, wanted)

        return derivatives.with_custom_derivative(self.op, run)((), *operands)

    def _rule(self, varied: tuple[int, ...]) -> tuple[derivatives.RuleProgram, _Code | None]:
        if varied not in self._rules:
            rule = derivatives.rule_of(self.op, varied)
            self._rules[varied] = rule, _Code.of(rule.body, ())
        return self._rules[varied]

    @functools.cached_property
    def _rules(self) -> dict[tuple[int, ...], tuple[derivatives.RuleProgram, _Code | None]]:
        return {}


class _Constant(NamedTuple):
    """An array that compares by its bits."""

    bits: bytes
    dtype: np.dtype
    shape: Shape

    @classmethod
    def of(cls, value: ArrayLike, type_: jax.core.ShapedArray) -> _Constant:
        return cls(np.asarray(value, type_.dtype).tobytes(), type_.dtype, type_.shape)

    def as_array(self) -> Array:
        return jnp.asarray(np.frombuffer(self.bits, self.dtype).reshape(self.shape))


# A constant, or the number of an input or of an earlier step's result.
_Atom = int | _Constant


class _CutEquation(NamedTuple):
    """An equation. `classes` has the class of each of its labels that can be cut."""

    signature: Signature
    inputs: tuple[_Atom, ...]
    classes: tuple[tuple[Label, int], ...] = ()


@dataclasses.dataclass(frozen=True)
class _Code:
    """The equations of a body, in a form that runs on pieces.

    Attributes:
        edges: For each input and then each output, the class of each dimension that can be cut.
        shapes: The whole shape of each of those.
    """

    steps: tuple[_CutEquation, ...]
    outputs: tuple[_Atom, ...]
    edges: tuple[tuple[int | None, ...], ...]
    shapes: tuple[Shape, ...]

    @classmethod
    def of(cls, body: Body, around: _Around) -> _Code | None:
        """None if some equation has no signature."""
        constants = body.constants
        if any(isinstance(x, jax.core.Tracer) or is_key(x) for x in constants.values()):
            return None
        atoms: dict[Var, _Atom] = {v: i for i, v in enumerate(body.inputs)}
        counts: dict[Var, counters.Counter | None] = {}

        def read(variables: Sequence[Var | Literal]) -> tuple[_Atom, ...]:
            return tuple(
                _Constant.of(v.val if type(v) is Literal else constants[v], v.aval)
                if type(v) is Literal or v in constants
                else atoms[v]
                for v in variables
            )

        steps = []
        for op in body.ops:
            operands = [None if type(v) is Literal else counts.get(v) for v in op.inputs]
            counted = counters.of_indices(op, operands)
            inner = _signature(op, counted, around) if _can_run_anywhere(op) else None
            if inner is None:
                return None
            steps.append(_CutEquation(inner, read(op.inputs)))
            for v in op.outputs:
                atoms[v] = len(atoms)
                counts[v] = counters.of_result(op, operands)
        shapes = tuple(v.aval.shape for v in (*body.inputs, *body.outputs))
        return cls._joined(steps, len(body.inputs), read(body.outputs), shapes)

    @classmethod
    def _joined(
        cls,
        steps: Sequence[_CutEquation],
        input_count: int,
        outputs: tuple[_Atom, ...],
        shapes: tuple[Shape, ...],
    ) -> _Code:
        """The code, with the labels of its steps joined into classes."""

        def keys(atom: _Atom, shape: Shape) -> list[Hashable]:
            """A constant has the whole array's length built in, so it cannot be cut."""
            return [None if isinstance(atom, _Constant) else (atom, d) for d in range(len(shape))]

        classes, count, every_array = _Classes(), input_count, []
        for number, (inner, inputs, _) in enumerate(steps):
            results = range(count, count + len(inner.shapes) - inner.operand_count)
            count += len(results)
            arrays = [*map(keys, (*inputs, *results), inner.shapes)]
            _join_step(classes, number, inner, arrays)
            every_array += arrays
        classes.forbid_repeats(every_array)
        edges = [*map(keys, (*range(input_count), *outputs), shapes)]
        labelled = (
            step._replace(classes=_classes_of_step(classes, number, step.signature))
            for number, step in enumerate(steps)
        )
        return cls(tuple(labelled), outputs, tuple(map(classes.labels, edges)), shapes)

    def can_run(self, operands: Sequence[Array], shapes: Sequence[Shape]) -> bool:
        """Whether only dimensions that can be cut have been, and those of one class alike."""
        pieces, lengths = [*map(np.shape, operands), *shapes], self._lengths(operands, shapes)
        return all(
            new == (old if label is None else lengths[label])
            for each in zip(self.edges, self.shapes, pieces, strict=True)
            for label, old, new in zip(*each, strict=True)
        )

    def __call__(self, operands: Sequence[Array], shapes: Sequence[Shape], /) -> list[Array]:
        lengths, values = self._lengths(operands, shapes), list(operands)

        def read(atoms: Sequence[_Atom]) -> list[Array]:
            arrays = (x.as_array() if isinstance(x, _Constant) else values[x] for x in atoms)
            return [vary(x, *operands) for x in arrays]

        for inner, inputs, classes in self.steps:
            resized = inner.resized({label: lengths[c] for label, c in classes if c in lengths})
            values += inner.on_pieces(read(inputs), resized[inner.operand_count :])
        return read(self.outputs)

    def _lengths(self, operands: Sequence[Array], shapes: Sequence[Shape]) -> dict[int, int]:
        pieces = [*map(np.shape, operands), *shapes]
        return {
            label: length
            for labels, shape in zip(self.edges, pieces, strict=True)
            for label, length in zip(labels, shape, strict=True)
            if label is not None
        }


def _join_step(
    classes: _Classes, number: int, inner: Signature, arrays: Sequence[Sequence[Hashable]]
) -> None:
    """Join the dimensions of an equation's arrays, each of which has a key, to its labels."""
    for array, keys in enumerate(arrays):
        for dim, (key, label) in enumerate(zip(keys, inner.labels(array), strict=True)):
            classes.join(key, None if label is None else ("step", number, label))
            if label is None:  # Only whole dimensions are cut here, so its factors are not.
                for factor in inner.factors(array, dim):
                    classes.join(("step", number, factor.label), None)
    for label in inner.reduced | inner.positional:
        classes.join(("step", number, label), None)


def _classes_of_step(
    classes: _Classes, number: int, inner: Signature
) -> tuple[tuple[Label, int], ...]:
    every = (label for array in range(len(inner.shapes)) for label in inner.labels(array))
    labels = [label for label in dict.fromkeys(every) if label is not None]
    found = classes.labels(("step", number, label) for label in labels)
    return tuple((label, c) for label, c in zip(labels, found, strict=True) if c is not None)


class _Classes:
    """A union-find structure. Whatever is joined to None cannot be cut."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        self._numbers: dict[Hashable, int] = {}

    def join(self, first: Hashable, second: Hashable) -> None:
        first, second = self._root(first), self._root(second)
        if first is None:
            first, second = second, first
        if first != second:
            self._parents[first] = second

    def forbid_repeats(self, arrays: Iterable[Sequence[Hashable]]) -> None:
        """An array such as `x + x.T` has one class twice, and a block of it is not square."""
        for keys in arrays:
            roots = [*map(self._root, keys)]
            for root in roots:
                if roots.count(root) > 1:
                    self.join(root, None)

    def labels(self, keys: Iterable[Hashable]) -> tuple[int | None, ...]:
        """A number for the class of each key. Call it once everything has been joined."""
        return tuple(
            None if root is None else self._numbers.setdefault(root, len(self._numbers))
            for root in map(self._root, keys)
        )

    def _root(self, key: Hashable) -> Hashable:
        while key in self._parents:
            key = self._parents[key]
        return key
