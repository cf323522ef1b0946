"""What a function's masks say of its values, before any of its layers has run.

A value is *known* if it comes of the readable arguments with no matmul in between. From those, two
things follow for other values:

    offset      A score is a moderate number plus a known offset. That of
                `where(mask, q @ k.T, -1e9)` is `where(mask, 0, -1e9)`.
    support     Outside it, a value is zero, and so is its derivative. That of `losses * mask` is
                `mask != 0`. That of a softmax is where the offset is not far below its row's best.

Everything is computed on demand, in the current trace, and only along the dimensions that vary.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxform._analysis import linearity
from jaxform._analysis.families import DRAWS
from jaxform._analysis.primitives import HINTS, VIEWS, names
from jaxform._common import trees
from jaxform._common.trees import has_inexact_dtype
from jaxform.axes import Signature
from jaxform.graph import Node, Value

from .masks import Mask, both, either
from .shapes import moved_dims, on_compact

T = TypeVar("T")
K = TypeVar("K", bound="Knowledge")

# A key is hidden if its offset is this far below that of another key in its row. Scores of half
# this size would have no bits left after the point, so no model that works has them.
_HIDDEN_BY = 1e8
# A value is followed back through at most this many operations.
_LONGEST_CHAIN = 48
# Stands among a value's float arguments for one that can never count as a mask.
_NO_MASK = -1
# These keep their operand's offset.
_COPIES = VIEWS | HINTS | {"convert_element_type", "stop_gradient"}
# The offset of the result of one of these is that result for its operands' offsets. For a maximum,
# the two differ by a moderate number at most.
_OF_OFFSETS = _COPIES | names("add concatenate max reduce_max select_n slice sub")


class Traits(NamedTuple):
    """What kind of array a value is.

    Attributes:
        is_activation: Whether a matmul's result has gone into it. Only these are worth skipping.
        features: Its dimensions that come from a weight. The others are its rows.
        is_scores: Whether it has a number for each pair of rows, as attention's scores do.
        may_be_huge: Whether a huge constant has gone into it, since the last matmul.
    """

    is_activation: bool = False
    features: frozenset[int] = frozenset()
    is_scores: bool = False
    may_be_huge: bool = False

    def join(self, other: Traits) -> Traits:
        return Traits._make(map(operator.or_, self, other))


class ZerosSite(Protocol):
    """What can be told of a graph before any mask is read."""

    def traits(self, value: Value) -> Traits: ...

    def row_dims(self, value: Value) -> list[int]: ...

    def signature(self, node: Node) -> Signature | None: ...


class Known(NamedTuple):
    """An array that has a length of 1 along each dimension where the value does not vary.

    Attributes:
        arguments: The indices of the arguments that it comes from.
        smooth: Those of them by which it has a derivative.
    """

    array: Array
    arguments: frozenset[int] = frozenset()
    smooth: frozenset[int] = frozenset()


class Reliance(NamedTuple):
    """Some float arguments give zeros that count as a mask, so they must not be differentiated."""

    arguments: frozenset[int]
    has_zeros: Array


def remembered(method: Callable[[K, Value], T | None]) -> Callable[[K, Value], T | None]:
    """Compute each answer once, and give up on a chain that is too long for Python's stack."""

    @functools.wraps(method)
    def remembering(self: K, value: Value) -> T | None:
        key = method, value
        if key not in self.answers:
            if self.depth == _LONGEST_CHAIN:
                self.times_given_up += 1
                return None
            self.depth += 1
            times_given_up = self.times_given_up
            self.answers[key] = method(self, value)
            self.depth -= 1
            if self.times_given_up > times_given_up:
                self.unsure.append(key)
        return self.answers[key]  # type: ignore[return-value]

    return remembering


class Knowledge:
    """Answers questions about the values of one site.

    Args:
        site: The site.
        inputs: Those of its graph.
        of_input: What is known of the input of some index.
        float_masks: The float arguments whose zeros may count as a mask.
        reliances: Each time that one does, that is added here.
    """

    def __init__(
        self,
        site: ZerosSite,
        inputs: Sequence[Value],
        of_input: Callable[[int], Known | None],
        float_masks: frozenset[int],
        reliances: list[Reliance],
    ) -> None:
        self.site, self._of_input = site, of_input
        self._float_masks, self._reliances = float_masks, reliances
        self._inputs = {value: i for i, value in enumerate(inputs)}
        self._visible: dict[tuple[Value, tuple[int, ...]], Mask | None] = {}
        self.answers: dict[object, object] = {}
        self.depth = 0
        self.times_given_up = 0
        # The keys of the answers that could be better, if they were asked for from nearer by.
        self.unsure: list[object] = []

    def inside(
        self, node: Node, site: ZerosSite, inputs: Sequence[Value], changing: Container[int]
    ) -> Knowledge:
        """That of a construct's body, which knows nothing of the operands that its steps change."""
        # They are computed now, as the body may be analysed in a trace of its own.
        known = [None if i in changing else self.known(v) for i, v in enumerate(node.inputs)]
        return Knowledge(site, inputs, known.__getitem__, self._float_masks, self._reliances)

    def afresh(self) -> Knowledge:
        """The same, for use in another trace."""
        return Knowledge(self.site, [*self._inputs], self._of_input, self._float_masks, [])

    @remembered
    def known(self, value: Value) -> Known | None:
        node = value.producer
        if self.site.traits(value).is_activation or not is_numeric(value):
            return None
        if value in self._inputs:
            return self._of_input(self._inputs[value])
        if node is None:
            # A float from an outer transformation may be what that one differentiates.
            is_traced = isinstance(value.constant, jax.core.Tracer) and has_inexact_dtype(
                value.type
            )
            return None if is_traced else Known(jnp.asarray(value.constant, value.type.dtype))
        if node.op.kind not in (None, "other") or node.op.primitive.name in DRAWS:
            return None
        operands = [*map(self.known, node.inputs)]
        return self._applied(node, value, operands)

    @remembered
    def offset(self, value: Value) -> Known | None:
        """None if it cannot be told how far below the others some scores are."""
        known, node, traits = self.known(value), value.producer, self.site.traits(value)
        if known is not None:
            return known
        zero = Known(jnp.zeros((1,) * value.type.ndim, value.type.dtype))
        if node is None or node.op.primitive.name == "dot_general":
            return None if traits.may_be_huge else zero
        inputs = node.inputs
        if (traits.is_scores or traits.may_be_huge) and self._passes_offsets(node):
            return self._applied(node, value, [*map(self.offset, inputs)])
        # Any other function of moderate numbers is taken to give moderate numbers.
        is_masked = traits.is_scores and any(map(self._has_offset, inputs))
        return None if traits.may_be_huge or is_masked else zero

    def _passes_offsets(self, node: Node) -> bool:
        """Whether an operation can be applied to the offsets of its operands that are not known."""
        name = node.op.primitive.name
        unknown = [i for i, value in enumerate(node.inputs) if self.known(value) is None]
        if not all(has_inexact_dtype(node.inputs[i].type) for i in unknown):
            return False
        if name in ("div", "mul"):
            return len(unknown) == 1 and unknown[0] in linearity.FACTORS[name]
        return name in _OF_OFFSETS

    def _has_offset(self, value: Value) -> bool:
        if not self.site.traits(value).is_scores or not has_inexact_dtype(value.type):
            return False
        offset = self.offset(value)
        return offset is None or offset.array.size > 1

    def visible(self, scores: Value, axes: tuple[int, ...]) -> Mask | None:
        """The scores that may have any weight in a softmax along some axes."""
        if (scores, axes) not in self._visible:
            self._visible[scores, axes] = self._not_hidden(scores, axes)
        return self._visible[scores, axes]

    def _not_hidden(self, scores: Value, axes: tuple[int, ...]) -> Mask | None:
        is_float = jnp.issubdtype(scores.type.dtype, jnp.floating)
        offset = self.offset(scores) if is_float and self.site.traits(scores).is_scores else None
        if offset is None or all(offset.array.shape[axis] == 1 for axis in axes):
            return None
        array = trees.widened(offset.array)
        # A row that sees no key has equal offsets, so it averages all the values.
        is_hidden = array < array.max(axes, keepdims=True) - _HIDDEN_BY
        return Mask.of(~is_hidden, offset.arguments).within(self.site.row_dims(scores))

    @remembered
    def support(self, value: Value) -> Mask | None:
        """None if the value may be other than zero anywhere."""
        known, node = self.known(value), value.producer
        if known is not None:
            return self._nonzero(known)
        if node is None:
            return None
        name, inputs = node.op.primitive.name, node.inputs
        if name == "exp":
            return self._of_softmax(inputs[0])
        if name in ("and", "mul"):
            return self.of_product(*(self.along_rows(v, value) for v in inputs))
        if name == "select_n" and len(inputs) == 3:
            first = self._of_case(node, 1)
            return first and either(first, self._of_case(node, 2))
        if name in ("convert_element_type", "div", "neg", "stop_gradient"):
            return self.along_rows(inputs[0], value)
        return (
            self.of_view(node, value) if name in VIEWS | {"slice"} else self.of_other(node, value)
        )

    def _of_case(self, select: Node, case: int) -> Mask | None:
        """Where a `where` takes one of its operands, and that is not zero."""
        support = self.along_rows(select.inputs[case], select.outputs[0])
        return self.of_product(self.chosen(select, case), support)

    def of_product(self, first: Mask | None, second: Mask | None) -> Mask | None:
        return both(first, second)

    def of_other(self, node: Node, value: Value) -> Mask | None:
        """The support of the result of an operation that has no rule here."""
        return None

    def of_view(self, node: Node, value: Value) -> Mask | None:
        mask = self.support(node.inputs[0])
        signature = self.site.signature(node) if mask else None
        if mask is None or signature is None:
            return None
        if node.op.primitive.name == "slice":
            (array,) = on_compact(signature, [mask.along(range(value.type.ndim))])
            return Mask.of(array, mask.arguments)
        return mask.renamed(moved_dims(signature, 0, 1))

    def along_rows(self, value: Value, like: Value) -> Mask | None:
        """The support of a value, unless it varies along the features of one that it meets.

        Such a value is a norm's scale or a label's one-hot code, and hides no whole row.
        """
        known = self.known(value)
        if known is None:
            return self.support(value)
        if not self._varies_by_row(known, like):
            return None
        # A float that is the same for each example is a learned gate, even if it is zero.
        first_rows = self.site.row_dims(like)[:1]
        is_shared = not known.array.ndim or all(known.array.shape[dim] == 1 for dim in first_rows)
        return None if known.smooth and is_shared else self.support(value)

    def _varies_by_row(self, known: Known, like: Value) -> bool:
        varying = {dim for dim, length in enumerate(known.array.shape) if length != 1}
        return varying.isdisjoint(self.site.traits(like).features)

    def chosen(self, select: Node, case: int) -> Mask | None:
        """Where a `where` takes the operand with this index, if that is known."""
        which = self.known(select.inputs[0])
        if which is None or which.array.dtype != jnp.bool:
            return None
        if not self._varies_by_row(which, select.outputs[0]):
            return None
        return Mask.of(which.array if case == 2 else ~which.array, which.arguments)

    def _nonzero(self, known: Known) -> Mask | None:
        if not known.smooth <= self._float_masks:
            return None
        is_nonzero = known.array.astype(jnp.bool)
        if known.smooth:
            self._reliances.append(Reliance(known.smooth, ~is_nonzero.all()))
        return Mask.of(is_nonzero, known.arguments)

    def _of_softmax(self, exponent: Value) -> Mask | None:
        """The support of `exp(scores - maximum)`."""
        node = exponent.producer
        if node is None or node.op.primitive.name != "sub":
            return None
        scores, shift = node.inputs
        maximum, dims = self._maximum_behind(shift)
        if maximum is None or maximum.inputs[0] is not scores:
            return None
        axes = tuple(maximum.op.params["axes"])
        kept = [dim for dim in range(scores.type.ndim) if dim not in axes]
        is_aligned = all(kept[old] == new for new, old in dims.items())
        return self.visible(scores, axes) if is_aligned else None

    def _maximum_behind(self, shift: Value) -> tuple[Node | None, dict[int, int]]:
        """A `reduce_max` that a shift is at least as large as, and where its dimensions went."""
        dims = {dim: dim for dim, length in enumerate(shift.type.shape) if length != 1}
        node = shift.producer
        while node is not None and node.op.primitive.name != "reduce_max":
            signature, name = self.site.signature(node), node.op.primitive.name
            followed = [i for i, v in enumerate(node.inputs) if self.site.traits(v).is_scores]
            if signature is None or name not in VIEWS | {"max", "stop_gradient"} or not followed:
                return None, {}
            moved = moved_dims(signature, len(node.inputs), followed[0])
            if name == "reshape" and not moved.keys() >= set(dims.values()):
                return None, {}
            dims = {new: moved[old] for new, old in dims.items() if old in moved}
            node = node.inputs[followed[0]].producer
        return node, dims

    def _applied(self, node: Node, result: Value, operands: Sequence[Known | None]) -> Known | None:
        """An operation's result on these operands, if they are all known."""
        present = [x for x in operands if x is not None]
        signature = self.site.signature(node) if len(present) == len(operands) else None
        if signature is None:
            return None
        name = node.op.primitive.name
        arguments = frozenset().union(*(x.arguments for x in present))
        smooth = frozenset().union(*(x.smooth for x in present))
        if not has_inexact_dtype(result.type) or name == "stop_gradient":
            smooth = frozenset()
        # A float that is added to another array is a learned correction, and no mask.
        is_sum = name in ("add", "sub") and all(x.array.size > 1 for x in present)
        if smooth and is_sum:
            smooth |= {_NO_MASK}
        arrays = on_compact(signature, [x.array for x in present])
        return Known(arrays[node.outputs.index(result)], arguments, smooth)


def is_numeric(value: Value) -> bool:
    dtype = getattr(value.type, "dtype", None)
    is_number = dtype is not None and (dtype == jnp.bool or jnp.issubdtype(dtype, jnp.number))
    return is_number and value.type.size != 0
