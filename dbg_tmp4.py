import sys; sys.path[:0]=['/tmp','examples']
import finetune as f, gpt2, jax, optax, prof, time, jaxform as jf, jax.numpy as jnp
from jaxform.train import TrainStep
params,encode,rate=f.load(None)
ex=[ids[:128] for ids in map(encode,f.reference_prose())]
b=next(f.batches_of(ex,1,8,128))
print(jf.live_rows(gpt2.padded_loss,params,b))
step=TrainStep(gpt2.padded_loss,optax.adam(1e-4),dtype=sys.argv[1]); st=[step.init(params)]
c=step.lower(st[0],b).compile()
class S:
    def __call__(s): st[0],m=step(st[0],b); return st[0]
    as_text=c.as_text
print([round(prof.clock(S(),n=1)) for _ in range(4)]); prof.profile(S(),top=28,n=2)
