"""Put each kind of call that autocast makes to cuDNN through cuDNN's own validation, with no GPU.

It needs `jax[cuda13]==0.12.1` and `nvidia-cudnn-cu13==9.23.2.1`. Without a GPU, compiling a valid
graph stops later, where an engine is built for it. It exits with 1 if cuDNN rejects a call.
"""

import os
import sys
from unittest import mock

os.environ["XLA_FLAGS"] = (
    "--xla_gpu_cudnn_deviceless_compilation_mode=CUDNN_DEVICELESS_COMPILATION_ALWAYS"
)

import jax
import jax.numpy as jnp
import numpy as np

import h100
import jaxform as jf
from jaxform._compat import kernels
from jaxform.amp.attention import checking
from jaxform.amp.attention.cudnn import Cudnn
from jaxform.amp.attention.kernel import Takes
from measure import print_table


def cap(function=jnp.tanh):
    """The modifier that autocast finds in capped attention."""
    fn = lambda x: jax.nn.softmax(50 * function(x @ x.T / 50)) @ x
    operations = (op.params.get("operation") for op in jf.walk(jf.autocast(fn), jnp.ones((64, 8))))
    return next(x.problem.call.modifier for x in operations if hasattr(x, "problem"))


def kernel(takes=Takes.NOTHING, causal=True, window=None, heads=(64, 64), modifier=None):
    documents = 4 * (takes is Takes.DOCUMENTS)
    fields = *heads, True, 0.125, modifier, causal, window, takes, documents
    return Cudnn(np.dtype(jnp.bfloat16), *fields)


KINDS = {
    "no mask": kernel(causal=False),
    "causal": kernel(),
    "a window": kernel(window=100),
    "lengths": kernel(Takes.LENGTHS, causal=False),
    "lengths and a window": kernel(Takes.LENGTHS, window=100),
    "packed documents": kernel(Takes.DOCUMENTS, causal=False),
    "packed documents and a window": kernel(Takes.DOCUMENTS, window=100),
    "heads of 256": kernel(heads=(256, 256)),
    "values of another width": kernel(heads=(192, 128)),
    "a mask array": kernel(Takes.BIAS),
    "a learned bias": kernel(Takes.LEARNED_BIAS, causal=False),
    "a cap": kernel(causal=False, modifier=cap()),
    "a cap and a mask array": kernel(Takes.BIAS, causal=False, modifier=cap()),
    "a constant less the scores": kernel(causal=False, modifier=cap(lambda s: 1 - jnp.exp(-s))),
}


def verdict(fn, *args):
    try:
        h100.compiled(fn, *args)
    except jax.errors.JaxRuntimeError as error:
        is_past_validation = str(error).startswith("NOT_FOUND") and "engine" in str(error)
        return "valid" if is_past_validation else str(error).splitlines()[0][:150]
    return "valid"


def verdicts(kind):
    x, cotangent = checking.example(kind)
    out, lse = jax.eval_shape(kind.forward, x)
    forward = verdict(kind.forward, x)
    # With a modifier, the backward pass begins with a forward call, where compiling would stop.
    # XLA passes over a call whose name it does not know.
    names = kernels.fused._custom_name_maps
    forwards = {key: f"{name}Skipped" for key, name in names.items() if "Backward" not in name}
    with mock.patch.dict(names, forwards):
        return forward, verdict(kind.backward, x, out, lse, cotangent)


if __name__ == "__main__":
    rows = [(name, *verdicts(kind)) for name, kind in KINDS.items()]
    print_table("cuDNN's validation", ("Call", "Forward", "Backward"), rows)
    rejected, _ = verdicts(kernel(modifier=cap()))
    print(f"\nA cap beside the causal flag, which it must reject: {rejected}")
    is_valid = all(x == "valid" for row in rows for x in row[1:])
    sys.exit(rejected == "valid" or not is_valid)
