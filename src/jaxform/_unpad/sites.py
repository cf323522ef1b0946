"""A program as graphs, with what can be told of each value before any mask is read."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxform import Body, Op
from jaxform._analysis import dataflow
from jaxform._analysis.families import EXPONENTIALS
from jaxform._analysis.matmuls import einsum, is_matmul
from jaxform._analysis.primitives import HINTS, VIEWS
from jaxform._analysis.softmax import is_jaxs_softmax
from jaxform._zeros.known import Traits
from jaxform.axes import Signature, calls
from jaxform.graph import Graph, Node, Value

# A constant this large may be a mask's fill, and so may be what comes of it.
_HUGE = 1e4
# A weight is still a weight after these.
_READS = VIEWS | HINTS | {"convert_element_type", "dynamic_slice", "slice", "split", "unstack"}


class BodySite:
    """One body, at one place in the program. It sees through `jit`.

    Attributes:
        traits: Those of each value that is not a constant.
        inner: The site of each scan and checkpoint. No other construct is entered.
    """

    def __init__(self, body: Body, inputs: Sequence[Traits]) -> None:
        self.body = body
        self.graph = Graph(body, through=lambda op: op.kind == "call" or is_jaxs_softmax(op))
        self.inner: dict[Node, BodySite] = {}
        self._traits = dict(zip(self.graph.inputs, inputs, strict=True))
        self._signatures: dict[Node, Signature | None] = {}
        for node in self.graph.nodes:
            results = self._entered(node) if _is_entered(node.op) else self._of_results(node)
            self._traits.update(zip(node.outputs, results, strict=True))

    def traits(self, value: Value) -> Traits:
        if value not in self._traits:
            self._traits[value] = Traits(may_be_huge=_is_huge(value))
        return self._traits[value]

    def row_dims(self, value: Value) -> list[int]:
        features, shape = self.traits(value).features, getattr(value.type, "shape", ())
        return [dim for dim, length in enumerate(shape) if length != 1 and dim not in features]

    def signature(self, node: Node) -> Signature | None:
        """None unless the operation can run on some of its rows alone."""
        if node not in self._signatures:
            signature = calls.of_node(node)
            # A backward rule that is not linear gives a gradient even for a cotangent of zero.
            run = signature.on_pieces if signature else None
            revives_rows = isinstance(run, calls.CustomCallOnPieces) and run.nonlinear
            self._signatures[node] = None if revives_rows else signature
        return self._signatures[node]

    def values(self) -> Iterator[Value]:
        """Each value that it, or a site inside it, takes or computes."""
        yield from self.graph.inputs
        yield from (value for node in self.graph.nodes for value in node.outputs)
        for inner in self.inner.values():
            yield from inner.values()

    def _entered(self, node: Node) -> list[Traits]:
        (body,) = node.op.bodies

        def step(inputs: tuple[Traits, ...]) -> tuple[Traits, ...]:
            site = self.inner[node] = BodySite(body, inputs)
            following = list(inputs)
            for operand, output, _ in dataflow.carries(body):
                following[operand] = inputs[operand].join(site.traits(site.graph.outputs[output]))
            return tuple(following)

        pairs = zip(node.inputs, body.inputs, strict=True)
        first = tuple(_with_rank(self.traits(v), v.type.ndim, var.aval.ndim) for v, var in pairs)
        dataflow.fixed_point(step, first)
        site = self.inner[node]
        outputs = zip(site.graph.outputs, node.outputs, strict=True)
        return [_with_rank(site.traits(v), v.type.ndim, result.type.ndim) for v, result in outputs]

    def _of_results(self, node: Node) -> list[Traits]:
        op, operands = node.op, [*map(self.traits, node.inputs)]
        if op.primitive.name == "dot_general":
            return [self._of_matmul(node)]
        merged = Traits(
            is_activation=_has_matmul(op) or any(x.is_activation for x in operands),
            is_scores=any(x.is_scores for x in operands) and not is_matmul(op),
            may_be_huge=any(x.may_be_huge for x in operands) and not _is_bounded(op),
        )
        if not merged.is_activation:
            return [merged] * len(node.outputs)
        results = range(len(node.inputs), len(node.inputs) + len(node.outputs))
        return [merged._replace(features=self._features(node, array)) for array in results]

    def _features(self, node: Node, array: int) -> frozenset[int]:
        """The dimensions of a result that come from those of the operands' features."""
        signature, op = self.signature(node), node.op
        rank = getattr(op.out_types[array - len(node.inputs)], "ndim", 0)
        if op.primitive.name == "conv_general_dilated":
            return frozenset([op.params["dimension_numbers"].out_spec[1]])
        if signature is None or is_matmul(op):  # Features usually come last.
            return frozenset(range(rank)[-1:])
        labels: set[Hashable] = set()
        features = set()
        for i, value in enumerate(node.inputs):
            for dim in self.traits(value).features:
                labels.update(factor.label for factor in signature.factors(i, dim))
                if signature.labels(i)[dim] is None and value.type.ndim == rank:
                    features.add(dim)  # A slice or a concatenation of features still is features.
        for dim in range(rank):
            if any(factor.label in labels for factor in signature.factors(array, dim)):
                features.add(dim)
        return frozenset(features)

    def _of_matmul(self, node: Node) -> Traits:
        *labels, result = einsum(node.op)
        weight = self._weight_side(node)
        features: set[Hashable] = set()
        for side, value in enumerate(node.inputs):
            dims = range(value.type.ndim) if side == weight else self.traits(value).features
            features.update(labels[side][dim] for dim in dims)
        own_rows = [set(labels[i]) - set(labels[1 - i]) - features for i in (0, 1)]
        return Traits(
            is_activation=True,
            features=frozenset(dim for dim, label in enumerate(result) if label in features),
            is_scores=all(own_rows),
        )

    def _weight_side(self, matmul: Node) -> int | None:
        """Which operand is the weight. A wrong guess only leaves some rows unskipped."""
        if matmul.op.params["dimension_numbers"][1][0]:  # It has batch dimensions.
            return None
        candidates = [i for i in (1, 0) if not self.traits(matmul.inputs[i]).is_activation]

        def likelihood(side: int) -> tuple[bool, int]:
            value = matmul.inputs[side]
            return _is_stored(value), -value.type.ndim

        return max(candidates, key=likelihood, default=None)


def _is_entered(op: Op) -> bool:
    is_scan = op.kind == "loop" and op.bodies[0].trips is not None
    is_checkpoint = op.kind == "checkpoint" and not op.params["differentiated"]
    are_arrays = all(isinstance(t, jax.core.ShapedArray) for t in (*op.in_types, *op.out_types))
    return (is_scan or is_checkpoint) and are_arrays and not op.effects


def _with_rank(traits: Traits, old: int, new: int) -> Traits:
    """The traits of an array that a scan has sliced or stacked."""
    shifted = (dim + new - old for dim in traits.features)
    return traits._replace(features=frozenset(dim for dim in shifted if dim >= 0))


def _has_matmul(op: Op) -> bool:
    return is_matmul(op) or any(_has_matmul(inner) for body in op.bodies for inner in body.ops)


def _is_bounded(op: Op) -> bool:
    """Whether a huge operand makes no huge result, at least in a softmax or a mask."""
    is_boolean = all(getattr(type_, "dtype", None) == jnp.bool for type_ in op.out_types)
    return is_boolean or is_matmul(op) or op.primitive.name in EXPONENTIALS | {"logistic", "tanh"}


def _is_huge(value: Value) -> bool:
    constant = value.constant
    if constant is None or isinstance(constant, jax.core.Tracer):
        return False
    is_float = jnp.issubdtype(value.type.dtype, jnp.floating)
    return is_float and bool(np.any(np.abs(np.asarray(constant, np.float64)) >= _HUGE))


def _is_stored(value: Value) -> bool:
    """Whether it is an argument or a constant, sliced, rearranged or cast at most."""
    while value.producer:
        if value.producer.op.primitive.name not in _READS:
            return False
        value = value.producer.inputs[0]
    return True
