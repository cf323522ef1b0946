"""`TrainStep`: one compiled update."""

from __future__ import annotations

import dataclasses
import functools
import numbers
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxform import LossScale, stage
from jaxform._common import flags, globs, trees
from jaxform._common.functions import warn
from jaxform._common.sizes import Memory
from jaxform._common.trees import PyTree
from jaxform.amp.autocast import Autocast
from jaxform.amp.policy import CastPolicy, Patterns

from . import batches, optimiser, parameters
from .checkpoints import register_with_flax
from .memory import JittedSteps
from .padding.layers import Padding, Sizes
from .parameters import LeafRole, ModelLayout
from .sharding.placement import Placement, Sharding, spec_of, without
from .sizer import Sizer
from .stalls import Stalls
from .state import Evaluation, Metrics, TrainState
from .strategies import Strategy
from .update import Programs, Specs

_AFRESH = "Start again from its weights, with step.init(state.params)."


class TrainStep:
    """A compiled training step, with mixed precision, loss scaling and sharding.

    The loss is a function of the whole batch, as under `jax.jit`. A mesh and microbatches change
    how it is computed, and never its value, gradient, `aux` or new state.

    Args:
        loss_fn: `loss_fn(params, batch)` gives a scalar loss, or `(loss, aux)`
            with `has_aux`. If `init` had a key, it also gets `key=`. If `init` had a model
            state, it also gets `model_state=`, and returns `(that result, new_model_state)`.
        optimizer: An Optax optimiser. It gets unscaled gradients of the whole batch.
        dtype: The dtype for `autocast`. `jnp.float16` turns loss scaling on.
        mesh: The devices to share each batch among.
        microbatches: Each device works through its share in this many parts. If the middle of
            the network mixes the examples, as a batch norm does, that is refused.
        has_aux: Whether there is an `aux`.
        loss_scale: The scale to start from, in place of the default for `dtype`.
        keep: As for `autocast`.
        force: As for `autocast`.
        recompute: As for `autocast`.
        fuse: As for `autocast`.
        sharding: With None, each device has a copy of the state. Otherwise it is split.
            `"given"` keeps the placement of the arrays that `init` gets, `"fsdp"`
            also splits each large one over `batch_axes`, and a function
            `(path, array) -> PartitionSpec` chooses for each parameter.
        batch_axes: The mesh's axes that split the batch. By default all of them for None and
            `"fsdp"`, and otherwise the first. Any `sequence_axes` are left out.
        sequence_axes: The mesh's axes that split each example's sequence, which is the second
            dimension of the batch's arrays. Padding is then not skipped.
        trainable: The parameters to train: globs on their paths, as for `keep`, predicates
            `(path, array) -> bool`, or NNX filters such as `nnx.LoRAParam`. The others get no
            gradient, optimiser state or copy.
        master: Whether the optimiser updates a float32 copy of each trained half parameter. By
            default it does. True differs only in giving `opt_state` the fields `master` and
            `inner` even if no parameter is half.
        weight: With `independent`, a function from a share to its weight in the average, such as
            its number of unmasked tokens. Without `independent` it is refused.
        independent: Treat each device's part of each microbatch as a batch of its own, and
            average their losses.
        memory: As for `autocast`: the most that the backward pass keeps at one time, on all the
            devices together. `"auto"` finds the largest budget with which the step fits.
        unpad: Whether to count each batch's live rows and skip the others, as `jaxform.unpad`
            does. By default it does if the model is large enough to repay the counting.
    """

    def __init__(
        self,
        loss_fn: Callable[..., PyTree],
        optimizer: optimiser.Optimizer,
        *,
        dtype: DTypeLike = jnp.bfloat16,
        mesh: Mesh | None = None,
        microbatches: int = 1,
        has_aux: bool = False,
        loss_scale: LossScale | None = None,
        keep: Patterns = (),
        force: Patterns = (),
        recompute: bool = True,
        fuse: bool = True,
        sharding: Sharding | None = None,
        batch_axes: str | Sequence[str] | None = None,
        sequence_axes: str | Sequence[str] | None = None,
        trainable: globs.Selection | None = None,
        master: bool | None = None,
        weight: Callable[[PyTree], Array] | None = None,
        independent: bool = False,
        memory: Memory | None = None,
        unpad: bool | None = None,
    ) -> None:
        is_count = isinstance(microbatches, numbers.Integral) and not isinstance(microbatches, bool)
        if not is_count or microbatches < 1:
            raise ValueError(f"microbatches must be a positive integer, not {microbatches!r}.")
        for name, value, is_valid, wanted in (
            ("loss_fn", loss_fn, callable(loss_fn), "a function"),
            ("optimizer", optimizer, hasattr(optimizer, "update"), "such as optax.adam(1e-3)"),
            ("mesh", mesh, isinstance(mesh, Mesh | None), "a jax.sharding.Mesh"),
            ("loss_scale", loss_scale, isinstance(loss_scale, LossScale | None), "a LossScale"),
            ("weight", weight, weight is None or callable(weight), "a function of a batch"),
        ):
            if not is_valid:
                raise TypeError(f"TrainStep's {name} must be {wanted}, not {value!r}.")
        flags.check(has_aux=has_aux, independent=independent)
        if master is not None:
            flags.check(master=master)
        if unpad is not None:
            flags.check(unpad=unpad)
        if weight is not None and not independent:
            raise ValueError(
                "TrainStep's weight needs independent=True: it weights the average of the shares' "
                "losses. By default the loss is that of the whole batch, so remove weight."
            )
        is_auto = isinstance(memory, str) and memory == "auto"
        budget = None if is_auto else memory
        autocast = Autocast(CastPolicy.checked(dtype, keep, force, recompute, fuse, budget))
        self._placement = _placement(mesh, sharding, batch_axes, sequence_axes)
        if sequence_axes and unpad:
            raise ValueError(
                "unpad=True would move the rows of a split sequence between devices, so it cannot "
                "be given with sequence_axes. Pack the examples instead."
            )
        unpad = False if sequence_axes else unpad
        self._strategy = Strategy(self._placement, int(microbatches), bool(independent), weight)
        programs = Programs(loss_fn, has_aux, autocast, optimizer, self._strategy)
        self._step = JittedSteps(programs, mesh, is_auto)
        self._evaluate = functools.cache(functools.partial(_jitted_evaluation, programs))
        self._step_sizes = Sizer(programs, differentiate=True, unpad=unpad)
        self._evaluation_sizes = Sizer(programs, differentiate=False, unpad=unpad)
        self._loss_fn, self._optimizer, self._master = loss_fn, optimizer, master
        self._trainable = None if trainable is None else globs.choosers("trainable", trainable)
        is_float16 = jnp.dtype(dtype) == jnp.float16
        self._loss_scale = LossScale() if loss_scale is None and is_float16 else loss_scale
        self._accepted: set[ModelLayout] = set()
        self._stalls = Stalls(self._loss_scale)
        # For each structure of a state: where its leaves were last seen, and where they belong.
        self._placed: dict[Hashable, tuple[list[object], tuple[PartitionSpec, ...]]] = {}

    def init(
        self, params: PyTree, model_state: PyTree = None, key: Array | None = None
    ) -> TrainState:
        """The first state. It holds copies of what will change, so the given arrays stay valid.

        Each device gets only its own part of an array, so NumPy arrays may be larger than it.
        `jax.ShapeDtypeStruct`s give a state of types, for `lower` or for restoring a checkpoint.

        Args:
            params: Any pytree, whose floating-point arrays are trained. Of a Flax NNX model,
                each `nnx.Param` is, and the other variables are treated as model state.
            model_state: Arrays that the loss function updates, such as batch statistics.
            key: A random key. Each step gets its own from it.
        """
        register_with_flax()
        static, arrays = parameters.of(params)
        static = self._checked_layout(static, arrays)
        for path, leaf in jax.tree.leaves_with_path(model_state):
            if not (trees.is_array_or_type(leaf) or isinstance(leaf, numbers.Number)):
                raise TypeError(
                    f"model_state holds only arrays, but model_state{jax.tree_util.keystr(path)} "
                    f"is {leaf!r}. Pass a module's arrays, and rebuild it in the loss function."
                )
        rest = self._loss_scale, model_state, key, np.int32(0), np.int32(0)
        state = TrainState.tree_unflatten(static, (static.view.unflatten(arrays), None, *rest))
        is_abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays)
        state = jax.tree.map(_type_of if is_abstract else _strongly_typed, state)
        return self._with_optimiser_state(self._copy_for_donation(state, self._specs(state)))

    def __call__(self, state: TrainState, batch: PyTree) -> tuple[TrainState, Metrics]:
        """Take one step. The arrays of `state` are donated, so use only the new one.

        Raises:
            UnsupportedError: If microbatches cannot give the whole batch's answer.
            ValueError: If the batch cannot be shared out. After either, `state` is still valid.
        """
        state = self._adopt(state)
        _, frozen, *_ = args = self._step_arguments(state, batch)
        state, metrics = self._jitted(state, batch, self._step_sizes(*args))(*args)
        self._stalls.see(metrics)
        return state._with_frozen(frozen), metrics

    def evaluate(self, state: TrainState, batch: PyTree) -> Evaluation:
        """The `loss` and `aux` of a batch. It changes and donates nothing.

        With a schedule-free optimiser, they are those of its evaluation point.
        """
        args = self._step_arguments(state, batch)
        return self._evaluate(self._evaluation_sizes(*args))(*args)

    def lower(self, state: TrainState, batch: PyTree) -> jax.stages.Lowered:
        """The step as `jax.jit` lowers it, for looking at the program or its memory."""
        state = self._adopt(state)
        args = self._step_arguments(state, batch)
        return self._jitted(state, batch, self._step_sizes(*args)).lower(*args)

    def _jitted(self, state: TrainState, batch: PyTree, sizes: Sizes) -> jax.stages.Wrapped:
        concrete = lambda x: _bare(x) if isinstance(x, jax.core.Tracer) else x
        arguments = lambda: self._step_arguments(*jax.tree.map(concrete, (state, batch)))
        return self._step.for_inputs((state, batch), sizes, arguments)

    def _with_optimiser_state(self, state: TrainState) -> TrainState:
        """The state, with the optimiser's initial state added."""
        static, trained = state._layout, state._layout.pick(LeafRole.TRAINED, state._arrays)
        master = any(map(optimiser.is_half, trained)) if self._master is None else self._master
        start = functools.partial(optimiser.start, self._optimizer, static, master=master)
        types = jax.eval_shape(start, bare := [*map(_bare, trained)])
        specs = self._specs(state.replace(opt_state=types)).opt_state
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in trained):
            opt_state = self._put(types, specs, copy=False)
        else:
            fresh = self._untyped(lambda xs: jax.tree.map(_fresh, start(xs)), specs)
            opt_state = jax.jit(fresh, out_shardings=self._shardings(specs))(trained)
        copies = optimiser.copies(
            stage(lambda xs: [*map(jnp.asarray, jax.tree.leaves(start(xs)))], bare)
        )
        return state._but(opt_state=opt_state, _layout=dataclasses.replace(static, copies=copies))

    def _checked_layout(self, static: ModelLayout, arrays: Sequence[Array]) -> ModelLayout:
        """The layout, with frozen arrays marked. It warns if sharded arrays will be copied."""
        paths = functools.cache(lambda: static.paths(arrays, self._loss_fn))
        if self._trainable is not None:
            static = self._mark_trainable(static, arrays)
        if LeafRole.TRAINED not in static.roles:
            raise ValueError(
                "params holds no floating-point array to train. A Python number counts as a "
                "setting: make it an array with jnp.asarray."
            )
        is_copied = self._placement is not None and self._placement.sharding is None
        if is_copied and (split := [i for i, x in enumerate(arrays) if any(spec_of(x))]):
            warn(
                f"{paths()[split[0]]} is sharded, but each device will get a whole copy. To keep "
                'it split, pass sharding="given" or sharding="fsdp".'
            )
        return static

    def _specs(self, state: TrainState) -> TrainState:
        """The state with a `PartitionSpec` for each leaf."""
        placement, static, arrays = self._placement, state._layout, state._arrays
        specs = jax.tree.map(lambda _: PartitionSpec(), state)
        if placement is None or placement.sharding is None:
            return specs
        of_params = placement.of_params(static, arrays, static.paths(arrays, self._loss_fn))
        return specs._with_arrays(of_params).replace(
            opt_state=placement.of_optimiser(state.opt_state, static, arrays, of_params),
            model_state=jax.tree.map(placement.of_array, state.model_state),
        )

    def _untyped(self, fn: Callable[[PyTree], PyTree], specs: PyTree) -> Callable[[PyTree], PyTree]:
        """`fn`, run with the mesh's Explicit axes as Auto ones."""
        placement = self._placement
        if placement is None or placement.sharding is None or not placement.mesh.explicit_axes:
            return fn
        mesh = placement.mesh
        types = jax.tree.map(functools.partial(without, mesh.auto_axes), specs)

        def run(xs: PyTree) -> PyTree:
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=types)(xs)

        return run

    def _adopt(self, state: TrainState) -> TrainState:
        """A state that may come from another step, checked and given any master copies."""
        _check_type(state)
        if self._trainable is not None and state._layout not in self._accepted:
            if self._mark_trainable(*parameters.of(state.params)).roles != state._layout.roles:
                raise ValueError(f"This state was made with another trainable=. {_AFRESH}")
            self._accepted.add(state._layout)
        if self._master is False or isinstance(state.opt_state, optimiser.Mastered):
            return state
        if not any(map(optimiser.is_half, state._layout.pick(LeafRole.TRAINED, state._arrays))):
            return state
        fresh = self._with_optimiser_state(state)
        return fresh.replace(opt_state=optimiser.with_master(state.opt_state, fresh.opt_state))

    def _mark_trainable(self, static: ModelLayout, arrays: Sequence[Array]) -> ModelLayout:
        paths = static.paths(arrays, self._loss_fn)
        return static.training_only(self._trainable or (), arrays, paths)

    def _shardings(self, specs: PyTree) -> PyTree:
        mesh = self._placement and self._placement.mesh
        return mesh and jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)

    def _put(self, tree: PyTree, specs: PyTree, *, copy: bool) -> PyTree:
        if self._placement is not None:
            return jax.tree.map(functools.partial(self._placement.put, copy=copy), tree, specs)
        put = jnp.array if copy else jnp.asarray
        return jax.tree.map(
            lambda x: _on_a_device(x) if isinstance(x, jax.ShapeDtypeStruct) else put(x), tree
        )

    def _copy_for_donation(self, state: TrainState, specs: TrainState) -> TrainState:
        """The state on its devices. All but the frozen arrays are copied, so as to be donated."""
        (changing, frozen), (of_changing, of_frozen) = (
            state._without_frozen(),
            specs._without_frozen(),
        )
        frozen = self._put(frozen, of_frozen, copy=False)
        return self._put(changing, of_changing, copy=True)._with_frozen(frozen)

    def _step_arguments(
        self, state: TrainState, batch: PyTree
    ) -> tuple[TrainState, list[Array], PyTree, Specs]:
        """The arguments of the jitted step, checked and placed on their devices."""
        _check_type(state)
        register_with_flax()
        placement = self._placement
        batches.check(batch, self._strategy.shares, evenly=self._strategy.independent)
        if state.loss_scale is None and self._loss_scale is not None:
            state = state.replace(loss_scale=jax.tree.map(jnp.copy, self._loss_scale))
        if placement is None:
            return *state._without_frozen(), batch, None
        split = batches.specs(batch, placement.roles, placement.mesh)
        batch = self._put(batch, split, copy=False)
        state, specs = self._in_place(state)
        return *state._without_frozen(), batch, specs

    def _in_place(self, state: TrainState) -> tuple[TrainState, Specs]:
        """A state that was restored, or made for another mesh, is moved to where it belongs."""
        leaves, structure = jax.tree.flatten(state)
        shardings = [
            None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", 0) for x in leaves
        ]
        seen, specs = self._placed.get(structure, (None, ()))
        if seen is None or (shardings != seen and None not in shardings):
            specs = tuple(jax.tree.leaves(self._specs(state)))
            moved = self._put(leaves, list(specs), copy=False)
            is_same = all(a is b for a, b in zip(leaves, moved, strict=True))
            self._placed[structure] = shardings if is_same else [], specs
            state = structure.unflatten(moved)
        return state, specs


def _jitted_evaluation(programs: Programs, sizes: Sizes) -> jax.stages.Wrapped:
    return jax.jit(dataclasses.replace(programs, padding=Padding(sizes)).evaluate, static_argnums=3)


def _placement(
    mesh: Mesh | None,
    sharding: Sharding | None,
    batch_axes: str | Sequence[str] | None,
    sequence_axes: str | Sequence[str] | None,
) -> Placement | None:
    if not (sharding is None or callable(sharding) or sharding in ("fsdp", "given")):
        raise ValueError(
            'sharding must be None, "fsdp", "given" or a function (path, array) -> PartitionSpec, '
            f"not {sharding!r}."
        )
    if mesh is None:
        if any(x is not None for x in (sharding, batch_axes, sequence_axes)):
            raise ValueError("sharding, batch_axes and sequence_axes need a mesh: pass mesh= too.")
        return None
    takes_all = sharding in (None, "fsdp")
    roles = batches.checked_roles(mesh, batch_axes, sequence_axes, takes_all=takes_all)
    return Placement(mesh, roles, sharding)


def _check_type(state: object) -> None:
    if not isinstance(state, TrainState):
        raise TypeError(f"A step takes the state from step.init, not a {type(state).__name__}.")


def _on_a_device(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Given a type with no sharding, Orbax would restore the array where it was saved from."""
    if x.sharding is not None or not jax.sharding.get_abstract_mesh().empty:
        return x
    return x.update(sharding=jax.device_put(0).sharding)


def _strongly_typed(x: Array) -> Array:
    """An array whose type will not change after a step."""
    if isinstance(x, Array):
        return x.astype(x.dtype) if jax.typeof(x).weak_type else x
    return np.asarray(x, jnp.result_type(x))  # type: ignore[return-value]


def _type_of(x: Array) -> jax.ShapeDtypeStruct:
    return x if isinstance(x, jax.ShapeDtypeStruct) else _bare(_strongly_typed(x))


def _bare(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _fresh(x: Array) -> Array:
    """A buffer of its own, though the optimiser may keep the parameters themselves."""
    return jnp.array(x, None if trees.is_key(x) else jnp.result_type(x))
