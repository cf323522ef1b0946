import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxform as jf
from jaxform import harvest as api
from tests.helpers import assert_close, here, mesh

sow, sow_cond, reap, plant, harvest, call_and_reap = (
    functools.partial(getattr(api, name), tag="t")
    for name in ("sow", "sow_cond", "reap", "plant", "harvest", "call_and_reap")
)
X = jnp.array([1.0, 2.0, 3.0, 4.0])
LINE = here() + 4


def layer(x, mode="strict", name="h"):
    return 3 * sow(x * x, name=name, mode=mode)


def custom_jvp(f):
    g = jax.custom_jvp(lambda x: f(x))
    g.defjvp(lambda xs, ts: (g(*xs), 7 * ts[0]))
    return g


def custom_vjp(f):
    g = jax.custom_vjp(lambda x: f(x))
    g.defvjp(lambda x: (f(x), None), lambda _, ct: (7 * ct,))
    return g


def sharded(f, **options):
    return jax.shard_map(f, mesh=mesh(), in_specs=P("i"), out_specs=P("i"), **options)


WRAPS = [
    lambda f: f,
    jax.jit,
    jax.checkpoint,
    jax.vmap,
    custom_jvp,
    custom_vjp,
    lambda f: lambda x: lax.cond(x[0] > 0, f, lambda x: -f(x + 1), x),
]


@pytest.mark.parametrize("wrap", WRAPS)
def test_reap_and_plant(wrap):
    fn = wrap(layer)
    assert_close(call_and_reap(fn)(X), (3 * X**2, {"h": X**2}))
    assert_close(harvest(fn)({"h": X}, X), (3 * X, {}))
    assert_close(fn(X), 3 * X**2)


@pytest.mark.parametrize("wrap", WRAPS)
def test_gradients_in_either_order(wrap):
    fn = lambda x: wrap(layer)(x).sum()
    assert_close(jax.grad(lambda h: plant(fn)({"h": h}, X))(X), jnp.full(4, 3.0))
    assert_close(jax.grad(lambda x: reap(fn)(x)["h"].sum())(X), 2 * X)
    assert_close(jax.grad(lambda x: call_and_reap(fn)(x)[0])(X), jax.grad(fn)(X))
    assert_close(call_and_reap(jax.grad(fn))(X), (jax.grad(fn)(X), {"h": X**2}))


def test_vmap_outside():
    assert_close(jax.vmap(harvest(layer), (0, None))({"h": X}, 1.0), (3 * X, {}))
    assert_close(jax.vmap(reap(layer))(X), reap(jax.vmap(layer))(X))


def test_pytrees_constants_and_unused_values():
    @jax.jit
    def note(x):
        sow({"a": [x, 2.0], "label": "text"}, name="unused")

    for fn in (lambda x: (note(x), x)[1], jax.grad(jax.checkpoint(lambda x: (note(x), x)[1]))):
        assert reap(fn)(1.0) == {"unused": {"a": [1.0, 2.0], "label": "text"}}


def test_a_sow_costs_nothing_without_a_harvest():
    def lowered(mark):
        def loss(x):
            mark(jnp.exp(x), name="unused")
            return jnp.sin(mark(jnp.sin(x), name="h")).sum()

        step = jax.jit(jax.grad(jax.checkpoint(loss)))
        reap(step)(X)
        return re.findall(r"stablehlo\.\w+", step.lower(X).as_text())

    assert lowered(sow) == lowered(lambda x, name: x)


def scanned(xs, mode, reverse=False):
    return lax.scan(lambda c, x: (c + layer(x, mode), c), 0.0, xs, reverse=reverse)[0]


@pytest.mark.parametrize("reverse", [False, True])
def test_scan(reverse):
    assert_close(reap(scanned)(X, "append", reverse), {"h": X**2})
    assert reap(scanned)(X, "clobber", reverse) == {"h": 1 if reverse else 16}
    assert plant(scanned)({"h": 2}, X, "clobber", reverse) == 24
    weighted = lambda xs: lax.scan(
        lambda c, x: (2 * c + layer(x, "append"), c), 0.0, xs, reverse=reverse
    )[0]
    expected = 3 * 2.0 ** jnp.arange(4)
    assert_close(
        jax.grad(plant(weighted))({"h": X}, X), {"h": expected if reverse else expected[::-1]}
    )


def test_appends_stack_in_order():
    def fn(x):
        twice = lambda v: (
            layer(v, "append") + jax.jit(functools.partial(layer, mode="append"))(-2 * v)
        )
        return jnp.stack([layer(x[0], "append"), *lax.map(twice, x[1:3]), layer(x[3], "append")])

    assert reap(fn)(X)["h"].tolist() == [1, 4, 16, 9, 36, 16]
    assert plant(fn)({"h": jnp.arange(6.0)}, X).tolist() == [0, 9, 21, 15]
    assert reap(layer)(2.0, "append")["h"].tolist() == [4]


def test_nested_scans_keep_their_axes():
    fn = lambda xs: lax.map(lambda row: scanned(row, "append"), xs)
    assert_close(reap(fn)(X.reshape(2, 2))["h"], X.reshape(2, 2) ** 2)
    assert plant(fn)({"h": X.reshape(2, 2)}, X.reshape(2, 2)).tolist() == [9, 21]


def test_append_in_a_branch_in_a_scan():
    branch = lambda x: lax.cond(
        x > 2, lambda x: layer(x, "append"), lambda x: layer(0 * x, "append"), x
    )
    assert reap(lambda xs: lax.map(branch, xs))(X)["h"].tolist() == [0, 0, 9, 16]


def counting(limit):
    test = lambda n: sow(n, name="tested", mode="clobber") < limit
    return lax.while_loop(test, lambda n: sow(n, name="stepped", mode="clobber") + 1, 0.0)


def test_while_and_its_test():
    assert reap(counting)(3.0) == {"tested": 3, "stepped": 2}
    assert plant(counting)({"stepped": 10.0}, 3.0) == 11
    assert_close(reap(jax.vmap(counting))(X), {"tested": X, "stepped": X - 1})
    assert_close(jax.vmap(reap(counting))(X), {"tested": X, "stepped": X - 1})


def test_sow_cond():
    fn = lambda xs, limit: lax.map(lambda x: sow_cond(x, x < limit, name="h"), xs)
    assert [reap(fn)(X, limit)["h"] for limit in (0.0, 3.0)] == [0, 2]
    assert plant(fn)({"h": 9.0}, X, 3.0).tolist() == [9, 9, 3, 4]
    assert reap(jax.vmap(fn, (None, 0)))(X, X)["h"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("check_vma", [True, False])
def test_shards_are_stacked(check_vma):
    fn = sharded(lambda x: jax.jit(layer)(x), check_vma=check_vma)
    assert_close(reap(fn)(X), {"h": X[:, None] ** 2})
    assert_close(plant(fn)({"h": X[:, None]}, X), 3 * X)
    assert_close(jax.grad(lambda x: reap(fn)(x)["h"].sum())(X), 2 * X)
    assert_close(
        jax.grad(lambda h: plant(fn)({"h": h}, X).sum())(X[:, None]), jnp.full((4, 1), 3.0)
    )
    loop = sharded(lambda x: lax.map(lambda v: layer(v, "append"), x), check_vma=check_vma)
    both = jnp.arange(8.0)
    assert_close(reap(loop)(both)["h"], both.reshape(4, 2).T ** 2)
    assert_close(plant(loop)({"h": both.reshape(4, 2).T}, both), 3 * both)


def test_a_replicated_value_and_pmap():
    assert reap(sharded(lambda x: x + sow(lax.psum(x[0], "i"), name="total")))(X) == {"total": 10}
    assert_close(reap(jax.pmap(layer))(X), {"h": X**2})


def two(x):
    return api.sow(layer(layer(x, name="a"), name="b"), tag="other", name="c")


def test_filters_and_tags():
    assert reap(two, allowlist=["a"])(1.0) == reap(two, blocklist="b")(1.0) == {"a": 1}
    assert api.reap(reap(two), tag="other")(1.0) == {"c": 27}
    assert api.reap(reap(two, exclusive=True), tag="other")(1.0) == {}
    assert harvest(two)({"a": 2.0}, 1.0) == (108, {"b": 36})
    assert reap(lambda x: plant(two)({"a": 2.0}, x))(1.0) == {"b": 36}
    assert reap(reap(two))(1.0) == {}


def test_nest():
    shared = jax.jit(layer)

    def fn(x):
        inner = api.nest(lambda x: api.nest(shared, scope="deep")(shared(x)), scope="first")
        return api.nest(shared, scope="second")(inner(x))

    assert reap(fn)(1.0) == {"first": {"h": 1, "deep": {"h": 9}}, "second": {"h": 729}}
    assert harvest(fn, blocklist=["second"])({"first": {"deep": {"h": 1.0}}}, 1.0) == (
        27,
        {"first": {"h": 1}},
    )


def test_a_module_stays_a_pytree():
    class Scale(eqx.Module):
        w: jax.Array

        def __call__(self, x):
            return layer(self.w * x)

    assert jax.tree.leaves(jax.grad(lambda m: m(1.0)["h"])(reap(Scale(jnp.float32(3))))) == [6]


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: plant(layer)({"g": X}, X), "plant for 'g'"),
        (
            lambda: plant(layer)({"h": X[:2]}, X),
            r"'h' is float32\[2\], but it must be float32\[4\]",
        ),
        (lambda: plant(layer)({"h": X.astype(int)}, X), r"'h' is int32\[4\]"),
        (lambda: plant(layer)({"h": [X]}, X), "plant for 'h'"),
        (lambda: plant(scanned)({"h": 1.0}, X, "append"), r"must be float32\[4\]"),
        (lambda: reap(lambda x: layer(layer(x)))(X), "'h' is sown twice"),
        (lambda: reap(lambda x: layer(layer(x, "append"), "clobber"))(X), "'h' is sown as"),
        (lambda: reap(scanned)(X, "strict"), "'h' .* inside the scan"),
        (
            lambda: reap(
                lambda x: lax.while_loop(lambda x: x < 9, lambda x: layer(x, "append"), x)
            )(1.0),
            "'h' .* while",
        ),
        (lambda: reap(lambda x: lax.cond(x > 0, layer, jnp.abs, x))(1.0), "must sow 'h' alike"),
    ],
)
def test_errors_give_the_name_and_the_line(run, message):
    with pytest.raises(ValueError, match=message) as caught:
        run()
    assert f"{__file__}:{LINE}" in str(caught.value)


def test_a_sealed_body_refuses():
    with pytest.raises(jf.UnsupportedError, match="cannot take extra operands or results"):
        reap(lambda x: x.at[0].apply(layer))(X)


def test_a_sow_that_no_harvest_takes_has_no_effect():
    inner = jax.jit(lambda x: sow(sow(x, tag="t", name="x"), tag="other", name="x"))
    assert not jax.make_jaxpr(lambda x: plant(inner, tag="t")({}, x))(1.0).effects
    assert reap(lambda x: plant(inner, tag="t")({}, x), tag="other")(1.0) == {"x": 1}


def branching(mode, x):
    inner = lambda: lax.cond(
        x > 3, lambda: layer(x + 1, mode), lambda: jax.jit(layer, static_argnums=1)(x - 1, mode)
    )
    return lax.switch(
        jnp.int32(x) - 1, [lambda: layer(x, mode), lambda: layer(-3 * x, mode), inner]
    )


@pytest.mark.parametrize("mode", ["strict", "clobber", "append"])
def test_outside_a_vmap_whose_lanes_take_different_branches(mode):
    fn = jax.vmap(functools.partial(branching, mode))
    expected = jnp.array([1.0, 36, 4, 25]).reshape((1, 4) if mode == "append" else 4)
    for outer in (fn, jax.jit(fn), jax.grad(lambda x: fn(x).sum())):
        assert_close(reap(outer)(X), {"h": expected})
    assert_close(plant(fn)({"h": X.reshape(expected.shape)}, X), 3 * X)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: lax.cond(x > 2, layer, jnp.abs, x), "alike"),
        (lambda x: jax.vmap(functools.partial(branching, "strict"))(x * X), "inside the vmap"),
        (lambda x: lax.cond(x > 2, *[lambda x: (layer(x), None)[1]] * 2, x), "inside the vmap"),
    ],
)
def test_such_a_vmap_refuses_what_it_cannot_tell_apart(fn, message):
    with pytest.raises((ValueError, jf.UnsupportedError), match=message):
        reap(jax.vmap(fn))(X)


def test_a_key_keeps_a_sow_in_its_loop_under_grad():
    def fn(x, w):
        step = lambda c, _: (c * sow(w, name="w", mode="append", key=c), None)
        return lax.scan(step, x, length=3)[0]

    assert reap(jax.grad(fn))(1.0, 2.0)["w"].tolist() == [2, 2, 2]


@pytest.mark.parametrize("forward", [lambda x: 3 * x * x, lambda x: layer(x)])
def test_a_rule_that_would_ignore_a_plant_is_refused(forward):
    fn = jax.custom_vjp(lambda x: layer(x))
    fn.defvjp(lambda x: (forward(x), x), lambda x, ct: (6 * x * ct,))
    with pytest.raises(jf.UnsupportedError, match="knows nothing of the plant"):
        jax.grad(plant(fn), 1)({"h": 5.0}, 1.0)
    assert jax.grad(plant(fn))({"h": 5.0}, 1.0) == jax.grad(plant(layer))({"h": 5.0}, 1.0)


def test_values_that_vary_along_only_some_axes():
    grid = jax.make_mesh((2, 2), ("i", "j"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    fn = lambda x: sow((x, 1.0), name="h")[0]
    found = reap(jax.shard_map(fn, mesh=grid, in_specs=P("i"), out_specs=P("i")))(X)["h"]
    assert_close(found, (X.reshape(2, 2).repeat(2, 0), jnp.ones(4)))


def test_explicit_sharding():
    fn = lambda x: lax.fori_loop(0, 2, lambda i, x: 2 * sow_cond(x, i == 1, name="h"), x)
    with jax.set_mesh(mesh(kind=jax.sharding.AxisType.Explicit)):
        assert reap(fn)(jax.device_put(X, P("i")))["h"].tolist() == [2, 4, 6, 8]


def test_a_python_number_stays_one_with_no_harvest():
    assert jax.jit(lambda x: x.reshape(sow(2, name="n"), 2))(X).shape == (2, 2)
