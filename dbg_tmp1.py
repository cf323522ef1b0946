import sys

sys.path[:0] = ["/tmp", "/work/shared/acceptance"]
import jax
import prof
import waste

import jaxform as jf

fn, params, data, _ = waste.CASES[sys.argv[1]]()
params, b = jax.device_put((params, next(data)))
rows = jf.live_rows(fn, params, *b)
print(rows)
step = jax.jit(jax.value_and_grad(jf.fuse(jf.unpad(fn, rows)))).lower(params, *b).compile()
print(prof.clock(step, params, *b), step.memory_analysis().temp_size_in_bytes / 1e6)
prof.profile(step, params, *b, top=int(sys.argv[2]))
