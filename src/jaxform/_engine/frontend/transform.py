"""The base class of transforms."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Concatenate, ParamSpec, TypeVar, dataclass_transform

import numpy as np

from jaxform._compat import values, version
from jaxform._compat.values import PyTree

from ..model.box import Box, materialize
from ..model.cache import OWN_STORE
from ..model.frame import Frame
from ..model.frozen import Frozen, make_dataclass
from ..model.program import Body, Op
from ..model.rules import RuleTable
from ..model.state import StateCell, as_arrays
from ..run import interpreter
from . import front_ends, wrapping
from .boundary import UserCall
from .depth import headroom

P = ParamSpec("P")
R = TypeVar("R")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Transform(Frozen):
    """A transformation of JAX functions, defined by the methods marked with `rule`.

    A subclass is a frozen dataclass, whose fields may be arrays. An instance turns a function
    into one in which each operation that a rule matches, however deeply it is nested, is
    replaced by what the rule returns.

    Example:
        >>> import jaxform as jf
        >>> from jax import lax
        >>> class Swap(jf.Transform):
        ...     @jf.rule(lax.add_p)
        ...     def add(self, op, x, y):
        ...         return x * y
        >>> float(Swap()(lambda a, b: a + b)(1.0, 5.0))
        5.0
    """

    traces_floats: ClassVar[bool] = True
    """Whether a Python float that is itself an argument becomes an array."""

    accepts_boxes: ClassVar[bool] = True
    """Whether a `Box` among the arguments stands for an array. If not, it is just a pytree."""

    _rules: ClassVar[RuleTable]

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        cls._rules = RuleTable(cls, evaluates=cls.evaluate is not Transform.evaluate)
        if hidden := sorted(cls._rules.methods & _API):
            raise TypeError(f"The rule {cls.__name__}.{hidden[0]} hides a method of Transform.")
        make_dataclass(cls, eq=True)

    def __call__(self, fn: Callable[P, R]) -> Callable[P, R]:
        """Transform `fn` in the staged style: each call traces it, then interprets the jaxpr."""
        return wrapping.wrap(fn, self, _Application())

    def eager(self, fn: Callable[P, R]) -> Callable[P, R]:
        """Transform `fn` in the final style: operations are intercepted while Python runs.

        `if x > 0`, `print` and `pdb` see real values, wherever they would without the transform.
        """
        return wrapping.wrap(fn, self, _Application(eager=True))

    def with_state(
        self, fn: Callable[P, R], *, eager: bool = False
    ) -> Callable[Concatenate[Any, P], tuple[R, Any]]:
        """Transform `fn`, threading `op.state` through it in execution order.

        Args:
            fn: The function to transform.
            eager: Use the final style, as `Transform.eager` does.

        Returns:
            A function `(state, *args, **kwargs) -> (result, final_state)`.
        """
        if not isinstance(eager, bool | np.bool_):
            raise TypeError(f"eager must be True or False, not {eager!r}.")
        return wrapping.wrap(fn, self, _Application(eager, stateful=True), takes_state=True)

    def merge_shards(self, before: Any, after: Any, axes: tuple[Any, ...]) -> PyTree:
        """Combine the states that the shards of a `shard_map` end with.

        It runs inside the `shard_map`, and must return the same value on every shard: for a
        counter, `before + jax.lax.psum(after - before, axes)`. Without it, a rule that changes
        the state there raises `UnsupportedError`.
        """
        raise NotImplementedError

    def unbox_operand(self, op: Op, box: Box) -> Any:
        """The array to use where `op` cannot take a box. Raise here to forbid materialising.

        Unless a transform with a rule for `any_primitive` overrides this, a construct that cannot
        take one of its boxes raises `UnsupportedError`.
        """
        return materialize(box)

    def unbox_result(self, box: Box) -> Any:
        """What the transformed function returns for a box. Return `box` to hand it over."""
        return materialize(box)

    def evaluate(self, body: Body, *args: Any) -> Sequence[Any]:
        """Run the function, or one body nested in it, and return its outputs.

        Override this to look at all of `body.ops` before deciding about any, then pass the
        decisions to `body.run`. The eager front end has no jaxpr for the function itself, so
        it cannot apply a transform that does.
        """
        return body.run(*args)

    @property
    def _merges_shards(self) -> bool:
        return type(self).merge_shards is not Transform.merge_shards

    @property
    def _guards_boxes(self) -> bool:
        """Whether a construct must refuse a box that it cannot take."""
        is_default = type(self).unbox_operand is Transform.unbox_operand
        return self._rules.fallback is not None and is_default

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != OWN_STORE}


_API = {name for name in vars(Transform) if not name.startswith("_")}
Transform._rules = RuleTable(Transform, evaluates=False)
make_dataclass(Transform, eq=True)


@dataclasses.dataclass(frozen=True)
class _Application:
    """One way to apply a transform, called as `(transform, fn, *args, **kwargs)`."""

    eager: bool = False
    stateful: bool = False

    def __call__(self, transform: Transform, fn: Any, /, *args: PyTree, **kwargs: PyTree) -> Any:
        version.warn_if_unsupported()
        state = StateCell()
        if self.stateful:
            if not args:
                raise TypeError("A function from with_state takes the initial state first.")
            state, args = StateCell(as_arrays(args[0])), args[1:]
        frame = Frame.start(interpreter, transform, state, eager=self.eager)
        floats, boxes = transform.traces_floats, transform.accepts_boxes
        with headroom(), UserCall(fn, args, kwargs, floats=floats, boxes=boxes) as call:
            outputs = (front_ends.eager if self.eager else front_ends.staged)(frame, call)
            for name in sorted(transform._rules.by_name.keys() - frame.matched):
                warnings.warn(
                    f"{type(transform).__name__} has a rule for named({name!r}), but {call.name} "
                    "makes no jitted or custom-derivative call by that name. This JAX release "
                    "may inline it: jaxform.walk lists the calls, each with its op.name.",
                    stacklevel=3,
                )
            unbox = transform.unbox_result
            outputs = [unbox(x) if isinstance(x, Box) else values.as_array(x) for x in outputs]
            result = call.finish(outputs)
        return (result, as_arrays(state.value)) if self.stateful else result
