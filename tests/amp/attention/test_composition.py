"""A fused operation loses nothing that the plain code could do."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxform as jf
from jaxform import debug, export, harvest
from jaxform.train import TrainStep
from tests.amp.attention import spellings
from tests.amp.attention.checks import fusions
from tests.export.runtime import run
from tests.helpers import assert_close, lowered_matmuls, mesh, normal, relative_error

T, WORDS = 65, 260
PARAMS = {
    "qkv": normal(0, 8, 3, 2, 8) / 3,
    "bias": normal(1, 2, T, T),
    "head": normal(2, 16, WORDS) / 3,
}
X, Y = normal(3, 4, T, 8), jnp.arange(4 * T).reshape(4, T) % WORDS


def losses(params, x, y):
    q, k, v = jnp.einsum("btd,dcnh->cbtnh", x, params["qkv"])
    with jax.named_scope("attention"):
        mixed = spellings.attend(lambda s: spellings.causal(s + params["bias"]))(q, k, v)
    with jax.named_scope("head"):
        logits = mixed.reshape(*x.shape[:2], 16) @ params["head"]
    return spellings.gathered(logits, y).mean((1, 2))


def loss(params, x, y):
    return losses(params, x, y).sum()


def along(direction):
    return lambda f: lambda p, *xs: jax.jvp(lambda p: f(p, *xs), (p,), (direction,))[1]


def squared_gradient(f):
    return lambda *args: optax.tree.norm(jax.grad(f)(*args), squared=True)


def over_examples(f):
    return lambda p, x, y: jax.vmap(f, (None, 0, 0))(p, x[:, None], y[:, None])


def over_models(f):
    stacked = lambda p: jax.tree.map(lambda w: jnp.stack([w, -w]), p)
    return lambda p, x, y: jax.vmap(f, (0, None, None))(stacked(p), x, y)


def total(f):
    return lambda *args: f(*args).sum()


def on_shards(f):
    summed = lambda *args: lax.psum(f(*args), "i")
    return jax.shard_map(summed, mesh=mesh(), in_specs=(P(), P("i"), P("i")), out_specs=P())


WRAPPERS = {
    "forward_over_reverse": lambda f: along(PARAMS)(jax.grad(f)),
    "reverse_over_forward": lambda f: jax.grad(along(PARAMS)(f)),
    "reverse_over_reverse": lambda f: jax.grad(squared_gradient(f)),
    "jacfwd": lambda f: (
        lambda p, *xs: jax.jacfwd(lambda s: f({k: s[len(k) - 3] * w for k, w in p.items()}, *xs))(
            jnp.ones(2)
        )
    ),
    "gradient_of_each_example": lambda f: over_examples(jax.grad(f)),
    "gradient_of_vmap": lambda f: jax.grad(total(over_examples(f))),
    "gradient_of_each_model": lambda f: over_models(jax.grad(f)),
    "gradient_of_an_ensemble": lambda f: jax.grad(total(over_models(f))),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "shard_map": lambda f: jax.grad(on_shards(f)),
    "simplify": lambda f: jf.simplify(jax.grad(f)),
    "autocast_again": lambda f: jax.grad(jf.autocast(f, jnp.float16)),
}


def cast(fn=loss, **options):
    return jf.autocast(fn, jnp.float16, **options)


@pytest.mark.parametrize("name", WRAPPERS)
def test_under_other_transformations(name, request):
    if name in ("forward_over_reverse", "gradient_of_each_example", "shard_map"):
        request.getfixturevalue("plain_kernel")
    got, want = (jax.jit(WRAPPERS[name](f))(PARAMS, X, Y) for f in (cast(), loss))
    assert_close(got, want, 5e-3)


def test_inside_shard_map():
    fn = on_shards(loss)
    assert [f.fused for f in fusions(fn, (PARAMS, X, Y))] == [True, True]
    assert_close(*(jax.jit(jax.grad(f))(PARAMS, X, Y) for f in (cast(fn), fn)), 5e-3)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_is_not_gathered(kind):
    devices = mesh(kind=kind)
    x, y = jax.device_put((X, Y), NamedSharding(devices, P("i")))
    with jax.set_mesh(devices):
        assert [f.fused for f in fusions(loss, (PARAMS, x, y))] == [True, True]
        step = jax.jit(jax.grad(cast())).lower(PARAMS, x, y).compile()
        got = step(PARAMS, x, y)
    assert not re.search("all-gather|all-to-all", step.as_text())
    assert_close(got, jax.grad(loss)(PARAMS, X, Y), 5e-3)


def test_a_rule_reaches_the_operations_inside():
    class Sharper(jf.Transform):
        @jf.rule(lax.exp_p)
        def exp(self, op, x):
            return op(2 * x)

    got, want = (jax.value_and_grad(Sharper()(f))(PARAMS, X, Y) for f in (cast(), loss))
    assert relative_error(want[0], loss(PARAMS, X, Y)) > 0.05
    assert_close(got[0], want[0], 5e-3)


def test_inspections_see_inside():
    ours, plain = (debug.cost(f, PARAMS, X, Y).matmul_flops for f in (cast(), loss))
    assert ours == plain
    assert debug.find_nans(jax.grad(cast()), PARAMS, X, Y) is None
    assert debug.find_nans(jf.autocast(loss), PARAMS, 1e25 * X, Y).source.file == spellings.__file__
    assert "Attention" in debug.draw(cast(), PARAMS, X, Y).dot


def test_sown_weights_are_still_reaped():
    softmax = lambda s: (
        harvest.sow(jax.nn.softmax(s), tag="t", name="weights"),
        jax.nn.softmax(s),
    )[1]
    fn, args = spellings.attend(softmax=softmax), spellings.qkv()
    got, want = (harvest.reap(f, tag="t")(*args) for f in (cast(fn), fn))
    assert_close(got, want, 5e-3)


def test_saving_with_a_symbolic_batch(tmp_path):
    args = PARAMS, *jax.export.symbolic_args_specs((X, Y), "b, ...")
    assert sum(op.primitive.name == "fused_operation" for op in jf.walk(cast(), *args)) >= 2
    export.save(tmp_path / "loss", cast(), *args, gradients=True)
    loaded = export.load(tmp_path / "loss")
    got, want = (jax.value_and_grad(f)(PARAMS, X[:3], Y[:3]) for f in (loaded, loss))
    assert_close(got, want, 5e-3)


def test_a_symbolic_length():
    fn = spellings.attend(spellings.causal)
    types = jax.export.symbolic_args_specs(spellings.qkv(), "_, t, ...")
    exported = jax.export.export(jax.jit(cast(fn)))(*types)
    assert_close(exported.call(*spellings.qkv(9)), fn(*spellings.qkv(9)), 5e-3)


def test_onnx():
    model = export.to_onnx(cast(losses), PARAMS, X, Y)
    assert_close(run(model, PARAMS, X, Y), [losses(PARAMS, X, Y)], 5e-3)


@pytest.mark.parametrize(
    ("keep", "wide"),
    [
        ("attention", 2),
        ("head", 1),
        ("*['head']", 1),
        (lambda op: op.in_types[0].shape[-1] == T or op.in_types[1].shape[-1] == T, 1),
    ],
)
def test_keep_reaches_the_matmuls_of_a_fusion(keep, wide):
    assert lowered_matmuls(cast(keep=keep), PARAMS, X, Y).count("f32") == wide
    assert [f.fused for f in fusions(loss, (PARAMS, X, Y), keep=keep)] == [True, True]


def test_full_precision_and_a_precision_do_too():
    fn, args = jax.jit(spellings.attend()), spellings.qkv()
    for kept in (jf.full_precision(fn), jax.default_matmul_precision("highest")(fn)):
        assert lowered_matmuls(cast(kept), *args) == ["f32"] * 2
        assert [f.fused for f in fusions(kept, args)] == [True]


def test_fusion_can_be_turned_off():
    assert fusions(loss, (PARAMS, X, Y), fuse=False) == ()
    for fuse in (True, False):
        step = TrainStep(lambda p, batch: loss(p, *batch), optax.sgd(0.1), fuse=fuse)
        names = {op.name for op in jf.walk(step, step.init(PARAMS), (X, Y))}
        assert ({"AttentionBackward", "Sweep"} <= names) == fuse


def test_a_loss_that_is_under_autocast_already_stays_fused():
    inner = jf.autocast(lambda p, x, y: loss(p, jnp.exp(x / 9), y))
    step = TrainStep(lambda p, batch: inner(p, *batch), optax.sgd(0.1))
    names = {op.name for op in jf.walk(step, step.init(PARAMS), (X, Y))}
    assert {"AttentionBackward", "Sweep"} <= names


@pytest.mark.parametrize("recompute", [True, False])
def test_the_backward_pass_keeps_no_scores(recompute):
    fn = cast(spellings.attend(spellings.causal), recompute=recompute)
    kept = jax.eval_shape(lambda *xs: jax.vjp(fn, *xs)[1], *spellings.qkv(256))
    assert max(x.size for x in jax.tree.leaves(kept)) == spellings.qkv(256)[0].size


def test_a_row_with_only_minus_infinity_is_nan_as_it_was():
    fn, args = spellings.masked(lambda s, m: jnp.where(m, s, -jnp.inf), spellings.valid(9, 0))
    got, want = cast(fn)(*args), fn(*args)
    assert np.isnan(want[1]).all() and np.isnan(got[1]).all()
    assert_close(got[0], want[0], 5e-3)


def test_a_label_that_is_no_class_gives_what_it_gave():
    fn, (x, w, y) = spellings.head(spellings.gathered)
    y[0, :2] = spellings.WORDS, -spellings.WORDS - 1
    np.testing.assert_allclose(cast(fn)(x, w, y), fn(x, w, y), rtol=5e-3)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_large_logits_are_as_precise_as_they_are_in_float32(dtype):
    """The operands are exact in half, so any error comes from storing the logits."""
    fn, (x, w, y) = spellings.head(spellings.each_token)
    x, w = (a.astype(jnp.bfloat16).astype(float) for a in (x.at[..., 0].set(10), w.at[0].set(-10)))
    both = lambda f: (f(x, w, y), jax.grad(total(f), 1)(x, w, y))
    errors = [
        [*map(relative_error, both(jf.autocast(fn, dtype, fuse=fuse)), both(fn))]
        for fuse in (True, False)
    ]
    assert errors[0][0] < 1e-4 and errors[0][1] < 1.2 * errors[1][1]


def test_autocast_of_a_function_that_is_fused_already():
    ours = jf.amp.explain(cast(jf.fuse(loss)), PARAMS, X, Y)
    assert [f[2:] for f in ours.fusions] == [f[2:] for f in fusions(loss, (PARAMS, X, Y))]
    assert ours.half_share == 1
    assert_close(jax.grad(cast(jf.fuse(loss)))(PARAMS, X, Y), jax.grad(loss)(PARAMS, X, Y), 5e-3)
    assert lowered_matmuls(cast(jf.fuse(loss), keep="*['head']"), PARAMS, X, Y).count("f32") == 1


def test_lowering_needs_no_devices():
    devices = jax.sharding.AbstractMesh((4,), ("i",))
    x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=NamedSharding(devices, P("i")))
    traced = jax.jit(jax.grad(cast(lambda x: loss(PARAMS, x, Y)))).trace(x)
    assert "num_partitions = 4" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_a_loss_scale_reaches_small_gradients_in_float16():
    fn, args = spellings.head(lambda z, y: 1e-7 * spellings.each_token(z, y).mean())
    scaled = lambda f: jax.grad(lambda *xs: 2.0**30 * f(*xs), (0, 1))(*args)
    assert_close(scaled(cast(fn)), scaled(fn), 5e-3)
