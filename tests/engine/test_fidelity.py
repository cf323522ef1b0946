"""What a transform does not touch must survive it."""

import dataclasses
import functools
import gc
import re
import weakref

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxform as jf
from tests.helpers import Count, Halves, Swap, SwapBoxed, assert_close, here, mesh, normal

X = normal(0, 4, 4)


def find(name, fn, *args):
    return [op for op in jf.walk(fn, *args) if op.primitive.name == name]


def test_shardings_and_donation():
    rows = NamedSharding(mesh(), P("i"))
    fn = jax.jit(lambda x: jnp.sin(x), in_shardings=rows, out_shardings=rows, donate_argnums=0)
    for run in (Swap()(fn), lambda x: Count().with_state(fn)(0, x)[0]):
        x = jax.device_put(X + 0, rows)
        assert run(x).sharding == rows
        assert x.is_deleted()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_boxs_leaves_go_where_jit_wants_its_array(kind):
    devices = mesh(kind=kind)
    rows, whole = NamedSharding(devices, P("i")), NamedSharding(devices, P())
    fn = jax.jit(lambda x: jnp.sin(x), in_shardings=rows)
    box = Halves(jax.device_put(X, rows), jax.device_put(X, whole))
    with jax.set_mesh(devices):
        found = jax.grad(SwapBoxed()(lambda x: fn(x).sum()))(box)
    assert_close([found.left, found.right], [-jnp.sin(2 * X)] * 2)


@pytest.mark.parametrize("eager", [False, True])
def test_state_follows_a_change_of_the_meshs_kind(eager):
    inner = jax.jit(lambda x: lax.scan(lambda x, _: (jnp.sin(x), None), jnp.sin(x), length=2)[0])
    untyped = jax.sharding.auto_axes(inner, out_sharding=P("i"))
    fn = lambda x: lax.fori_loop(0, 2, lambda _, x: untyped(jnp.sin(x)), x)
    with jax.set_mesh(mesh(kind=AxisType.Explicit)):
        x = jax.device_put(X, P("i"))
        out, count = jax.jit(Count().with_state(fn, eager=eager))(jnp.int32(0), x)
        assert_close(out, fn(x))
    assert count == 8 * X.size


def test_checkpoint_policy_and_barrier():
    policy = jax.checkpoint_policies.dots_saveable
    fn = jax.checkpoint(lambda x: jnp.sin(x @ x).sum(), policy=policy)
    (op,) = find("remat2", Swap()(fn), X)
    assert op.params["policy"] is policy
    gradient = jax.grad(jax.checkpoint(lambda x: jnp.cos(x @ x).sum()))
    assert "optimization_barrier" in jax.jit(Swap()(gradient)).lower(X).as_text()


def test_weak_types():
    out = Swap()(jax.jit(lambda a, b: (jnp.sin(a), jnp.sin(b))))(1.0, jnp.float32(1))
    assert [x.weak_type for x in out] == [True, False]


def test_source_lines_and_scopes():
    @jax.jit
    def fn(x):
        with jax.named_scope("block"):
            return jnp.exp(jnp.sin(x))

    line = here() - 2
    transformed = jax.named_scope("model")(Swap()(fn))
    (kept,), (made,) = find("exp", transformed, X), find("cos", transformed, X)
    assert {(op.source.line, op.scope) for op in (kept, made)} == {(line, "model/block")}


def test_settings_of_single_equations():
    def fn(key):
        with jax.threefry_partitionable(False):
            return jnp.sin(0.0), jax.random.bits(key, (8,))

    key = jax.random.key(0)
    assert (Swap()(fn)(key)[1] == fn(key)[1]).all()


def test_an_untouched_body_is_left_as_it_is():
    inner = jax.jit(lambda x: jnp.exp(x))
    (before,), (after,) = (find("jit", f, X) for f in (inner, Swap()(inner)))
    assert after.params["jaxpr"] is before.params["jaxpr"]


def test_a_shared_body_is_transformed_once():
    def calls(marker):
        layer = jax.jit(lambda x: marker(x) * x)
        return lambda x: layer(layer(layer(x)))

    def lowered(fn):
        return re.findall(r"stablehlo\.\w+|func\.func", jax.jit(fn).lower(X).as_text())

    assert lowered(Swap()(calls(lax.sin))) == lowered(calls(lax.cos))


def test_calls_outside_jit_reuse_the_compiled_body():
    fn = Swap()(jax.jit(lambda x: jnp.sin(x)))
    (first,), (second,) = (find("jit", fn, X) for _ in range(2))
    assert first.params["jaxpr"] is second.params["jaxpr"]


def test_caches_do_not_keep_a_program_alive():
    fn = jax.jit(lambda x: jnp.sin(x))
    Swap()(fn)(X)
    body = weakref.ref(find("jit", fn, X)[0].params["jaxpr"])
    del fn
    jax.clear_caches()
    gc.collect()
    assert body() is None


@pytest.mark.parametrize("swap", [Swap(), Swap().eager])
def test_symbolic_shapes(swap):
    fn = swap(lambda x: lax.scan(lambda c, row: (c + jnp.sin(row), None), x[0], x)[0])
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), jnp.float32)
    assert_close(jax.export.export(jax.jit(fn))(spec).call(X), X[0] + jnp.cos(X).sum(0))


def test_an_error_about_a_batching_rule_has_its_name():
    wave = jax.custom_batching.custom_vmap(lambda x: jnp.sin(x))

    @wave.def_vmap
    def one_result_too_many(size, batched, x):
        return (x, x), (True, True)

    with pytest.raises(ValueError, match="one_result_too_many"):
        jax.vmap(Swap()(wave))(X)


class Schedule:
    value = 2.0

    def __call__(self):
        return self.value


@dataclasses.dataclass(frozen=True)
class Settings:
    schedule: Schedule

    def __call__(self):
        return self.schedule()


@pytest.mark.parametrize(
    "holding",
    [lambda s: s, lambda s: s.__call__, Settings, functools.partial, lambda s: lambda: s.value],
    ids=["callable", "method", "dataclass", "partial", "closure"],
)
def test_a_new_transform_sees_a_changed_field_inside_jit(holding):
    class Times(jf.Transform):
        factor: object

        @jf.rule(lax.sin_p)
        def sin(self, op, x):
            return x * self.factor()

    inner, schedule = jax.jit(lambda x: lax.sin(x)), Schedule()
    field, both = holding(schedule), lambda x: [lax.sin(x), inner(x)]
    for schedule.value in (2.0, 3.0):
        assert Times(field)(both)(jnp.float32(1)) == [schedule.value] * 2
