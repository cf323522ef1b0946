"""`check_transform`: does a transform mean the same wherever it meets a function?"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxform import Box, Transform, UnsupportedError
from jaxform._common import trees
from jaxform._common.tables import Printable, Table
from jaxform._common.trees import PyTree

from .wrappers import OWN_DERIVATIVE, WITH_DERIVATIVE, WRAPPERS

Function = Callable[..., PyTree]

_REFUSALS = (UnsupportedError, NotImplementedError)


class Case(NamedTuple):
    """One trial. Its `outcome` is "agrees", "disagrees", "fails" or "refuses"."""

    inside: str
    front_end: str
    under: str
    outcome: str
    detail: str


@dataclasses.dataclass(frozen=True, repr=False)
class Check(Printable):
    """What `check_transform` returns."""

    cases: tuple[Case, ...]

    @property
    def failures(self) -> tuple[Case, ...]:
        return tuple(case for case in self.cases if case.outcome in ("disagrees", "fails"))

    def _sections(self) -> Sequence[str | Table]:
        others = [case for case in self.cases if case.outcome != "agrees"]
        summary = f"{len(self.cases) - len(others)} of {len(self.cases)} cases agree."
        details = ["", *(case.detail for case in others)]
        rows = [
            case._replace(detail="the same") if case.detail == previous else case
            for case, previous in zip(others, details, strict=False)
        ]
        table = Table(("inside", "front end", "under", "outcome", "detail"), rows)
        return [summary, table] if others else [summary]


def check_transform(
    transform: Transform | Callable[[Function], Function],
    fn: Function,
    *args: PyTree,
    state: PyTree = None,
    tolerance: float = 1e-4,
) -> Check:
    """Check that a transform agrees with itself, inside each construct and under JAX's own.

    `transform(fn)(*args)` is the reference. `fn` is then put in each construct, transformed by
    each front end, and run as it is and under `jit`, `vmap` and `grad`. Cases that plain JAX
    cannot run are left out. An `UnsupportedError` or a `NotImplementedError`, such as a box may
    raise when it is materialised, is listed but is no failure.

    Args:
        transform: A `Transform`, or any function from functions to functions.
        fn: A function in which the transform's rules apply.
        *args: Its arguments.
        state: The initial state, for a transform that has one. Final states are compared too.
        tolerance: The error allowed, relative to the largest element of each array.

    Raises:
        AssertionError: If a case disagrees or fails. The message lists them, and its `report`
            attribute is the whole report.
    """
    front_ends = _front_ends(transform, state)
    inputs, arguments = trees.partition(args)

    def flat(apply: Callable[[Function], Function], wrapper: Function) -> Function:
        wrapped = apply(functools.partial(_wrapped, wrapper, fn))
        return lambda xs: trees.partition(wrapped(*arguments(xs)))[0]

    def trial(context: Function, fn: Function, has_gradient: bool) -> tuple[str, str]:
        try:
            actual = context(fn, inputs)
            if "gradient" in actual and "gradient" not in expected:
                expected["gradient"] = context(reference, inputs)["gradient"]
            compared = (name for name in actual if has_gradient or name != "gradient")
            differences = (_difference(k, actual[k], expected[k], tolerance) for k in compared)
            detail = next(filter(None, differences), "")
        except Exception as error:
            detail = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            return "refuses" if isinstance(error, _REFUSALS) else "fails", detail
        return "disagrees" if detail else "agrees", detail

    reference = flat(front_ends["staged"], WRAPPERS["nothing"])
    expected = {"value": reference(inputs)}
    cases = []
    for inside, (under, context) in itertools.product(WRAPPERS, _CONTEXTS.items()):
        if not _runs(context, flat(_materialising, WRAPPERS[inside]), inputs):
            continue
        for front_end, apply in front_ends.items():
            verdict = trial(context, flat(apply, WRAPPERS[inside]), inside not in OWN_DERIVATIVE)
            if verdict[0] == "disagrees" and inside in WITH_DERIVATIVE:
                second = trial(context, flat(apply, WITH_DERIVATIVE[inside]), has_gradient=False)
                verdict = second if second[0] == "agrees" else verdict
            cases.append(Case(inside, front_end, under, *verdict))
    if isinstance(transform, Transform) and state is not None:
        cases += _idle_shards(transform, transform.with_state(fn)(state, *args)[1], tolerance)
    plain = flat(_materialising, WRAPPERS["nothing"])
    programs = (jax.make_jaxpr(f)(inputs) for f in (reference, plain))
    if len(set(map(str, programs))) == 1:
        warnings.warn(
            "The transform leaves this function as it is: no rule is checked.", stacklevel=2
        )
    report = Check(tuple(cases))
    if report.failures:
        failure = AssertionError(f"The transform disagrees with itself. {report}")
        failure.report = report  # type: ignore[attr-defined]
        raise failure
    return report


def _idle_shards(transform: Transform, state: PyTree, tolerance: float) -> list[Case]:
    """Shards that change nothing must leave the state as it was. `vmap` stands in for devices."""

    def merge() -> Any:
        return transform.merge_shards(state, state, ("checked",))

    try:
        merged = jax.vmap(merge, axis_name="checked", axis_size=2)()
    except _REFUSALS:
        return []
    first = [x[0] for x in jax.tree.leaves(merged)]
    detail = _difference("state", first, jax.tree.leaves(state), tolerance)
    return [Case("two idle shards", "both", "nothing", "disagrees" if detail else "agrees", detail)]


def _front_ends(transform: Any, state: PyTree) -> dict[str, Callable[[Function], Function]]:
    if not isinstance(transform, Transform):
        if state is not None or isinstance(transform, type) or not callable(transform):
            raise TypeError(f"check_transform needs an instance of a Transform, not {transform!r}.")
        return {"staged": transform}

    def apply(eager: bool, fn: Function) -> Function:
        if state is None:
            return transform.eager(fn) if eager else transform(fn)

        def run(*args: Array) -> Any:
            results, final = transform.with_state(fn, eager=eager)(state, *args)
            return results, jax.lax.stop_gradient(final)

        return run

    names = ("staged", "eager") if type(transform).evaluate is Transform.evaluate else ("staged",)
    return {name: functools.partial(apply, name == "eager") for name in names}


def _materialising(fn: Function) -> Function:
    """`fn` with no transform, given an array of the right type for each box."""

    def blank(x: Array) -> Any:
        if not isinstance(x, Box):
            return x
        dependence = sum(map(jnp.sum, trees.partition(x, trees.is_inexact)[0]))
        return jnp.full(x.type.shape, dependence, x.type.dtype)

    return lambda *args: fn(*jax.tree.map(blank, args, is_leaf=lambda x: isinstance(x, Box)))


def _wrapped(wrapper: Function, fn: Function, *args: PyTree) -> Any:
    inputs, arguments = trees.partition(args)
    returned = []

    def flat(xs: list[Array]) -> list[Any]:
        outputs, results = trees.partition(fn(*arguments(xs)))
        returned.append(results)
        return outputs

    outputs = wrapper(flat, inputs)
    return returned[-1](outputs)


def _vmap(fn: Function, xs: list[Array]) -> dict[str, Any]:
    lanes = jax.vmap(fn, axis_size=2)([jnp.stack([x, x]) for x in xs])
    return {"value": [y[1] for y in lanes]}


def _grad(fn: Function, xs: list[Array]) -> dict[str, Any]:
    floats, combine = trees.partition(xs, trees.is_inexact)

    def loss(floats: list[Any]) -> tuple[Any, Any]:
        ys = fn(combine(floats))
        terms = (jnp.sum(jnp.sin(y.real), dtype=float) for y in ys if trees.is_inexact(y))
        return sum(terms, jnp.zeros(())), ys

    gradient, value = jax.grad(loss, has_aux=True)(floats)
    return {"value": value, "gradient": gradient}


_CONTEXTS: dict[str, Function] = {
    "nothing": lambda fn, xs: {"value": fn(xs)},
    "jit": lambda fn, xs: {"value": jax.jit(fn)(xs)},
    "vmap": _vmap,
    "grad": _grad,
}


def _runs(context: Function, fn: Function, xs: list[Array]) -> bool:
    try:
        jax.eval_shape(functools.partial(context, fn), xs)
    except Exception:
        return False
    return True


def _largest(x: Any) -> float:
    sizes = np.abs(np.asarray(x, complex))
    return sizes[np.isfinite(sizes)].max(initial=0.0)


def _difference(what: str, actual: list[Any], expected: list[Any], tolerance: float) -> str:
    types = [[(x.shape, str(x.dtype)) for x in xs] for xs in (actual, expected)]
    if types[0] != types[1]:
        return f"the {what} has types {types[0]}, not {types[1]}"
    # A gradient that should be zero holds the rounding errors of the others.
    floor = 0.01 * max(map(_largest, expected), default=0.0) if what == "gradient" else 0.0
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        got, want = (np.asarray(jax.random.key_data(x) if trees.is_key(x) else x) for x in pair)
        allowed = 0.0
        if trees.is_inexact(want):
            got, want = got.astype(complex), want.astype(complex)
            allowed = tolerance * max(_largest(want), floor)
        wrong = ~np.isclose(got, want, rtol=0, atol=allowed, equal_nan=True)
        if wrong.any():
            first, second = (np.real_if_close(x[wrong][0]).item() for x in (got, want))
            return f"leaf {index} of the {what} has {first:.6g}, not {second:.6g}"
    return ""
