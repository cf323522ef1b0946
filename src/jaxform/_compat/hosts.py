"""Agreeing on something among the processes of a `jax.distributed` job."""

import contextlib
import hashlib

import jax
from jax._src import distributed

_TIMEOUT_MS = 60_000


def first_said(question: str, answer: str) -> str:
    """The answer of the first process to give one. None waits for another to be asked."""
    client = distributed.global_state.client
    if client is None:
        return answer
    key = f"jaxform/{hashlib.sha256(question.encode()).hexdigest()}"
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another process has set it.
        client.key_value_set(key, answer)
    return client.blocking_key_value_get(key, _TIMEOUT_MS)
