"""Calling any Optax optimiser, with the parameters and the extra arguments that it expects."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import PyTreeDef

from jaxform import Body
from jaxform._analysis.primitives import IDENTITIES
from jaxform._common import extras, promotion
from jaxform._common.functions import values_of
from jaxform._common.trees import PyTree, is_key

from .parameters import ModelLayout

optax = extras.require("optax", "train")

# From trained arrays to the whole batch's loss and gradients.
Objective = Callable[[list[Array]], tuple[Array, list[Array]]]
# The keywords that Optax's optimisers take. Some refuse all but their own.
_REQUESTS = ("value", "grad", "value_fn"), ("grad_fn",), ("value", "obj_fn"), ("value",), ()
_MISMATCH_ERRORS = TypeError, ValueError, AttributeError, KeyError
_COPYING = IDENTITIES | {"convert_element_type"}
T = TypeVar("T")


class Optimizer(Protocol):
    def init(self, params: PyTree, /) -> PyTree: ...

    def update(self, grads: PyTree, state: PyTree, params: PyTree, /) -> tuple[PyTree, PyTree]: ...


class Mastered(NamedTuple):
    """The optimiser's state beside float32 copies, with None for a parameter that needs none."""

    master: PyTree
    inner: PyTree


class Lookahead(NamedTuple):
    """The model has the fast weights."""

    slow: PyTree
    inner: PyTree


def is_half(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4


def start(optimizer: Optimizer, layout: ModelLayout, trained: list[Array], master: bool) -> PyTree:
    """The optimiser's first state. With `master`, it is a `Mastered`.

    Raises:
        TypeError: If it needs each example's gradient.
    """
    precise = [x.astype(jnp.float32) if master and is_half(x) else x for x in trained]

    def attempt(shape: PyTreeDef) -> PyTree:
        state = optimizer.init(_fast(params := shape.unflatten(precise)))
        if _parts(state, optax.LookaheadState) and not _parts(params, optax.LookaheadParams):
            state = Lookahead(params, state)
        if len(shapes) > 1:  # Some masks are first applied by an update.
            _accepted_call(optimizer, [shape], state, precise)
        pairs = zip(precise, trained, strict=True)
        copies = shape.unflatten([None if copy is x else copy for copy, x in pairs])
        return Mastered(copies, state) if master else state

    shapes = list(dict.fromkeys(layout.shapes_for_optimiser()))
    state = _first(attempt, shapes)
    if _parts(state, optax.contrib.DifferentiallyPrivateAggregateState):
        raise TypeError(
            "DP-SGD needs each example's gradient, and TrainStep gives the whole batch's. Call the "
            "optimiser yourself, on jax.vmap(jax.grad(jaxform.autocast(loss)))."
        )
    return state


def copies(program: Body) -> tuple[tuple[int, int], ...]:
    """The outputs of `start`'s program that equal an input, each with that input's position."""
    graph, pairs = values_of(program), []
    inputs = {value: i for i, value in enumerate(graph.inputs)}
    for position, value in enumerate(graph.outputs):
        while value.producer and value.producer.op.primitive.name in _COPYING:
            value = value.producer.inputs[value.producer.outputs.index(value)]
        if value in inputs:
            pairs.append((position, inputs[value]))
    return tuple(pairs)


def with_master(state: PyTree, fresh: Mastered) -> Mastered:
    """A state that was made without master copies, in the form and dtypes of a `fresh` one."""
    return Mastered(
        fresh.master,
        jax.tree.map(lambda x, like: x if is_key(x) else x.astype(like.dtype), state, fresh.inner),
    )


def for_evaluation(state: PyTree, layout: ModelLayout, trained: list[Array]) -> list[Array]:
    """A schedule-free optimiser takes its gradients at one point, and is evaluated at another."""
    numbered = jax.tree.structure(state).unflatten(range(len(leaves := jax.tree.leaves(state))))
    points, arrays = _master_or_trained(state, trained), dict(layout.copies)
    for part in _parts(numbered, optax.contrib.ScheduleFreeState):
        for i in jax.tree.leaves(part.z):
            if i not in arrays:
                raise TypeError(
                    "evaluate cannot find the schedule-free optimiser's point, because its state "
                    "is not laid out as the parameters are. Leave out optax.flatten."
                )
            one_array = part._replace(b1=leaves[part.b1], z=leaves[i])
            points[arrays[i]] = optax.contrib.schedule_free_eval_params(
                one_array, points[arrays[i]]
            )
    return _like(points, trained) if _parts(state, optax.contrib.ScheduleFreeState) else trained


def advance(
    optimizer: Optimizer,
    layout: ModelLayout,
    state: PyTree,
    trained: list[Array],
    loss_and_grads: tuple[Array, list[Array]],
    objective: Objective,
) -> tuple[list[Array], PyTree]:
    """The new trained arrays and state. `loss_and_grads` is `objective(trained)`."""
    has_master, params = isinstance(state, Mastered), _master_or_trained(state, trained)
    inner = state.inner if has_master else state
    shape, request = _accepted_call(optimizer, layout.shapes_for_optimiser(), inner, params)

    def at(point: list[Array]) -> tuple[Array, list[Array]]:
        return objective(_like(point, trained))

    new, inner = _step(optimizer, shape, request, inner, params, loss_and_grads, at)
    if has_master:
        copies = (x for x, old in zip(new, trained, strict=True) if is_half(old))
        inner = Mastered(jax.tree.structure(state.master).unflatten(copies), inner)
    return _like(new, trained), inner


def _parts(tree: PyTree, kind: type[T]) -> list[T]:
    """The nodes of a type, however deeply optimisers are chained or wrapped."""
    is_part = lambda x: isinstance(x, kind)
    return [*filter(is_part, jax.tree.leaves(tree, is_leaf=is_part))]


def _fast(tree: PyTree) -> PyTree:
    """Only the fast weights of a `LookaheadParams` have gradients and moments."""
    is_pair = lambda x: isinstance(x, optax.LookaheadParams)
    return jax.tree.map(lambda x: x.fast if is_pair(x) else x, tree, is_leaf=is_pair)


def _master_or_trained(state: PyTree, trained: Sequence[Array]) -> list[Array]:
    """The trained arrays, or their master copies where the state has them."""
    if not isinstance(state, Mastered):
        return list(trained)
    masters = iter(jax.tree.leaves(state.master))
    return [_current(next(masters), x) if is_half(x) else x for x in trained]


def _current(master: Array, half: Array) -> Array:
    """Where the user has replaced a parameter, its copy follows."""
    return jnp.where(master.astype(half.dtype) == half, master, half.astype(master.dtype))


def _like(arrays: Sequence[Array], models: Sequence[Array]) -> list[Array]:
    return [x.astype(model.dtype) for x, model in zip(arrays, models, strict=True)]


def _first(attempt: Callable[[PyTree], PyTree], options: Sequence[PyTree]) -> PyTree:
    """The result of the first option that does not raise, or else the first option's error."""
    errors = []
    for option in options:
        try:
            return attempt(option)
        except _MISMATCH_ERRORS as error:
            errors.append(error)
    raise errors[0]


def _accepted_call(
    optimizer: Optimizer, shapes: Iterable[PyTreeDef], state: PyTree, params: list[Array]
) -> tuple[PyTreeDef, Sequence[str]]:
    """The tree and the keywords that an update accepts. They are tried without the real loss."""

    def bowl(point: list[Array]) -> tuple[Array, list[Array]]:
        return jnp.zeros((), jnp.float32), point

    def attempt(option: tuple[PyTreeDef, Sequence[str]]) -> tuple[PyTreeDef, Sequence[str]]:
        jax.eval_shape(lambda: _step(optimizer, *option, state, params, bowl(params), bowl))
        return option

    try:
        return _first(attempt, list(itertools.product(dict.fromkeys(shapes), _REQUESTS)))
    except _MISMATCH_ERRORS as error:
        raise TypeError(
            "The optimiser cannot take a step. TrainStep gives it the whole batch's gradients and "
            "the trained parameters, and value, grad, value_fn, grad_fn or obj_fn if it takes "
            f"them. It said: {error}"
        ) from error


@promotion.standard()  # Adam itself raises a float to an integer's power.
def _step(
    optimizer: Optimizer,
    shape: PyTreeDef,
    request: Sequence[str],
    state: PyTree,
    params: list[Array],
    loss_and_grads: tuple[Array, list[Array]],
    objective: Objective,
) -> tuple[list[Array], PyTree]:
    def at(point: PyTree) -> tuple[Array, PyTree]:
        value, grads = objective(jax.tree.leaves(point))
        return value, shape.unflatten(_like(grads, params))

    tree, value_fn = shape.unflatten(params), _value_fn(at)
    grads = _fast(shape.unflatten(_like(loss_and_grads[1], params)))
    offered = {"value": loss_and_grads[0], "grad": grads, "value_fn": value_fn, "obj_fn": value_fn}
    offered["grad_fn"] = lambda point, _: at(point)[1]
    keywords = {name: offered[name] for name in request}
    if not isinstance(state, Lookahead):
        updates, state = optimizer.update(grads, state, tree, **keywords)
        return jax.tree.leaves(optax.apply_updates(tree, updates)), state
    both = optax.LookaheadParams(tree, state.slow)
    updates, inner = optimizer.update(grads, state.inner, both, **keywords)
    fast, slow = optax.apply_updates(both, updates)
    return jax.tree.leaves(fast), Lookahead(slow, inner)


def _value_fn(at: Callable[[PyTree], tuple[Array, PyTree]]) -> Callable[[PyTree], Array]:
    """The loss of the whole batch, whose derivative is the scaled and reduced one."""

    @jax.custom_jvp
    def value(params: PyTree) -> Array:
        return at(params)[0]

    @value.defjvp
    def _(primals: Sequence[PyTree], tangents: Sequence[PyTree]) -> tuple[Array, Array]:
        loss, grads = at(*primals)
        terms = jax.tree.map(lambda g, t: jnp.sum(g.conj() * t).real, grads, *tangents)
        return loss, jnp.asarray(sum(jax.tree.leaves(terms)), loss.dtype)

    return value
