"""Tracing a transformed body to a new jaxpr, through which state and boxes pass."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend.core import Jaxpr, Literal, Var

from jaxform._compat import jaxprs, values

from ..model import forms
from ..model.box import Operand
from ..model.forms import Form
from ..model.frame import Frame
from ..model.program import Body

T = TypeVar("T")

# Runs a body in a new trace. A construct can put its own steps before and after.
Runner = Callable[..., Sequence[Operand]]


@dataclasses.dataclass(frozen=True)
class Record:
    """A traced body.

    The jaxpr takes `consts`, the ambient values and the leaves of the arguments. It returns the
    leaves of the state, then those of the results.
    """

    jaxpr: jaxprs.Jaxpr
    consts: Sequence[Array]
    reads: Sequence[bool]  # For each ambient value.
    writes: Sequence[bool]  # For each leaf of `state`.
    state: Form
    results: tuple[Form, ...]

    @property
    def first_argument(self) -> int:
        return len(self.consts) + len(self.reads)

    def ambient_inputs(self, chosen: Sequence[bool]) -> list[int]:
        return select(range(len(self.consts), self.first_argument), chosen)

    def outputs(self, chosen: Sequence[bool]) -> list[int]:
        """The indices of the chosen leaves of the state, and of all the results."""
        count = self.state.size
        return [*select(range(count), chosen), *range(count, count + forms.size(self.results))]

    def unpack(self, frame: Frame, chosen: Sequence[bool], flat: Sequence[Any]) -> list[Operand]:
        """Given the values of `outputs(chosen)`, update the state and return the results."""
        remaining = iter(flat)
        old, _ = frame.state.flatten()
        frame.state.load(
            self.state, [next(remaining) if c else old[i] for i, c in enumerate(chosen)]
        )
        return forms.rebuild(self.results, remaining)


def select(items: Sequence[T], chosen: Sequence[bool]) -> list[T]:
    return [item for item, keep in zip(items, chosen, strict=True) if keep]


def memoised(
    body: Body, key: Hashable, build: Callable[[Frame], T], lasts: Callable[[T], bool]
) -> T:
    """Build something from a body once for each key and each place that its rules tell apart.

    `build` gets a frame that notes what they observe. `lasts` says whether a result may be
    kept after this call.
    """
    frame = body._frame
    key = (
        key,
        frame.blueprint.key,
        (body.role, body.operands, body.results, body.carries),
        (frame.sealed, frame.claimed, frame.eager, frame.state.exists or frame.state.value),
        jaxprs.trace_context(),
    )

    def seen(observed: tuple[str, ...]) -> Hashable:
        return key, observed, *map(frame.observation, observed)

    stores = [store for store in (frame.memo, frame.blueprint.store) if store is not None]
    for store in stores:
        for observed in store.get(body.jaxpr, key) or ():
            if (result := store.get(body.jaxpr, seen(observed))) is not None:
                frame.observed.update(observed)
                return result
    noted: set[str] = set()
    result = build(frame.but(observed=noted))
    frame.observed.update(noted)
    observed = tuple(sorted(noted))
    for store in stores if lasts(result) else stores[:1]:
        store.put(body.jaxpr, key, {observed, *(store.get(body.jaxpr, key) or ())})
        store.put(body.jaxpr, seen(observed), result)
    return result


def has_no_tracers(consts: Sequence[Array]) -> bool:
    return not any(isinstance(x, values.Tracer) for x in consts)


def record(
    body: Body,
    args: tuple[Form, ...],
    run: Runner | None = None,
    tag: Hashable = None,
    *,
    remember: bool = True,
) -> Record:
    """Trace a body on arguments of these forms, and the current state.

    `run(body, *args)` takes the place of `body(*args)`, and `tag` must tell it from others.
    """
    ambient, state_form = body._frame.ambient()
    ambient_types = tuple(map(values.type_of, ambient))

    def build(frame: Frame) -> Record:
        returned: list[Any] = []

        def flat(*leaves: Array) -> list[Any]:
            inner = frame.with_ambient(leaves[: len(ambient)], state_form)
            inputs = forms.rebuild(args, leaves[len(ambient) :])
            entered = body._under(inner)
            results = run(entered, *inputs) if run else frame.interpreter.evaluate(entered, inputs)
            state, form = inner.state.flatten()
            returned.extend((form, tuple(map(Form.of, results))))
            return [*state, *jax.tree.leaves(list(results))]

        types = [*ambient_types, *(type_ for form in args for type_ in form.types)]
        with body._frame.site.restored():
            jaxpr, consts = jaxprs.trace(flat, types, jaxprs.debug_info(body.jaxpr))
        return _analyse(jaxpr, consts, len(ambient), state_form, *returned)

    if not remember:
        return build(body._frame)
    key = (tag, args, state_form, ambient_types)
    return memoised(body, key, build, lambda record: has_no_tracers(record.consts))


def _analyse(
    jaxpr: Jaxpr,
    consts: list[Array],
    count: int,
    before: Form,
    after: Form,
    results: tuple[Form, ...],
) -> Record:
    """Find which ambient values a jaxpr really uses, and which leaves of the state it changes."""
    parts = jaxprs.parts(jaxpr)
    ambient = parts.inputs[len(consts) : len(consts) + count]
    writes = [True] * after.size
    if before.tree == after.tree:
        old = ambient[count - before.size :]
        writes = [a is not b for a, b in zip(old, parts.outputs, strict=False)]
    reads: list[bool] = []
    if ambient:
        atoms = [*select(parts.outputs[: after.size], writes), *parts.outputs[after.size :]]
        atoms += [v for eqn in parts.eqns for v in eqn.invars]
        used = {v for v in atoms if type(v) is not Literal}
        reads = [v in used for v in ambient]
    return Record(jaxpr, consts, reads, writes, after, results)


class Traced:
    """A transformed body, ready to be bound. `Body.trace` makes it.

    Attributes:
        jaxpr: The new code, with extra leading inputs and outputs, and one for each leaf of a box.
        operands: The arrays to apply it to.
    """

    def __init__(
        self, body: Body, args: Sequence[Operand], in_forms: tuple[Form, ...], record: Record
    ):
        self._body, self._in_forms, self._record = body, in_forms, record
        ambient, _ = body._frame.ambient()
        leaves = jax.tree.leaves(list(args))
        self.operands = [*record.consts, *select(ambient, record.reads), *leaves]
        inputs = [
            *range(len(record.consts)),
            *record.ambient_inputs(record.reads),
            *range(record.first_argument, record.first_argument + len(leaves)),
        ]
        plain = jaxprs.rewire(record.jaxpr, inputs, record.outputs(record.writes))
        self.jaxpr = jaxprs.same_class(body.jaxpr, plain)

    @property
    def result_forms(self) -> Sequence[Form]:
        return self._record.results

    def results(self, outputs: Sequence[Any]) -> list[Any]:
        """Turn the values of the jaxpr's outputs into the operation's results, and its state."""
        return self._record.unpack(self._body._frame, self._record.writes, outputs)

    def per_operand(self, settings: Sequence[T], default: T) -> tuple[T, ...]:
        """Extend a parameter that has an entry for each original input to `operands`."""
        extra = len(self.operands) - forms.size(self._in_forms)
        return _spread(extra, self._in_forms, self._body.inputs, settings, default)

    def per_result(self, settings: Sequence[T], default: T) -> tuple[T, ...]:
        """Extend a parameter that has an entry for each original output to the new outputs."""
        record = self._record
        return _spread(sum(record.writes), record.results, self._body.outputs, settings, default)


def _spread(
    extra: int,
    present: Sequence[Form],
    atoms: Sequence[Var | Literal],
    settings: Sequence[T],
    default: T,
) -> tuple[T, ...]:
    """A leaf of a box inherits the setting of its array if it has that array's shape."""
    return (default,) * extra + tuple(
        setting if form.is_plain or type_.shape == atom.aval.shape else default
        for form, atom, setting in zip(present, atoms, settings, strict=True)
        for type_ in form.types
    )


def trace(body: Body, args: Sequence[Any]) -> Traced:
    in_forms = forms.forms_of(args, [v.aval for v in body.inputs])
    return Traced(body, args, in_forms, record(body, in_forms))


def run_unboxed(body: Body, *args: Operand) -> list[Operand]:
    """Run a body whose results must be arrays of the types that it declares."""
    holder = body._holder._but(frame=body._frame)
    is_asked = body.role == "test" or holder._claimed  # By the loop, or by a rule for the call.
    results = (holder._materialized if is_asked else holder.unbox)(*body(*args))
    return [values.coerce(x, v.aval) for x, v in zip(results, body.outputs, strict=True)]
