"""The user's loss function, as a function of arrays."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxform import stage
from jaxform._common import trees
from jaxform._common.trees import PyTree
from jaxform.amp.autocast import Autocast

from .padding.layers import Padding
from .parameters import LeafRole, ModelLayout
from .scaling import ProtectGradients

Function = Callable[..., PyTree]
T = TypeVar("T")


class LossInputs(NamedTuple):
    """The arrays that a loss reads. `arrays` are the model's, and `scale` is the loss scale."""

    arrays: list[Array]
    batch: PyTree
    model_state: PyTree
    key: Array | None
    scale: Array | None

    def scaled(self, loss: Array) -> Array:
        loss = trees.widened(loss)
        return loss if self.scale is None else loss * self.scale.astype(loss.dtype)


class Outputs(NamedTuple):
    """The arrays that a loss gives. `changed` is the model's own state, such as NNX's counters."""

    loss: Array
    aux: PyTree
    changed: list[Array]
    model_state: PyTree


# The outputs for a whole batch, and the trained arrays' scaled gradients if they were asked for.
Outcome = tuple[Outputs, list[Array]]


class UnsuitableError(Exception):
    """One way of sharing out a batch has read the loss's program, and leaves it to the next."""


class ShardingContext:
    """How the loss is adapted to a mesh. This base class, for one device, changes nothing."""

    def run(self, fn: Callable[[LossInputs], T], inputs: LossInputs) -> T:
        return fn(inputs)

    def wrap(self, fn: Function) -> Function:
        """The loss function as autocast is to see it."""
        return fn

    def place_gradients(self, grads: list[Array]) -> list[Array]:
        """Put the trained arrays' gradients where they belong."""
        return grads


@dataclasses.dataclass(frozen=True)
class Loss:
    """Calls the loss function.

    Attributes:
        names: The axis names to bind with a size of one, for a loss that uses collectives.
    """

    fn: Function
    has_aux: bool
    autocast: Autocast
    layout: ModelLayout
    padding: Padding
    context: ShardingContext = dataclasses.field(default_factory=ShardingContext)
    names: tuple[str, ...] = ()

    def __call__(self, inputs: LossInputs, *, cast: bool = True) -> Outputs:
        """Without `cast`, it runs in the dtypes that it was written in."""
        call = functools.partial(self._call, inputs, cast)
        for name in self.names:
            call = functools.partial(_with_axis, name, call)
        return call()

    def of_whole_batch(self, inputs: LossInputs, differentiate: bool) -> Outcome:
        def scaled(trained: list[Array]) -> tuple[Array, Outputs]:
            outputs = self.context.run(self, self.with_trained(inputs, trained))
            return inputs.scaled(outputs.loss), outputs

        trained = self.layout.pick(LeafRole.TRAINED, inputs.arrays)
        if not differentiate:
            return scaled(trained)[1], []
        grads, outputs = jax.grad(scaled, has_aux=True)(trained)
        return outputs, self.context.place_gradients([*map(trees.widened, grads)])

    def with_trained(self, inputs: LossInputs, trained: Sequence[Array]) -> LossInputs:
        return inputs._replace(arrays=self.layout.put(LeafRole.TRAINED, trained, inputs.arrays))

    def cast(
        self,
        fn: Function,
        data: Function,
        scale: Array | None,
        paths: tuple[str, ...] | None = None,
    ) -> Function:
        """`fn` on its live rows, and in mixed precision.

        `data` picks the batch from its arguments. `paths` names them, for a piece of the loss.
        """
        fn = self.padding.wrap(fn, data)
        if self.padding.found is not None:  # It only counts.
            return fn
        is_float16 = self.autocast.policy.dtype == jnp.float16
        if is_float16 or scale is not None:
            fn = ProtectGradients(scale, is_float16)(fn)
        return dataclasses.replace(self.autocast, paths=paths)(fn)

    def paths(self, inputs: LossInputs) -> list[str]:
        """The name of each leaf of the inputs, as `keep` matches it."""
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)
        model, options = self._arguments(types)
        program = stage(functools.wraps(self.fn, updated=())(lambda *_: None), model, types.batch)
        paths = dict(zip(map(id, program.arguments), program.paths, strict=True))
        for name, tree in options.items():
            paths |= {
                id(x): name + jax.tree_util.keystr(path)
                for path, x in jax.tree.leaves_with_path(tree)
            }
        return [paths.get(id(x), "") for x in jax.tree.leaves(types)]

    def _arguments(self, inputs: LossInputs) -> tuple[PyTree, dict[str, PyTree]]:
        # An NNX module can be changed only in the trace that built it.
        options = {"key": inputs.key, "model_state": jax.tree.map(lambda x: x, inputs.model_state)}
        return self.layout.build(inputs.arrays), {
            name: x for name, x in options.items() if x is not None
        }

    def _call(self, inputs: LossInputs, cast: bool) -> Outputs:
        (model, options), fn = self._arguments(inputs), self.context.wrap(self.fn)
        if cast:
            fn = self.cast(fn, lambda model, batch: batch, inputs.scale)
        result = fn(model, inputs.batch, **options)
        loss, aux, model_state = self._unpacked(result, "model_state" in options)
        changed = self.layout.pick(LeafRole.STATE, self.layout.after_call(model, inputs.arrays))
        aux = jax.tree.map(jnp.asarray, aux)
        return Outputs(loss, aux, changed, _like(inputs.model_state, model_state))

    def _unpacked(self, result: PyTree, has_state: bool) -> tuple[Array, PyTree, PyTree]:
        model_state = aux = None
        if has_state:
            wanted = "(result, new_model_state), since init had a model_state"
            result, model_state = _pair(result, wanted)
        if self.has_aux:
            result, aux = _pair(result, "(loss, aux), since has_aux=True")
        if not trees.is_inexact(result) or result.shape:
            got = jax.tree.map(lambda x: jax.typeof(x) if trees.is_array(x) else x, result)
            raise TypeError(
                f"The loss must be a floating-point scalar, not {got}. "
                "To return more, pass has_aux=True."
            )
        return result, aux, model_state


def _with_axis(name: str, fn: Callable[[], T]) -> T:
    """The whole batch is the only element of an axis, so a collective over it changes nothing."""
    return jax.tree.map(lambda x: x[0], jax.vmap(fn, axis_size=1, axis_name=name)())


def _pair(result: PyTree, expected: str) -> Sequence[PyTree]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"The loss function must return {expected}, not {jax.tree.structure(result)}."
        )
    return result


def _like(old: PyTree, new: PyTree) -> PyTree:
    """A new model state, checked against the old one and in its dtypes."""
    if jax.tree.structure(new) != jax.tree.structure(old):
        raise TypeError(
            f"The loss function was given a model_state like {jax.tree.structure(old)}, "
            f"but returned one like {jax.tree.structure(new)}. It must return "
            "(loss, new_model_state), or ((loss, aux), new_model_state) with has_aux."
        )

    def conform(path: tuple, before: Array, after: Array) -> Array:
        if jnp.shape(after) != before.shape:
            raise TypeError(
                f"The loss function changed the shape of model_state{jax.tree_util.keystr(path)} "
                f"from {before.shape} to {jnp.shape(after)}."
            )
        return after if trees.is_key(before) else jnp.asarray(after, before.dtype)

    return jax.tree.map_with_path(conform, old, new)
