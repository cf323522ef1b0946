import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxform as jf
import tests.conftest as c
from jaxform.amp.attention import hardware, routes
from jaxform.amp.attention.kernel import Kernel
from tests.amp.attention import checks, masks, spellings
from tests.helpers import *

cases = {
    **{k: v[0] for k, v in masks.CASES.items()},
    **{k: v[0] for k, v in spellings.ATTENTIONS.items()},
}
routes.kernel_for = lambda p: Kernel
hardware.device = lambda p: None
rng = np.random.default_rng(0)
with c.smaller_blocks():
    for i, (n, b) in enumerate(list(cases.items())[int(sys.argv[1]) :: int(sys.argv[2])]):
        att, args = b()
        o = jax.eval_shape(att, *args)
        if not hasattr(o, "shape") or o.ndim < 3 or o.shape[1] < 60:
            continue
        T = o.shape[1]
        r = np.arange(T)
        lo = rng.integers(0, 40, (o.shape[0], 1)) * (i % 2)
        m = (r >= lo) & (r < lo + rng.integers(0, 35, (o.shape[0], 1)))
        W = normal(0, int(np.prod(o.shape[2:])), 4)
        fn = lambda *a: jnp.where(m[..., None], att(*a).reshape(*o.shape[:2], -1) @ W, 0)
        try:
            u = jf.unpad(
                fn,
                jf.live_rows(
                    fn,
                    *jax.tree.map(
                        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) if inexact(x) else x, args
                    ),
                ),
            )
            want = checks.gradients(fn, args)
            print(
                n,
                "not needed" in str(jax.make_jaxpr(u)(*args)),
                "%.0e %.0e"
                % (
                    relative_error(checks.gradients(jf.fuse(u), args), want),
                    relative_error(checks.gradients(jf.autocast(u, jnp.float16), args), want),
                ),
                flush=True,
            )
        except Exception as e:
            print(n, repr(e)[:300])
