"""GPT-2 in plain JAX. It names no dtype: every operation runs in that of its parameters."""

import json
import os
import pathlib

import jax
import jax.numpy as jnp

HEAD_SIZE = 64
DISTILGPT2 = "distilbert/distilgpt2"
_SAVED_AS = {
    "ln1": "ln_1",
    "qkv": "attn.c_attn",
    "out": "attn.c_proj",
    "ln2": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}


# 128 tokens of plain English prose.
TOKENS = [
    464, 26450, 1364, 262, 39720, 257, 1310, 706, 2237, 11, 618, 262, 19558, 550, 7888, 2817,
    1576, 329, 262, 10654, 284, 766, 262, 1218, 36675, 13, 4042, 286, 262, 10405, 547, 7799,
    290, 20669, 508, 925, 262, 12538, 790, 3329, 11, 290, 484, 3332, 287, 511, 6678, 4113, 351,
    6891, 290, 14741, 13, 20173, 262, 4324, 281, 1468, 582, 373, 11170, 284, 465, 46458, 1521,
    262, 20013, 2058, 287, 5403, 257, 1110, 13, 1375, 16399, 7773, 11, 1965, 1771, 262, 8824,
    1683, 1392, 10032, 11, 290, 788, 3214, 16039, 1028, 465, 13209, 13, 2750, 262, 640, 262,
    7022, 4120, 11, 262, 4252, 373, 510, 11, 262, 43289, 82, 550, 1043, 262, 8848, 11, 290, 262,
    5462, 547, 1541, 763, 4386, 262, 31001, 329, 9581, 13, 15658, 6810, 326,
]  # fmt: skip


@jax.tree_util.register_static
class HeadSize(int):
    """It goes among the parameters of a model whose heads are not of the usual size."""


def fetch(name, folder=None):
    """The path of one of distilgpt2's files, in `folder` or else from Hugging Face."""
    if folder is not None:
        return os.path.join(folder, name)
    from huggingface_hub import hf_hub_download

    return hf_hub_download(DISTILGPT2, name)


def load_params(folder=None):
    from safetensors.numpy import load_file

    saved = load_file(fetch("model.safetensors", folder))
    tensors = {name.removeprefix("transformer."): value for name, value in saved.items()}

    def tensor(name):
        return jnp.asarray(tensors[name], jnp.float32)

    def layer(name):
        return {"w": tensor(f"{name}.weight"), "b": tensor(f"{name}.bias")}

    config = json.loads(pathlib.Path(fetch("config.json", folder)).read_bytes())
    size = config["n_embd"] // config["n_head"]
    heads = {} if size == HEAD_SIZE else {"head_size": HeadSize(size)}
    depth = sum(name.endswith(".ln_1.weight") for name in tensors)
    return {
        "wte": tensor("wte.weight"),
        "wpe": tensor("wpe.weight"),
        "blocks": [
            heads | {k: layer(f"h.{i}.{v}") for k, v in _SAVED_AS.items()} for i in range(depth)
        ],
        "ln": layer("ln_f"),
    }


def random_params(vocabulary, width, *, depth, context, seed=0):
    keys = iter(jax.random.split(jax.random.key(seed), 2 + 4 * depth))

    def matrix(*shape):
        return 0.02 * jax.random.normal(next(keys), shape)

    def dense(inputs, outputs):
        return {"w": matrix(inputs * width, outputs * width), "b": jnp.zeros(outputs * width)}

    def norm():
        return {"w": jnp.ones(width), "b": jnp.zeros(width)}

    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    return {
        "wte": matrix(vocabulary, width),
        "wpe": matrix(context, width),
        "blocks": [
            {"ln1": norm(), "ln2": norm(), **{k: dense(*shape) for k, shape in shapes.items()}}
            for _ in range(depth)
        ],
        "ln": norm(),
    }


def linear(p, x):
    y = x @ p["w"] + p["b"]
    return y + x @ p["lora"]["down"] @ p["lora"]["up"] if "lora" in p else y


def layer_norm(p, x):
    x = x - x.mean(-1, keepdims=True)
    variance = jnp.square(x).mean(-1, keepdims=True)
    return x * jax.lax.rsqrt(variance + 1e-5) * p["w"] + p["b"]


def attention(p, x):
    size = p.get("head_size", HEAD_SIZE)
    heads = (*x.shape[:-1], x.shape[-1] // size, size)
    q, k, v = (part.reshape(heads) for part in jnp.split(linear(p["qkv"], x), 3, -1))
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k) / size**0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(x.shape[-2], dtype=bool), scores, -jnp.inf))
    return linear(p["out"], jnp.einsum("...hqk,...khd->...qhd", weights, v).reshape(x.shape))


def block(p, x):
    x = x + attention(p, layer_norm(p["ln1"], x))
    return x + linear(p["down"], jax.nn.gelu(linear(p["up"], layer_norm(p["ln2"], x))))


def forward(params, tokens, scan=False, block=block):
    """The logits `[..., T, vocabulary]` for integer tokens `[..., T]`."""
    x = params["wte"][tokens] + params["wpe"][: tokens.shape[-1]]
    if scan:
        stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *params["blocks"])
        x, _ = jax.lax.scan(lambda x, p: (block(p, x), None), x, stacked)
    else:
        for p in params["blocks"]:
            x = block(p, x)
    return layer_norm(params["ln"], x) @ params["wte"].T


def cross_entropy(logits, tokens):
    """The mean loss of predicting each next token."""
    log_probabilities = jax.nn.log_softmax(logits[..., :-1, :])
    return -jnp.take_along_axis(log_probabilities, tokens[..., 1:, None], -1).mean()


def loss(params, tokens, scan=False):
    return cross_entropy(forward(params, tokens, scan), tokens)


def padded_loss(params, batch):
    """The mean loss of predicting each token that `is_real`."""
    tokens, is_real = batch["tokens"], batch["is_real"]
    log_probabilities = jax.nn.log_softmax(forward(params, tokens)[..., :-1, :])
    losses = -jnp.take_along_axis(log_probabilities, tokens[..., 1:, None], -1)[..., 0]
    return losses.mean(where=is_real[..., 1:])
