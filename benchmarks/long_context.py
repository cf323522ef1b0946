"""The path that attention takes in four of KerasHub's models, and the memory of a training step.

It needs jaxform's "checkpoints" extra, and downloads nothing. Each model has two layers of its
published shape, and is compiled for an H100. The padding mask is an argument.
"""

import os

os.environ["KERAS_BACKEND"] = "jax"

import jax
import jax.numpy as jnp
import optax
from keras_hub import models

import h100
import jaxform as jf
from measure import print_table

SHARED = {"vocabulary_size": 32000, "num_layers": 2}


def shape(queries, keys, width, hidden):
    heads = {"num_query_heads": queries, "num_key_value_heads": keys}
    return SHARED | heads | {"hidden_dim": width, "intermediate_dim": hidden}


MODELS = {
    "Llama 3.2 1B": lambda: models.Llama3Backbone(**shape(32, 8, 2048, 8192)),
    "Gemma 2 2B": lambda: models.GemmaBackbone(
        **shape(8, 4, 2304, 18432),
        head_dim=256,
        use_post_ffw_norm=True,
        use_post_attention_norm=True,
        attention_logit_soft_cap=50.0,
        use_sliding_window_attention=True,
        sliding_window_size=4096,
    ),
    "Gemma 3 1B": lambda: models.Gemma3Backbone(
        **shape(4, 1, 1152, 6912),
        head_dim=256,
        image_size=None,
        use_query_key_norm=True,
        use_post_ffw_norm=True,
        use_post_attention_norm=True,
        use_sliding_window_attention=True,
        sliding_window_size=512,
    ),
    "gpt-oss 20B, with 4 experts": lambda: models.GptOssBackbone(
        **shape(64, 8, 2880, 2880), head_dim=64, num_experts=4, top_k=2, sliding_window=128
    ),
}


def row(name):
    model = MODELS[name]()
    fixed = [v.value for v in model.non_trainable_variables]
    paths = [v.path for v in model.trainable_variables]

    def loss(weights, tokens, mask):
        inputs = {"token_ids": tokens, "padding_mask": mask}
        hidden, _ = model.stateless_call([weights[path] for path in paths], fixed, inputs)
        logits = hidden @ weights[model.token_embedding.embeddings.path].T
        each = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(tokens, -1, 1))
        return jnp.sum(each * mask) / jnp.sum(mask)

    weights, sizes = {v.path: v.value for v in model.trainable_variables}, []
    for length in (8192, 16384):
        ids = jax.ShapeDtypeStruct((1, length), jnp.int32)
        step = h100.compiled(jax.value_and_grad(jf.autocast(loss)), weights, ids, ids)
        sizes.append(f"{step.memory_analysis().temp_size_in_bytes / 1e6:,.0f} MB")
    fusions = jf.amp.explain(jf.autocast(loss), weights, ids, ids).fusions
    paths_taken = (
        x.detail.partition("; ")[2] or x.detail for x in fusions if x.kind == "attention"
    )
    return name, *sizes, " / ".join(dict.fromkeys(paths_taken))


if __name__ == "__main__":
    headings = "Model", "8,192 tokens", "16,384 tokens", "Attention"
    print_table("Compiled peak of a training step", headings, map(row, MODELS))
