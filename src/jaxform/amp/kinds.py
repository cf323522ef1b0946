"""Primitives, grouped by what they do to a number's precision."""

from jaxform._common import primitives
from jaxform._common.primitives import names

# These move numbers about without computing new ones.
_LOCAL_MOVES = primitives.IDENTITIES | primitives.REARRANGEMENTS | names("convert_element_type")
MOVES = _LOCAL_MOVES | primitives.EXCHANGES | names("reduce_precision")
# These may send numbers to other devices.
TRANSFERS = primitives.EXCHANGES | names("reshard sharding_constraint")
POOLS = names("reduce_window_max reduce_window_min")
ADDITIONS = names("add add_any neg psum psum_invariant reduce_scatter sub")
SCALINGS = names("div mul")
SUMS = names("cumsum reduce_sum reduce_window_sum scatter-add scatter-sub")
EXPONENTIALS = names("exp exp2")
COMPARISONS = names("eq ge gt le lt ne")
RANKINGS = names("approx_top_k argmax argmin cumlogsumexp sort top_k")

# If the result of one of these must be exact, so must its operands.
ARITHMETIC = (MOVES | ADDITIONS | SCALINGS | SUMS) | names(
    "abs ceil clamp cumprod floor fma fmuladd integer_pow max min polynomial reduce_max reduce_min "
    "reduce_prod rem round select_n square"
)

# An iteration may never converge in half precision, and a kernel's author has chosen its dtypes.
SOLVERS = names("custom_linear_solve linear_solve")
KERNELS = names("pallas_call")

DRAWS = names(
    "philox2x32 philox4x32 random_bits random_gamma random_poisson rng_bit_generator rng_uniform "
    "threefry2x32 threefry4x32"
)

# The backward pass may repeat these. It keeps the results of every other primitive.
CHEAP = (
    (_LOCAL_MOVES - names("device_put optimization_barrier"))
    | primitives.ELEMENTWISE
    | primitives.REDUCTIONS
    | primitives.CUMULATIVE
    | primitives.WINDOWS
    | primitives.SCATTERS
    | names("bitcast_convert_type iota")
)

# JAX differentiates the bodies of these itself, and they have no checkpoint policy of their own.
DIFFERENTIATED_THROUGH = (primitives.CALLS - {"remat2"}) | names("cond scan shard_map")
