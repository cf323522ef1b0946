"""JAX's higher-order primitives. Each is opened in one place, for every transform."""

from ..model.construct import BUILTIN
from ..run.lookup import FOREIGN, UNRECOGNISED
from . import (
    calls,
    combiners,
    cond,
    custom_derivatives,
    custom_rules,
    foreign,
    hijax,
    kernels,
    linear,
    scan,
    shard_map,
    while_loop,
)

BUILTIN.update(
    {
        "jit": calls.Jit(),
        "remat2": calls.Remat(),
        "call": calls.CallConstruct("call_jaxpr"),
        "closed_call": calls.CallConstruct("call_jaxpr"),
        "eval_jaxpr": calls.CallConstruct(calls.BODY),
        "xla_metadata_call": calls.CallConstruct("jaxpr"),
        "composite": calls.Composite(),
        "scan": scan.Scan(),
        "while": while_loop.While(),
        "cond": cond.Cond(),
        "shard_map": shard_map.ShardMap(),
        "custom_jvp_call": custom_derivatives.CustomJvp(),
        "custom_vjp_call": custom_derivatives.CustomVjp(),
        "custom_lin": custom_rules.CustomLin(),
        "remat_opt": custom_rules.RematOpt(),
        "custom_vmap_call": custom_rules.CustomVmap(),
        "custom_partitioning": custom_rules.CustomPartitioning(),
        "linear_call": linear.LinearCall(),
        "custom_linear_solve": linear.LinearSolve(),
        "call_hi_primitive": hijax.Hijax(),
        "call_hi_primitive_linearized": hijax.HijaxDerivative(),
        "pallas_call": kernels.PallasCall(),
        "reduce": combiners.ReduceConstruct(),
        "select_and_scatter_add": combiners.Selector(),
        "select_and_gather_add": combiners.Selector(),
        **{f"scatter{kind}": combiners.Scatter() for kind in combiners.SCATTER_KINDS},
        FOREIGN: foreign.Foreign(),
        UNRECOGNISED: foreign.Unrecognised(),
    }
)
