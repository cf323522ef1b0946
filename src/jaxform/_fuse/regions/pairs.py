"""Finding where two small arrays broadcast against each other, and whether blocks then pay.

x[:, None] - y                      a seed, with the rows of x and the rows of y
vmap(vmap(f, (0, None)), (None, 0)) the first operation of f that reads both arguments
hidden + bias                       not a seed: the result is no larger than `hidden`
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

from jaxform._analysis.matmuls import contracted_size, is_matmul
from jaxform._analysis.matmuls import size as element_count
from jaxform._analysis.primitives import TRANSCENDENTAL
from jaxform.graph import Graph, Node, Value

from ..terms.model import Matmul, Reduce, Term
from ..terms.named_axes import Axes, Axis, Layout, estimated_size, leaves
from . import seeds
from .lifting import POINTWISE, Lifted
from .seeds import PAIRS, Seed
from .upstream import Upstream

# With fewer pairs than this in each example, a block of rows is too small to repay its loop.
FEWEST = 2**18
# An array with this many elements is run on blocks even if that takes longer, to save its memory.
HUGE = 2**28
# An axis of up to this length holds coordinates or channels, and not points.
MOST_COORDINATES = 8
# Making a pair again costs about as much as reading it from memory if it takes this many steps.
_CHEAP = 8
# A matmul does this many multiplications in the time of one elementwise step.
_MATMUL_SPEEDUP = 16
_QUICK = {"rsqrt", "sqrt"}
COSTLY = "blocks would compute the pairs several times, which is slower than holding this few"


class _Broadcasts(Upstream):
    """Follows the values that are large only because they repeat themselves."""

    def __init__(self, node: Node, repeated: Collection[Value]) -> None:
        super().__init__(node.op.settings)
        self._repeated = repeated

    def is_worth_following(self, value: Value, layout: Layout, depth: int) -> bool:
        return value in self._repeated or super().is_worth_following(value, layout, depth)


def find(graph: Graph) -> Iterator[Seed]:
    distinct: dict[Value, int] = {}  # How many different elements each large broadcast can have.
    activations = _activations(graph)
    for node in graph.nodes:
        elements = element_count(node.outputs[0].type) if node.outputs else 0
        if elements < seeds.LARGE:
            continue
        sizes = [distinct.get(value) or element_count(value.type) for value in node.inputs]
        if seeds.SHRINKAGE * max(sizes, default=0) > elements or _only_scales(node, activations):
            continue
        upstream = _Broadcasts(node, distinct)
        lifted = upstream.lift(node)
        if lifted is None or (node.op.primitive.name == "dot_general" and lifted.over):
            continue
        inputs = [upstream.pull(*pair) for pair in zip(node.inputs, lifted.inputs, strict=True)]
        count = estimated_size({*leaves(*(x.axes for x in lifted.build(*inputs)))})
        rows, columns = sides(inputs, lifted)
        if rows and columns and count >= seeds.LARGE:
            is_notable = min(map(estimated_size, (rows, columns))) >= seeds.LONG
            yield Seed(node, PAIRS, (0,), is_notable, frozenset(distinct))
        elif not upstream.has_repeated_axis:
            varied = leaves(*(x.axes for x in inputs)) if inputs else _longest(lifted)
            distinct.update(dict.fromkeys(node.outputs, estimated_size({*varied})))


def _activations(graph: Graph) -> set[Value]:
    """The large results of layers, and what elementwise operations make of them."""
    found: set[Value] = set()
    for node in graph.nodes:
        if is_matmul(node.op):
            width = contracted_size(node.op)
            is_activation = isinstance(width, int) and width > MOST_COORDINATES
        else:
            is_activation = node.op.primitive.name in POINTWISE and not found.isdisjoint(
                node.inputs
            )
        if is_activation:
            found.update(v for v in node.outputs if element_count(v.type) >= seeds.LARGE)
    return found


def _only_scales(node: Node, activations: set[Value]) -> bool:
    """Whether all its readers combine it with an activation, as a norm's `rsqrt(var) * gain` is."""
    result = node.outputs[0]

    def has_activation(reader: Node) -> bool:
        others = (value for value in reader.inputs if value in activations)
        is_pointwise = reader.op.primitive.name in POINTWISE
        return is_pointwise and any(value.type.shape == result.type.shape for value in others)

    return not result.is_output and all(map(has_activation, result.readers))


def _longest(lifted: Lifted) -> Axes:
    """An iota varies along one of its dimensions."""
    return max(lifted.outputs[0], key=estimated_size)


def sides(inputs: Sequence[Term], lifted: Lifted) -> tuple[Axes, Axes]:
    """The long axes that only one operand has, and those that only others have."""
    long = [a for a in leaves(*lifted.outputs[0]) if estimated_size([a]) > MOST_COORDINATES]
    owned = [a for a in long if sum(x.has([a]) for x in inputs if x.axes) < _arrays(inputs)]
    owned = [axis for axis in owned if any(x.has([axis]) for x in inputs)]
    if not owned:
        return (), ()
    longest = max(owned, key=lambda axis: estimated_size([axis]))
    with_rows = [x for x in inputs if x.has([longest])]
    columns = tuple(axis for axis in owned if not any(x.has([axis]) for x in with_rows))
    with_columns = [x for x in inputs if x.has(columns)]
    return tuple(axis for axis in owned if not any(x.has([axis]) for x in with_columns)), columns


def _arrays(inputs: Sequence[Term]) -> int:
    return sum(bool(x.axes) for x in inputs)


def is_cheap(terms: Iterable[Term], main: Sequence[Axis], *, is_repeated_often: bool) -> bool:
    """Whether making some large arrays again is about as quick as reading them would be.

    Args:
        main: The rows and the columns.
        is_repeated_often: If so, one exponential is already too much.
    """
    steps = 0.0
    for x in terms:
        summed = [axis for axis in leaves(x.over) if axis not in leaves(main)]
        if summed and isinstance(x, Matmul | Reduce):
            steps += estimated_size(summed) / (_MATMUL_SPEEDUP if isinstance(x, Matmul) else 1)
        elif is_repeated_often and x.name in TRANSCENDENTAL - _QUICK:
            steps += _CHEAP
    return steps <= _CHEAP
