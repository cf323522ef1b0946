import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxform as jf
from jaxform.debug import find_nans
from tests.helpers import here, mesh, normal

ONE_BAD = jnp.array([1.0, 2.0, -3.0, 4.0])
LOG = here() + 4


def log(x):
    return jnp.log(x)


def sharded(fn, **options):
    return jax.shard_map(fn, mesh=mesh(), in_specs=P("i"), out_specs=P("i"), **options)


def test_finite_results_give_none_and_run_once():
    calls = []

    def fn(x):
        calls.append(x)
        return {"y": jnp.where(x > 0, log(x), 0.0), "n": 3, "s": "text"}

    assert find_nans(fn, ONE_BAD) is None
    assert len(calls) == 1


def custom_vjp(fn):
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda x: (fn(x), None), lambda _, ct: (ct,))
    return wrapped


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.jit,
        jax.checkpoint,
        jax.vmap,
        custom_vjp,
        jf.autocast,
        lambda f: lambda x: lax.cond(x[0] > 0, f, jnp.zeros_like, x),
        lambda f: lambda x: jax.nn.relu(f(x))[::-1] * 2,
    ],
)
def test_the_origin_is_found_in_any_construct(wrap):
    found = find_nans(wrap(jax.named_scope("layer")(log)), ONE_BAD)
    assert (found.primitive, found.source.file, found.source.line) == ("log", __file__, LOG)
    assert (found.scope, found.index, found.operands) == ("layer", (2,), (-3.0,))
    assert (found.iterations, found.shard, found.backward) == ((), None, False)


@pytest.mark.parametrize("reverse", [False, True])
def test_iterations_of_nested_scans(reverse):
    def fn(xs):
        row = lambda total, x: (total + log(x), None)
        return lax.scan(lambda t, r: lax.scan(row, t, r, reverse=reverse), 0.0, xs)[0]

    found = find_nans(fn, jnp.ones((5, 10)).at[3, 7].set(-1).at[4, 2].set(-1))
    assert (found.primitive, found.iterations, found.inside) == ("log", (3, 7), ("scan", "scan"))


def test_a_long_loop():
    fn = lambda x: lax.fori_loop(0, 1_000_000, lambda i, c: c + 0 * log(x - i), 0.0)
    assert find_nans(fn, jnp.float32(987_654)).iterations == (987_654,)


def test_a_batched_while_ignores_lanes_that_have_stopped():
    def fn(start, steps):
        body = lambda c: (c[0] + 1, c[1] + jnp.sqrt(start - c[0]))
        return lax.while_loop(lambda c: c[0] < steps, body, (0, 0.0))[1]

    found = find_nans(jax.vmap(fn), jnp.array([0.0, 9.0, 3.0]), jnp.array([1, 6, 6]))
    assert (found.primitive, found.index, found.iterations) == ("sqrt", (2,), (4,))


def test_a_masked_nan_is_passed_over_even_in_the_same_operation():
    def fn(x):
        masked = jnp.where(x > 0, jnp.sqrt(x), 0.0)
        return log(masked - jnp.array([2.0, 0, 0, 9]))[1:].at[1].set(0.0).sum()

    found = find_nans(fn, ONE_BAD)
    assert (found.primitive, found.index, found.operands) == ("log", (3,), (-7.0,))


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y @ jnp.ones((4, 2)),
        lambda y: jnp.einsum("ij,ik->ikj", jnp.ones((4, 2)), y),
        lambda y: lax.conv(y[:, None], jnp.ones((2, 1, 3)), (1,), "SAME"),
        lambda y: jnp.cumsum(y, 1),
        lambda y: jnp.sort(y, 1),
        lambda y: lax.top_k(y, 4)[0],
        lambda y: y.max(1),
        lambda y: y[jnp.array([0, 1, 2, 3])],
        lambda y: jnp.zeros(4).at[jnp.arange(16) // 4].add(y.ravel()),
        lambda y: lax.reduce_window(y, 0.0, lax.add, (1, 2), (1, 1), "VALID"),
        lambda y: jnp.fft.fft(y),
        lambda y: jnp.linalg.cholesky(jax.vmap(jnp.diag)(y + 9)),
    ],
)
def test_rows_are_kept_apart(use):
    x = jnp.ones((4, 4)).at[0, 1].set(-1).at[2, 3].set(-1)
    assert find_nans(lambda x: use(log(x))[1:], x).index == (2, 3)


def test_a_nan_is_followed_back_to_its_overflow():
    def fn(x):
        big = jnp.exp(40 * x)
        return big / big.sum()

    found = find_nans(fn, ONE_BAD)
    assert (found.primitive, found.index, found.operands) == ("exp", (3,), (160.0,))
    assert found.value == math.inf
    assert "later became a NaN" in str(found)


@pytest.mark.parametrize("as_argument", [False, True])
def test_masks_are_not_blamed(as_argument):
    mask = jnp.where(jnp.tri(4) > 0, 0.0, -jnp.inf)

    def fn(x, given):
        return jax.nn.softmax(jnp.exp(x) + (given if as_argument else mask))

    x = jnp.zeros((4, 4))
    assert find_nans(fn, x, mask) is None
    assert find_nans(fn, x.at[1, 3].set(99), mask).primitive == "exp"


def test_a_row_that_is_all_mask_is_blamed_where_it_goes_wrong():
    fn = lambda x: jax.nn.softmax(jnp.where(jnp.tri(4, k=-1) > 0, x, -jnp.inf))
    found = find_nans(fn, jnp.zeros((4, 4)))
    assert (found.primitive, found.operands) == ("sub", (-math.inf, -math.inf))


def test_a_constant_that_reaches_the_result_is_named():
    found = find_nans(lambda x: jnp.where(x > 0, x, -jnp.inf) + 1, ONE_BAD)
    assert (found.primitive, found.index) == ("select_n", (2,))
    assert "constant -inf" in str(found)
    assert "non-finite constant" in str(find_nans(lambda: jnp.full(2, jnp.nan)))


def test_an_index_out_of_range():
    assert find_nans(lambda x: jnp.take(x, jnp.array([1, 9])), ONE_BAD).primitive == "gather"


@pytest.mark.parametrize("bad", [jnp.nan, jnp.inf, -jnp.inf])
def test_an_argument_is_named_by_its_path(bad):
    params = {"unused": jnp.full(2, jnp.nan), "w": [np.float32([1, bad])]}
    found = find_nans(lambda params: 0 * params["w"][0], params)
    assert (found.argument, found.index, found.primitive) == ("params['w'][0]", (1,), None)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_the_backward_pass(wrap):
    line = here() + 1
    norm = wrap(lambda x: jnp.sqrt(jnp.sum(x * x)))
    found = find_nans(jax.grad(norm), jnp.zeros(3))
    assert (found.backward, found.source.line) == (True, line)
    assert not find_nans(jax.grad(wrap(lambda x: jnp.sum(log(x) ** 2))), ONE_BAD).backward


def test_a_custom_backward_rule_in_a_scan():
    f = jax.custom_vjp(lambda c, x: c + x)
    f.defvjp(lambda c, x: (c + x, x), lambda x, ct: (ct, ct * log(x)))
    found = find_nans(jax.grad(lambda xs: lax.scan(lambda c, x: (f(c, x), c), 0.0, xs)[0]), ONE_BAD)
    assert (found.primitive, found.backward, found.iterations) == ("log", True, (2,))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    "collective",
    [
        lambda y: lax.ppermute(y, "i", [(i, (i + 1) % 4) for i in range(4)]),
        lambda y: y + lax.psum(y, "i"),
        lambda y: lax.all_gather(y, "i").sum(0),
    ],
)
def test_the_shard_is_found_through_collectives(collective, check_vma):
    fn = sharded(lambda x: jnp.exp(collective(log(x))), check_vma=check_vma)
    found = find_nans(fn, jnp.ones(8).at[5].set(-2))
    assert (found.primitive, found.shard, found.index, found.operands) == ("log", 2, (1,), (-2.0,))


def test_a_replicated_result():
    def mean(x):
        diverged = lax.cond(x[0] > 0, lambda x: x * 1.0, lambda x: x, x)
        return log(lax.pmean(diverged.sum(), "i"))

    fn = jax.shard_map(mean, mesh=mesh(), in_specs=P("i"), out_specs=P())
    found = find_nans(fn, -ONE_BAD)
    assert (found.primitive, found.shard, found.operands) == ("log", 0, (-1.0,))


def test_pmap_and_a_scan_of_shard_map():
    assert find_nans(jax.pmap(log), ONE_BAD).shard == 2
    fn = lambda xs: lax.map(sharded(log), xs)
    found = find_nans(fn, jnp.ones((3, 4)).at[1, 3].set(-1))
    assert (found.iterations, found.shard, found.operands) == ((1,), 3, (-1.0,))


def test_a_sealed_body_is_blamed_as_a_whole():
    fn = lambda b: lax.custom_linear_solve(lambda v: v, b, lambda _, b: log(b))
    found = find_nans(fn, ONE_BAD)
    assert (found.primitive, found.sealed) == ("custom_linear_solve", True)
    assert "cannot take extra results" in str(found)


def test_effects_run_once_and_donated_arguments_survive():
    calls = []

    @functools.partial(jax.jit, donate_argnums=0)
    def fn(x):
        jax.debug.callback(calls.append, x[0])
        return log(x)

    x = ONE_BAD + 0
    assert [find_nans(fn, x).index for _ in range(2)] == [(2,)] * 2
    jax.effects_barrier()
    assert (len(calls), x.is_deleted()) == (2, False)


def test_a_replay_starts_from_the_same_state():
    def fn(model, x):
        return log(model(x) - 0.5)

    dropout, x = nnx.Dropout(0.05, rngs=nnx.Rngs(0)), jnp.ones(100)
    first = int(jnp.argmin(nnx.clone(dropout)(x)))
    assert find_nans(fn, dropout, x).index == (first,)


def test_a_module_is_named_self():
    model = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    model = eqx.tree_at(lambda m: m.bias, model, jnp.array([0, jnp.nan]))
    assert find_nans(model, normal(0, 2)).argument == "self.bias"


def test_text_stays_text():
    found = find_nans(jax.named_scope("<i>")(log), ONE_BAD)
    assert "&lt;i&gt;" in found._repr_html_()
    assert f"test_nans.py:{LOG}" in str(found)


def test_an_earlier_rule_does_not_lend_its_line_to_jaxs_functions():
    class Clip(jf.Transform):
        @jf.rule(lax.neg_p)
        def neg(self, op, x):
            return jnp.where(x > 0, x, jnp.nan)

    x = -jnp.ones((3, 1, 7))  # No other test has traced `where` for this shape.
    Clip()(lambda x: -x)(x)
    assert find_nans(lambda x: jnp.where(x > 0, x, jnp.nan), x).source.line == here()


def test_shared_variables_stay_shared_and_the_module_is_unchanged():
    class Tied(nnx.Module):
        def __init__(self):
            self.a = self.b = nnx.Param(jnp.ones(4))

        def __call__(self, x):
            self.a[...] *= x
            return log(self.b[...])

    model = Tied()
    for fn, *args in [(model,), (model.__call__,), (nnx.jit(lambda m, x: m(x)), model)]:
        assert find_nans(fn, *args, ONE_BAD).index == (2,)
    assert (model.a[...] == 1).all()


def test_explicit_sharding():
    with jax.set_mesh(mesh(kind=jax.sharding.AxisType.Explicit)):
        x = jax.device_put(jnp.ones((4, 4)).at[2, 1].set(-1), P("i"))
        step = lambda x, _: (jnp.dot(log(x).T, x, out_sharding=P("i")), None)
        found = find_nans(lambda x: lax.scan(step, x, length=1)[0].sum(), x)
    assert (found.primitive, found.index, found.operands) == ("log", (2, 1), (-1.0,))


def test_donation_is_not_judged_from_another_kind_of_call():
    fn, x = jax.jit(log, donate_argnums=0), ONE_BAD + 0
    assert find_nans(fn, np.ones(4, np.float32)) is None
    assert find_nans(fn, x).index == find_nans(functools.partial(fn, x)).index == (2,)
    assert not x.is_deleted()


def test_the_result_that_is_named_is_the_one_that_it_reached():
    found = find_nans(lambda x: {"a": jnp.exp(99 * x), "b": log(x), "n": 0}, ONE_BAD)
    assert (found.result, found.primitive) == ("result['b']", "log")


def test_python_floats_constants_and_refs():
    def through_a_ref(x):
        return 2 * jax.new_ref(log(x))[...]

    scale = lambda x, options: x * options["rate"]
    assert find_nans(scale, ONE_BAD, {"rate": math.nan}).argument == "options['rate']"
    assert "the constant nan" in find_nans(lambda x: x * math.nan, ONE_BAD).summary
    assert "from a Ref" in find_nans(through_a_ref, ONE_BAD).summary


@pytest.mark.parametrize(
    "greatest",
    [
        jnp.max,
        lambda y: lax.cummax(y)[1],
        lambda y: lax.reduce_window(y, -jnp.inf, lax.max, (2,), (1,), "VALID"),
        lambda y: jax.ops.segment_max(y, jnp.zeros(2, int), 1),
    ],
)
def test_an_infinity_that_loses_a_maximum_is_not_blamed(greatest):
    fn = lambda x: greatest(log(x) + jnp.exp(100 * x))
    assert find_nans(fn, jnp.array([0.0, 1.0])).primitive == "exp"


def test_the_channels_of_a_depthwise_convolution_are_kept_apart():
    def fn(x):
        image, kernel = jnp.stack([log(x), jnp.sqrt(x)])[None], jnp.ones((4, 1, 3))
        return lax.conv_general_dilated(image, kernel, (1,), "SAME", feature_group_count=2)[:, 2]

    assert find_nans(fn, ONE_BAD).primitive == "sqrt"


def test_a_function_that_cannot_be_traced():
    with pytest.raises(jf.UnsupportedError, match="result is not finite"):
        find_nans(lambda x: log(x) if x[0] > 0 else x, ONE_BAD)
