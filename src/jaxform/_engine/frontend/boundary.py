"""The edge of a transformed function: pytrees outside, flat arrays inside."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxform._compat import values
from jaxform._compat.values import PyTree

from ..model.box import Box, is_box
from ..run.splitting import split
from . import frameworks, nnx


@dataclasses.dataclass(frozen=True)
class _Float:
    """Marks a Python float that is itself an argument."""

    value: float


class UserCall(contextlib.ExitStack):
    """One call of a user's function, as a function from arrays to arrays.

    It is a context manager, which must enclose the call and `finish`.

    Attributes:
        inputs: The arrays and boxes among the arguments, and in `fn` if it is a pytree.
    """

    def __init__(
        self,
        fn: Callable[..., PyTree],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        floats: bool,
        boxes: bool,
        abstract: bool = False,
    ) -> None:
        super().__init__()

        def mark(x: object) -> Any:
            return _Float(x) if floats and type(x) is float else x

        def is_traced(x: object) -> bool:
            return (
                values.is_array(x)
                or isinstance(x, _Float | Box)
                or (abstract and isinstance(x, jax.ShapeDtypeStruct))
            )

        self._fn, self._keywords, self._count = fn, list(kwargs), len(args)
        self._is_leaf = is_box if boxes else None
        # Keywords are flattened as a list, which unlike a dict keeps their order.
        trees = [nnx.as_pytree(fn), *map(mark, args), *map(mark, kwargs.values())]
        self._graphs = nnx.graphs_in(trees, self, is_call=not abstract)
        self._given = self._graphs.pure
        inputs, self._arguments = split(self._given, is_traced, self._is_leaf)
        self.inputs: list[Any] = [x.value if isinstance(x, _Float) else x for x in inputs]

    @property
    def name(self) -> str:
        return getattr(self._fn, "__name__", type(self._fn).__name__)

    def paths(self) -> list[str]:
        """A name for each input, such as `model.layers[2].weight`."""
        names = ["self", *_parameter_names(self._fn, self._count), *self._keywords]
        leaves = jax.tree.leaves_with_path(self._given, is_leaf=self._is_leaf)
        return [self._graphs.name(leaves[i][0], names) for i in self._arguments.positions]

    def __call__(self, *inputs: Any) -> list[Any]:
        """Run the function, and return the arrays in its results and its updates to modules."""

        def run(trees: list[Any]) -> Any:
            fn, *rest = trees
            keywords = dict(zip(self._keywords, rest[self._count :], strict=True))
            with frameworks.explained():
                return fn(*rest[: self._count], **keywords)

        returned = self._graphs.run(run, self._arguments.combine(inputs))
        outputs, self._results = split(returned)
        for leaf in self._results.static:
            _refuse_hidden_tracers(leaf)
        return outputs

    def results_only(self, outputs: Sequence[Any]) -> PyTree:
        """Like `finish`, but it updates no module, so it can be called at any time."""
        return self._graphs.results_only(self._results.combine(outputs))

    def finish(self, outputs: Sequence[Any]) -> PyTree:
        """Build the results from the values of what `__call__` returned."""
        return self._graphs.finish(self._results.combine(outputs))


def _parameter_names(fn: Callable[..., PyTree], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return [*names[:count], *(f"{rest}[{i}]" for i in range(count - len(names)))]


def _refuse_hidden_tracers(leaf: object) -> None:
    """A result that is not a pytree passes through as it is, so it cannot carry arrays out."""
    if isinstance(leaf, type) or not hasattr(leaf, "__dict__"):
        return
    for name, value in vars(leaf).items():
        if any(map(values.is_of_current_trace, jax.tree.leaves(value))):
            raise TypeError(
                f"The function returned a {type(leaf).__name__}, which holds a traced array in "
                f".{name} but is not a pytree. Register it with jax.tree_util.register_dataclass, "
                "or return the array itself."
            )
