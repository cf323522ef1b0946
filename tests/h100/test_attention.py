"""The calls to cuDNN: they compile, and keep to the cases that it gets right."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import h100
import jaxform as jf
from tests.amp.attention import spellings
from tests.h100 import compiling
from tests.helpers import assert_close, inexact

CASES = [
    *("odd_lengths", "length_64", "fewer_queries", "library_causal", "vmapped", "learned_bias"),
    *("left_padding", "absorbed_rows"),
]


def gradient(fn, args):
    floats = tuple(i for i, arg in enumerate(args) if inexact(arg))
    return jax.value_and_grad(lambda *xs: jnp.sum(jnp.sin(fn(*xs))), floats)


@pytest.mark.parametrize("name", CASES)
def test_the_kernel_gets_only_what_it_is_right_for(name):
    fn, args = spellings.ATTENTIONS[name][0]()
    text = compiling.compiled(gradient(jf.autocast(fn), args), *args)
    calls = compiling.attention_calls(text)
    assert calls
    for call in calls:
        scores = call.attribute(r'"intermediate_tensor_shape":.*?"dimensions": ?\[(.*?)\]')
        assert all(int(n) % 2 == 0 and int(n) % 128 != 64 for n in re.findall(r"\d+", scores)[-2:])
        if "Backward" not in call.attributes:
            assert {x.dtype for x in call.operands} <= {"bf16", "s32"}
        else:  # Three gradients and a workspace. That of a bias costs time, so a mask has none.
            assert len(call.shapes) == 4 + (name == "learned_bias")


class OnCuda(jf.Transform):
    """Runs what each fused operation lowers to for a GPU."""

    def evaluate(self, body, *args):
        fused = [op for op in body.ops if op.primitive.name == "fused_operation"]
        return body.run(*args, rules=dict.fromkeys(fused, self.lower))

    def lower(self, op, *args):
        given = iter(args)
        operands = [next(given) if is_given else None for is_given in op.params["present"]]
        return list(self(lambda *xs: op.params["operation"].lower("cuda", *xs))(*operands))


@pytest.mark.parametrize("name", ["shifted_with_accuracy", "one_hot_ignoring", "large_bias"])
def test_the_loss_is_right_in_its_one_pass(name):
    fn, args = spellings.LOSSES[name]()
    got = jax.jit(OnCuda()(gradient(jf.autocast(fn, jnp.float16), args)))(*args)
    assert_close(got, gradient(fn, args)(*args), 5e-3)


def test_logits_that_are_stored_in_half_keep_their_precision_however_large():
    """The operands are exact in bfloat16, so any error comes from storing the logits."""
    fn, (x, w, y) = spellings.head(spellings.each_token)
    x, w = (a.astype(jnp.bfloat16).astype(float) for a in (x.at[..., 0].set(256), w.at[0].set(300)))
    ours = jax.jit(OnCuda()(jf.autocast(fn))).lower(x, w, y)
    assert "xf16>" in ours.as_text()
    assert_close(ours.compile()(x, w, y), fn(x, w, y), 2e-3)


def sharded(spec, kind=AxisType.Auto, wrap=lambda fn, mesh: fn, edit=jnp.add):
    """The program for four GPUs, with the queries, keys and values split by `spec`."""
    mesh = Mesh(np.array(h100.devices(4)), ("i",), axis_types=(kind,))
    split = jax.ShapeDtypeStruct((8, 256, 4, 16), jnp.float32, sharding=NamedSharding(mesh, spec))
    bias = jax.ShapeDtypeStruct((256, 256), jnp.float32, sharding=NamedSharding(mesh, P()))
    fn = wrap(jf.autocast(spellings.attend(edit)), mesh)
    step = jax.jit(gradient(fn, [1.0] * 4)).lower(split, split, split, bias)
    return step.compile(compiling.OPTIONS).as_text()


def on_shards(fn, mesh):
    return jax.shard_map(fn, mesh=mesh, in_specs=(P("i"), P("i"), P("i"), P()), out_specs=P("i"))


@pytest.mark.parametrize(
    ("shard", "arguments"),
    [
        ([2, 4], (P("i"),)),
        ([2, 4], (P("i"), AxisType.Explicit)),
        ([2, 4], (P("i"), AxisType.Auto, on_shards)),
        ([8, 1], (P(None, None, "i"),)),
    ],
    ids=["batch", "explicit", "shard_map", "heads"],
)
def test_each_gpu_runs_the_kernel_on_its_own_part(shard, arguments):
    text = sharded(*arguments)
    assert {tuple(call.shapes[0][:2]) for call in compiling.attention_calls(text)} == {tuple(shard)}
    assert not re.search("all-gather|all-to-all", text)
    assert "all-reduce" in text  # The bias's gradient.


@pytest.mark.parametrize("fill", [-jnp.inf, -1e4])
def test_the_check_for_leaks_through_a_mask_gathers_nothing(fill):
    text = sharded(P("i"), edit=lambda s, _: spellings.causal(s, fill))
    assert compiling.attention_calls(text)
    assert not re.search("all-gather|all-to-all", text)


def test_a_split_sequence_is_gathered():
    assert {call.shapes[0][2] for call in compiling.attention_calls(sharded(P(None, "i")))} == {256}


@pytest.mark.parametrize("shape", [(2, 2), (2, 3)], ids=str)
def test_shardings_that_only_jit_knows(shape):
    mesh = Mesh(np.array(h100.devices(shape[0] * shape[1])).reshape(shape), ("i", "j"))
    x, split = jnp.zeros((6, 256, 6, 16)), NamedSharding(mesh, P("i", None, "j"))
    step = jax.jit(gradient(jf.autocast(spellings.attend()), [1.0] * 3), in_shardings=split)
    x = jax.ShapeDtypeStruct(x.shape, x.dtype)
    calls = compiling.attention_calls(step.lower(x, x, x).compile(compiling.OPTIONS).as_text())
    assert [call.shapes[0][:2] for call in calls] == [[6 // n for n in shape]] * 2


def test_any_mesh_that_the_arrays_carry():
    mesh = Mesh(np.array(h100.devices(6)).reshape(2, 3), ("i", "j"))
    x = jax.ShapeDtypeStruct(
        (6, 256, 6, 16), jnp.float32, sharding=NamedSharding(mesh, P("i", None, "j"))
    )
    step = jax.jit(gradient(jf.autocast(spellings.attend()), [1.0] * 3)).lower(x, x, x)
    calls = compiling.attention_calls(step.compile(compiling.OPTIONS).as_text())
    assert [call.shapes[0][:2] for call in calls] == [[3, 2]] * 2
