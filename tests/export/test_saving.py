import functools
import json
import os
import pathlib
import random
import struct
import subprocess
import sys
import tracemalloc
import zlib
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import jaxform as jf
from jaxform.export import files, load, save
from tests.helpers import assert_close, here, mesh, normal

X, W = normal(0, 3, 40), normal(1, 40, 40) / 6
# Each was written by the release in its name, as the fixture `saved` writes its file.
STORED = pathlib.Path(__file__).with_name("stored")


def model(batch, mode="on"):
    h = lax.scan(lambda h, _: (jnp.tanh(h @ W), None), batch["x"], length=2)[0]
    return {"y": h * batch["scale"][:, None], "about": (mode, None, [2])}


BATCH = {"x": X, "scale": X[:, 0]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.jaxform"
    save(path, model, BATCH, "on", batch_axes=(0, None), gradients=True)
    return path


def other_batch():
    return {"x": normal(2, 5, 40), "scale": normal(3, 5)}


def check_model(path):
    fn, batch = load(path), other_batch()
    assert fn(batch, "on")["about"] == ("on", None, [2])
    loss = lambda f: jax.value_and_grad(lambda batch: f(batch, "on")["y"].sum())
    assert_close(jax.jit(loss(fn))(batch), loss(model)(batch))


def test_any_batch_size_and_gradients(saved):
    check_model(saved)
    assert saved.stat().st_size < 2 * W.nbytes + 20_000


@pytest.mark.parametrize("release", ["4af21f5", "f1bd813"])
def test_a_releases_file_from_the_oldest_jax_still_loads(release):
    path = STORED / f"{release}.jaxform"
    assert files.read(path)[0]["jax"] == "0.10.2"
    check_model(path)


def test_a_new_process_needs_no_source(tmp_path):
    net = eqx.nn.MLP(40, 2, 40, 1, key=jax.random.key(0))
    save(tmp_path / "net", jf.autocast(net, force="*"), X[0])
    script = (
        "import sys, numpy, jaxform.export as e; "
        "print(*e.load('net')(numpy.ones(40)), 'equinox' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    *values, imported = done.stdout.split()
    assert_close(np.float32(values), jax.jit(jf.autocast(net, force="*").__call__)(jnp.ones(40)))
    assert imported == "False"


def test_a_training_step_takes_classes_and_its_own_results(tmp_path):
    net, optimizer = eqx.nn.MLP(40, 1, 4, 1, key=jax.random.key(0)), optax.adam(0.1)

    def step(net, state, key):
        grads = eqx.filter_grad(lambda net: net(jax.random.normal(key, (40,))).sum())(net)
        updates, state = optimizer.update(grads, state)
        return eqx.apply_updates(net, updates), state, jax.random.fold_in(key, 1)

    start = net, optimizer.init(eqx.filter(net, eqx.is_array)), jax.random.key(1)
    save(tmp_path / "step", step, *start)
    loaded = load(tmp_path / "step")
    weights, state, _ = loaded(*loaded(*start))
    assert_close(weights["layers"][0]["weight"], step(*step(*start))[0].layers[0].weight)
    assert state[0]["count"] == 2


def test_weights_of_every_kind(tmp_path):
    half, keys = W.astype(jnp.bfloat16), jax.random.split(jax.random.key(0), 2000)
    table, layer = np.arange(2000.0)[::-1], nnx.Linear(40, 2, rngs=nnx.Rngs(0))
    fn = jax.tree_util.Partial(
        lambda layer, x: (layer(x @ half), jax.random.normal(keys[7]), x.sum() + table), layer
    )
    save(tmp_path / "f", fn, X, platforms=["cpu", "cuda", "tpu"])
    assert_close(load(tmp_path / "f")(X), fn(X))
    with pytest.raises(jf.UnsupportedError, match="gradients=True"):
        jax.grad(lambda x: load(tmp_path / "f")(x)[0].sum())(X)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (({"x": X}, "on"), r"batch\['scale'\] is missing"),
        (({**BATCH, "z": X}, "on"), r"batch\['z'\] was not there"),
        (
            ({**BATCH, "x": X[:, :3]}, "on"),
            r"batch\['x'\] must be float32\[batch,40\], not float32\[3,3\]",
        ),
        (({**BATCH, "x": X.astype(int)}, "on"), r"batch\['x'\] must be float32"),
        (({**BATCH, "x": "text"}, "on"), r"batch\['x'\] must be an array"),
        (({**BATCH, "x": X[:2]}, "on"), r"batch is 2 in batch\['x'\], but 3 in batch\['scale'\]"),
        ((X, "on"), "batch must be a container"),
        ((BATCH, "off"), "mode was not an array .* fixed at 'on'"),
        ((BATCH,), "takes 2 argument"),
    ],
)
def test_wrong_arguments_are_named(saved, args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        load(saved)(*args)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "f"
    path.write_bytes(b"old")
    line = here() + 1
    noisy = jax.jit(lambda x: (jax.debug.print("{}", x), x)[1])
    with pytest.raises(jf.UnsupportedError, match=f"{__file__}:{line}"):
        save(path, noisy, X)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        save(path, jnp.sin, X)
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("f", b"old")]
    with pytest.raises(FileNotFoundError, match="absent/f"):
        save(tmp_path / "absent" / "f", jnp.sin, X)


def refused(tmp_path, data):
    (tmp_path / "bad").write_bytes(data)
    with pytest.raises(ValueError, match=r"Cannot load .*bad: ") as caught:
        load(tmp_path / "bad")
    return str(caught.value)


def test_any_truncation_or_flipped_bit_is_caught(saved, tmp_path):
    data, rng = saved.read_bytes(), random.Random(0)
    for at in (*range(1, 40), *rng.sample(range(len(data)), 100)):
        assert "truncated" in refused(tmp_path, data[:at])
        refused(tmp_path, data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
    assert "after its end" in refused(tmp_path, data + b"\0")
    assert "empty" in refused(tmp_path, b"")
    assert "not a file from" in refused(tmp_path, b"\x80\x04pickle")
    assert "format version 2" in refused(tmp_path, data[:8] + struct.pack("<I", 2) + data[12:])


def test_a_header_that_lies_allocates_nothing(saved, tmp_path):
    header, sections = files.read(saved)

    def with_header(**changes):
        text = json.dumps({**header, **changes}).encode()
        return (
            saved.read_bytes()[:12]
            + struct.pack("<QI", len(text), zlib.crc32(text))
            + text
            + b"".join(sections)
        )

    tracemalloc.start()
    refused(tmp_path, with_header(sections=[{"size": 2**40, "crc32": 0}]))
    refused(
        tmp_path, with_header(weights=[{"shape": [2**20] * 2, "dtype": "float32", "key": None}])
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7
    for changes in (
        {"sections": 3},
        {"args": {"tuple": []}},
        {"results": None},
        {"weights": [{"dtype": "O"}]},
    ):
        assert "corrupt" in refused(tmp_path, with_header(**changes))


def test_a_program_that_jax_cannot_read_names_the_release_that_can(saved, tmp_path):
    header, (_, *weights) = files.read(saved)
    files.write(tmp_path / "old", {**header, "jax": "0.4.1"}, [b"not a program", *weights])
    assert "saved with JAX 0.4.1, which can" in refused(tmp_path, (tmp_path / "old").read_bytes())


def reloaded(tmp_path, fn, *args, **options):
    save(tmp_path / "f", fn, *args, **options)
    return load(tmp_path / "f")


def test_arrays_that_a_pytree_hides_are_refused(tmp_path):
    with pytest.raises(TypeError, match=r"result\[1\] is a SimpleNamespace"):
        reloaded(tmp_path, lambda x: (x, SimpleNamespace(y=x)), X)
    with pytest.raises(TypeError, match=r"args\[0\] is a SimpleNamespace"):
        reloaded(tmp_path, lambda held: held.y, SimpleNamespace(y=X))
    assert reloaded(tmp_path, lambda x: x.shape[0], X, batch_axes=0)(X[:2]) == 2


def test_other_settings_are_refused(tmp_path):
    norm = functools.partial(eqx.nn.LayerNorm, 40)
    mlp = functools.partial(eqx.nn.MLP, 40, 2, 2, 1, key=jax.random.key(0))
    for example, other, message in [
        (norm(), norm(eps=10.0), r"m\.eps .* fixed at 1e-05"),
        (mlp(), mlp(activation=jnp.tanh), "fixed at relu, and cannot be tanh"),
    ]:
        loaded = reloaded(tmp_path, lambda m, x: m(x), example, X[0])
        assert_close(loaded(example, X[1]), example(X[1]))
        with pytest.raises(ValueError, match=message):
            loaded(other, X[1])


def test_a_weak_type_stays_weak(tmp_path):
    assert reloaded(tmp_path, jnp.add, np.uint8(200), jnp.asarray(1))(np.uint8(200), 100) == 44


def test_an_update_in_place_is_refused(tmp_path):
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    with pytest.raises(jf.UnsupportedError, match=r"changes self.*count.* in place"):
        reloaded(tmp_path, dropout, X)
    dropout.eval()
    assert_close(reloaded(tmp_path, dropout, X)(X), X)


def test_weights_inside_jit_are_stored_once(tmp_path):
    fn = lambda x: lax.map(jax.jit(lambda row: jax.nn.relu(row @ W)), x)
    loaded = reloaded(tmp_path, jax.jit(fn), X, gradients=True)
    assert [w["shape"] for w in files.read(tmp_path / "f")[0]["weights"]] == [[40, 40]]
    assert_close(*(jax.grad(lambda x, f=f: f(x).sum())(X) for f in (loaded, fn)))


def test_a_callback_in_a_backward_rule_is_refused_with_its_line(tmp_path):
    fn = jax.custom_vjp(lambda x: 2 * x)
    fn.defvjp(lambda x: (2 * x, None), lambda _, ct: (jax.debug.print("{}", ct), ct)[1:])
    with pytest.raises(jf.UnsupportedError, match=f"debug_print at {__file__}:"):
        reloaded(tmp_path, fn, X, gradients=True)
    with pytest.raises(ValueError, match="platforms must be"):
        reloaded(tmp_path, fn, X, platforms="cpuu")


def test_a_mesh_is_needed_only_by_a_function_that_uses_it(tmp_path):
    explicit = mesh(kind=jax.sharding.AxisType.Explicit)
    w = jax.device_put(W, jax.NamedSharding(explicit, jax.P(None, "i")))
    with pytest.raises(ValueError, match=r"jax\.device_get"):
        reloaded(tmp_path, lambda x: x @ w, X)
    held = jax.tree_util.Partial(lambda w, x: jax.nn.relu(x @ w), w)
    assert_close(reloaded(tmp_path, held, X)(X), jax.nn.relu(X @ W))
    for fn, devices in [(jax.tree_util.Partial(jnp.vecdot, X), 1), (lambda x: x @ w, 4)]:
        with jax.set_mesh(explicit):
            save(tmp_path / "f", fn, X)
        result = load(tmp_path / "f")(X)
        assert len(result.devices()) == devices
        assert_close(result, fn(X))
