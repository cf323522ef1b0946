"""Public checkpoints in KerasHub's implementations, each with a loss and real inputs."""

import dataclasses
import functools
import os
import pathlib
from collections.abc import Callable

os.environ["KERAS_BACKEND"] = "jax"

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from keras_hub import models
from sklearn.datasets import load_sample_images
from tokenizers import Tokenizer

TEXT = pathlib.Path(__file__).parents[1] / "examples" / "harbour.txt"


def padded(repository, rows, length, start=0):
    """Tokens and their mask. The rows have a full length, two thirds of it, and so on in turn."""
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")).compile()
    ids = tokenizer.encode(TEXT.read_text(encoding="utf-8")).ids
    tokens = np.resize(np.int32(ids[1 + start : -1]), (rows, length))
    lengths = length * (3 - np.arange(rows) % 3) // 3
    tokens[:, 0], tokens[np.arange(rows), lengths - 1] = ids[0], ids[-1]
    mask = np.arange(length) < lengths[:, None]
    return tokens * mask, mask


def sentences(repository, rows, length):
    tokens, mask = padded(repository, rows, length)
    return {"token_ids": tokens, "padding_mask": mask}, (tokens, mask)


def pairs(repository, rows, length):
    source, source_mask = padded(repository, rows, length)
    target, mask = padded(repository, rows, length + 1, start=length // 2)
    inputs = {"encoder_token_ids": source, "encoder_padding_mask": source_mask}
    inputs |= {"decoder_token_ids": target[:, :-1], "decoder_padding_mask": mask[:, :-1]}
    return inputs, (target[:, 1:], mask[:, 1:])


def photographs(repository, rows, size):
    images = jax.image.resize(np.stack(load_sample_images().images), (2, size, size, 3), "linear")
    labels = np.arange(rows, dtype=np.int32) % 1000
    return np.resize(images / 127.5 - 1, (rows, size, size, 3)), labels


def token_loss(model, weights, hidden, targets):
    """The cross-entropy of the unpadded tokens, with the embeddings as the last layer."""
    labels, mask = targets
    logits = hidden @ weights[model.token_embedding.embeddings.path].T
    each = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jnp.sum(each * mask) / jnp.sum(mask)


def class_loss(model, weights, logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """`small` is the size of the batch whose errors are measured, and `large` of the one timed."""

    repository: str
    load: Callable
    make_batch: Callable
    score: Callable
    small: tuple
    large: tuple

    def model(self, **options):
        return self.load(f"hf://{self.repository}", **options)

    def batch(self, size):
        return self.make_batch(self.repository, *size)

    def loss(self, model, training=False):
        """A function of weights and a batch, that gives the loss and the model's results."""
        fixed = [v.value for v in model.non_trainable_variables]

        def loss(weights, batch):
            inputs, targets = batch
            trained = [weights[v.path] for v in model.trainable_variables]
            results, _ = model.stateless_call(trained, fixed, inputs, training=training)
            results = results["decoder_sequence_output"] if isinstance(results, dict) else results
            return self.score(model, weights, results, targets).astype(jnp.float32), results

        return loss


def weights(model):
    return {v.path: v.value for v in model.trainable_variables}


backbone = models.Backbone.from_preset
classifier = functools.partial(models.ImageClassifier.from_preset, preprocessor=None)
CHECKPOINTS = {
    "DistilBERT": Checkpoint(
        "distilbert/distilbert-base-uncased", backbone, sentences, token_loss, (3, 64), (32, 512)
    ),
    "ViT-B/16": Checkpoint(
        "google/vit-base-patch16-224", classifier, photographs, class_loss, (2, 224), (128, 224)
    ),
    "ResNet-50": Checkpoint(
        "timm/resnet50.a1_in1k", classifier, photographs, class_loss, (2, 224), (128, 224)
    ),
    "BART-large": Checkpoint(
        "facebook/bart-large-mnli", backbone, pairs, token_loss, (2, 64), (8, 512)
    ),
}
