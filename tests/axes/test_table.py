"""The table of signatures, against brute force.

For each primitive and each axis that it says can be cut, running on pieces must give the pieces of
running whole. Each case also states how many such axes it has, so that a rule cannot pass by
saying nothing.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxform as jf
from jaxform import axes
from jaxform._analysis import primitives
from jaxform.axes import counters, table
from jaxform.graph import Graph
from tests.helpers import normal

X, Y, W = normal(0, 4, 6, 3), normal(1, 4, 6, 3), normal(2, 3, 5)
POSITIVE = jnp.abs(X) / 4 + 0.1
BITS = jnp.asarray(np.random.default_rng(0).integers(0, 9, X.shape), jnp.int32)
ROWS, LABELS = np.arange(4), np.array([5, 0, 2, 2])
KEYS = jax.random.split(jax.random.key(0), (4, 3))
SQUARES = X.mT @ X + 3 * jnp.eye(3)
IMAGE, GROUPS = normal(3, 2, 4, 6), np.array([2, 0, 4], np.int32)


def window(fn, *init):
    return lambda x: lax.reduce_window(x, *init, fn, (1, 3, 1), (1, 1, 1), "SAME")


def convolve(groups=1, stride=1):
    return lambda x, w: lax.conv_general_dilated(x, w, [stride], "SAME", feature_group_count=groups)


def ragged(summed, batch, ragged_dim, group_dims):
    numbers = lax.RaggedDotDimensionNumbers((summed, batch), [ragged_dim], group_dims)
    return functools.partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers)


# Each has a function whose last equation is the one to check, its arguments, and how many labels.
CASES = {
    "add": (lax.add, [X, Y], 3),
    "add_broadcasting": (lambda x, y: x + y, [X, Y[:, :1]], 3),
    "select": (lambda c, x: lax.select(c > 4, x, -x), [BITS, X], 3),
    "clamp": (lambda x: lax.clamp(-1.0, x, 1.0), [X], 3),
    "cast": (lambda x: x.astype(jnp.int8), [X], 3),
    "bitcast": (lambda x: lax.bitcast_convert_type(x, jnp.uint8), [X], 3),
    "barrier": (lambda x, w: lax.optimization_barrier((x, w)), [X, W], 5),
    "stop_gradient": (lax.stop_gradient, [X], 3),
    **{
        name: (functools.partial(getattr(lax, name), axis=1), [X], 2)
        for name in sorted(primitives.CUMULATIVE)
    },
    **{
        name: (functools.partial(getattr(lax, name), axes=(1,)), [x], 3)
        for name, x in zip(
            sorted(primitives.REDUCTIONS), [BITS, X, X, BITS, X, X, BITS], strict=True
        )
    },
    "argmax": (lambda x: lax.argmax(x, 1, jnp.int32), [X], 2),
    "argmin": (lambda x: lax.argmin(x, 0, jnp.int32), [X], 2),
    "reduce": (
        lambda x, y: lax.reduce((x, y), (0.0, 0.0), lambda a, b: (a[0] + b[0], a[1] + b[1]), [2]),
        [X, Y],
        2,
    ),
    "top_k": (lambda x: lax.top_k(x, 2), [X], 2),
    "approx_top_k": (lambda x: lax.approx_max_k(x, 2, 1), [X], 2),
    "sort": (lambda x, y: lax.sort((x, y), 1), [X, Y], 2),
    "rev": (lambda x: lax.rev(x, [0, 2]), [X], 1),
    "fft": (lambda x: lax.fft_p.bind(x, fft_type=lax.FftType.RFFT, fft_lengths=(3,)), [X], 2),
    "window_sum": (window(lax.add, 0.0), [X], 2),
    "window_max": (window(lax.max, -np.inf), [X], 2),
    "window_min": (window(lax.min, np.inf), [X], 2),
    "window": (window(lambda a, b: a * b, 1.0), [X], 2),
    "pool_gradient": (lambda x, y: jax.vjp(window(lax.max, -np.inf), x)[1](y), [X, Y], 2),
    "pad": (lambda x: lax.pad(x, 1.0, [(0, 0, 0), (1, -1, 0), (0, 0, 0)]), [X], 2),
    "transpose": (lambda x: x.transpose(2, 0, 1), [X], 3),
    "broadcast": (lambda x: lax.broadcast_in_dim(x, (4, 2, 6, 3), (0, 2, 3)), [X[:, :1]], 4),
    "squeeze": (lambda x: lax.squeeze(x, [1]), [X[:, :1]], 2),
    "merge": (lambda x: x.reshape(24, 3), [X], 3),
    "split_dimension": (lambda x: x.reshape(4, 2, 3, 3), [X], 4),
    "scramble": (lambda x: x.reshape(6, 4, 3), [X], 3),
    "reshape_in_order": (lambda x: lax.reshape(x, (18, 4), (2, 1, 0)), [X], 3),
    "reshape_empty": (lambda x: x.reshape(4, 0), [X[:, :0]], 1),
    "concatenate": (lambda x, y: lax.concatenate([x, y], 1), [X, Y[:, :5]], 2),
    "concatenate_runs": (lambda x, y: lax.concatenate([x, y], 0), [X, Y[:2]], 3),
    "concatenate_empty": (lambda x, y: lax.concatenate([x, y], 1), [X, Y[:, :0]], 3),
    "split": (lambda x: lax.split(x, [2, 4], 1), [X], 3),
    "slice": (lambda x: x[:, 1:5], [X], 2),
    "slice_runs": (lambda x: x[:, 2:6], [X], 3),
    "slice_strided": (lambda x: lax.slice(x, (0, 0, 0), X.shape, (2, 1, 1)), [X], 2),
    "slice_empty": (lambda x: lax.slice_in_dim(x, 5, 5, axis=1), [X], 2),
    "tile": (lambda x: lax.tile(x, (2, 1, 1)), [X], 3),
    "stack": (lambda x, y: lax.stack([x, y], 1), [X, Y], 3),
    "unstack": (lambda x: lax.unstack(x, 2), [X], 2),
    "dynamic_slice": (
        lambda x, i: lax.dynamic_slice(x, (i, i, i), (4, 2, 3)),
        [X, np.uint32(1)],
        2,
    ),
    "update_slice": (
        lambda x, y, i: lax.dynamic_update_slice(x, y, (i, i, i)),
        [X, Y[:, :2], np.uint32(1)],
        2,
    ),
    "matmul": (jnp.dot, [X, W], 4),
    "batched_matmul": (lambda x, y: lax.dot_general(x, y, (([1], [1]), ([0], [0]))), [X, Y], 4),
    "ragged_dot": (lax.ragged_dot, [X[0], normal(4, 3, 3, 5), GROUPS], 2),
    "ragged_sum": (ragged(([0], [0]), ([], []), 0, []), [X[0], Y[1], GROUPS], 2),
    "ragged_batched": (
        ragged(([2], [2]), ([0], [1]), 1, [0]),
        [X, normal(4, 3, 4, 3, 5), np.stack([np.roll(GROUPS, i) for i in range(4)])],
        3,
    ),
    "convolution": (convolve(), [IMAGE, normal(4, 5, 4, 3)], 3),
    "pointwise_convolution": (convolve(), [IMAGE, normal(4, 5, 4, 1)], 4),
    "strided_convolution": (convolve(stride=2), [IMAGE, normal(4, 5, 4, 1)], 3),
    "depthwise_convolution": (convolve(4), [IMAGE, normal(4, 4, 1, 3)], 2),
    "grouped_convolution": (convolve(2), [IMAGE, normal(4, 6, 2, 3)], 2),
    "lookup": (lambda w, i: w[i], [W, BITS % 3], 4),
    "gather_columns": (lambda x, i: x[:, i], [X, LABELS], 3),
    "gather_batched": (jax.vmap(lambda x, i: x[i]), [X, BITS[:, :2, 0] % 6], 3),
    "gather_by_counter": (lambda x, i: x[ROWS, i], [X, LABELS], 2),
    "gather_several": (lambda x, i: x[jnp.arange(4)[:, None], i], [X, BITS[:, :2, 0] % 6], 3),
    "gather_reversed": (lambda x, i: x[ROWS[::-1], i], [X, LABELS], 2),
    "gather_diagonal": (lambda x: x[:, jnp.arange(3), jnp.arange(3)], [SQUARES], 2),
    "set_column": (lambda x, y: x.at[:, 0].set(y), [X, Y[:, 0]], 2),
    "set_by_counter": (lambda x, i, y: x.at[jnp.arange(4), i].set(y), [X, LABELS, Y[:, 0]], 2),
    "add_at": (lambda x, i, y: x.at[:, i].add(y), [X, LABELS, Y[:, :4]], 3),
    "max_at": (lambda x, i, y: x.at[:, i].max(y), [X, LABELS, Y[:, :4]], 2),
    "iota": (lambda: lax.broadcasted_iota(jnp.int32, (4, 6), 1), [], 2),
    "draw": (lambda keys: jax.vmap(lambda k: jax.random.bits(k, (6,)))(keys), [KEYS[:, 0]], 2),
    "split_keys": (jax.vmap(jax.random.split), [KEYS[:, 0]], 1),
    "fold_in": (jax.vmap(jax.random.fold_in), [KEYS[:, 0], ROWS.astype(np.uint32)], 1),
    "key_data": (jax.random.key_data, [KEYS], 2),
    "cholesky": (lambda x: lax.linalg.cholesky_p.bind(x), [SQUARES], 1),
    "solve": (lambda a, b: lax.linalg.triangular_solve(a, b, lower=True), [SQUARES, X], 1),
    "map": (lambda x: lax.map(lambda row: jnp.cumsum(row, 0), x), [X], 1),
    "jit": (jax.jit(lambda x: x / x.sum(1, keepdims=True)), [POSITIVE], 2),
    "custom_jvp": (jax.nn.softplus, [X], 3),
}
COMBINE = {"max": np.maximum, "min": np.minimum, "prod": np.multiply}
COMBINE |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def last_operation(fn, args):
    """The last equation, its signature, and its operands' values."""
    program = jf.stage(fn, *args).pruned()
    *before, op = program.ops
    values = {**program.constants, **dict(zip(program.inputs, args, strict=True))}
    read = lambda atoms: [jnp.asarray(values[v] if not hasattr(v, "val") else v.val) for v in atoms]
    for each in before:
        values.update(zip(each.outputs, each.bind(*read(each.inputs)), strict=True))
    node = Graph(program, through=lambda op: False).nodes[-1]
    counted = ()
    if op.primitive.name.startswith(("gather", "scatter")):
        counted = counters.of_indices(op, counters.of_values(node.inputs))
    return op, axes.signature(op, counted), read(op.inputs)


def alignments(signature):
    """One for each label that is longer than 1."""
    found = {}
    for array, shape in enumerate(signature.shapes):
        for dim in range(len(shape)):
            for factor in signature.factors(array, dim):
                if factor.run.length > 1:
                    location = axes.Location.within(shape, dim, factor.run)
                    found.setdefault(factor.label, signature.align(array, location))
    return found


def plain(x):
    return np.asarray(jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x)


@pytest.mark.parametrize("name", CASES)
def test_running_on_pieces_gives_the_pieces_of_running_whole(name):
    fn, args, count = CASES[name]
    op, signature, operands = last_operation(fn, args)
    found = alignments(signature)
    assert len(found) == count

    def on(selection, alignment):
        pieces = [
            selection.take(x, at) if at else x for x, at in zip(operands, alignment, strict=False)
        ]
        shapes = map(selection.shape, signature.shapes, alignment)
        return signature.on_pieces(pieces, [*shapes][len(operands) :])

    @jax.jit
    def pairs():
        whole, found_pairs = op.bind(*operands), []
        for label, alignment in found.items():
            if label in signature.positional:  # `test_restrict.py` has these.
                continue
            length = next(at.length for at in alignment if at)
            order = np.random.default_rng(0).permutation(length)
            halves = [axes.Indices(jnp.asarray(part)) for part in np.array_split(order, 2)]
            if label in signature.reduced and op.primitive.name != "optimization_barrier":
                found_pairs.append(([on(half, alignment)[0] for half in halves], whole[0]))
                continue
            for half in halves:
                for piece, x, at in zip(
                    on(half, alignment), whole, alignment[len(operands) :], strict=True
                ):
                    found_pairs.append(([piece], half.take(x, at) if at else x))
        return found_pairs

    for parts, wanted in pairs():
        combine = COMBINE.get(op.primitive.name.removeprefix("reduce_"), np.add)
        got = functools.reduce(combine, map(plain, parts))
        if len(parts) > 1 and op.primitive.name == "scatter-add":  # Each part added to the operand.
            got = got - operands[0]
        np.testing.assert_allclose(got, plain(wanted), rtol=1e-5, atol=1e-5, strict=True)


def test_every_rule_has_a_case():
    checked = {
        jf.stage(fn, *args).pruned().ops[-1].primitive.name for fn, args, _ in CASES.values()
    }
    with_rules = {*table._RULES, *table._MIXING, *table._DROPPING, *primitives.WINDOWS}
    of_collectives = table._collective, table._across_devices  # `test_follow.py` has these.
    collectives = {name for name, rule in table._RULES.items() if rule in of_collectives}
    assert with_rules - collectives <= checked


@pytest.mark.parametrize(
    ("rule", "labels"),
    [
        (lambda g: 2 * g, [0, 1]),
        (lambda g: g - g.mean(1, keepdims=True), [0, None]),
        (lambda g: g * jnp.arange(6.0)[:, None], [None, 0]),
        (lambda g: g * np.arange(6.0, dtype="f"), [0, None]),
        (lambda g: g + g.T, [None, None]),
    ],
)
def test_a_custom_derivative_can_be_cut_only_where_its_rule_can(rule, labels):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (rule(g),))
    (op,) = jf.stage(identity, jnp.ones((6, 6))).ops
    assert axes.signature(op).labels(0) == labels


def test_calls_are_equal_only_if_their_rules_are():
    def call(slope):
        fn = jax.custom_jvp(jnp.tanh)
        fn.defjvp(lambda xs, ts: (fn(*xs), slope * ts[0]))
        return axes.signature(jf.stage(fn, X).ops[0])

    assert call(2.0) == call(2.0) != call(3.0)
