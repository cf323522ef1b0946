"""Families of primitives, by names that suit every supported JAX."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Kinds of `Body`. These run once, and mean nothing more.
CALLS = names("call checkpoint")
# So do these, until they are differentiated.
CUSTOM_DERIVATIVES = names("custom_jvp custom_vjp")
RUN_ONCE = CALLS | CUSTOM_DERIVATIVES
# These can take extra operands and results, and have no rule that JAX traces later.
OPEN = CALLS | names("branch loop shard")

# These call Python on the host.
CALLBACKS = names(
    "buffer_callback debug_callback debug_print inspect_sharding io_callback pure_callback"
)
# JAX's own scopes in the backward pass of a checkpoint.
CHECKPOINT_SCOPES = names("checkpoint rematted_computation")

# jaxform's own. They mark values for one transform, and mean nothing to any other.
MARKERS = names("custom_inverse sow stand_in")
# Each result equals the operand in the same place.
IDENTITIES = MARKERS | names(
    "copy device_put layout_constraint name optimization_barrier pvary reshard "
    "sharding_constraint stage stop_gradient"
)
# These rearrange elements. Any integer operands are indices.
REARRANGEMENTS = names(
    "broadcast_in_dim concatenate dynamic_slice dynamic_update_slice gather pad reshape rev "
    "scatter slice split squeeze stack tile transpose unstack"
)
# These only give an array's axes other places.
VIEWS = names("broadcast_in_dim reshape squeeze transpose")
# These say something to JAX or XLA about a whole array, which need not be said of a piece of it.
HINTS = names("copy layout_constraint name optimization_barrier pvary reshard sharding_constraint")
# These move elements between devices.
EXCHANGES = names("all_gather all_gather_invariant all_to_all ppermute")
# Each element of a result is an element of an operand, bit for bit.
EXACT_MOVES = IDENTITIES | REARRANGEMENTS | EXCHANGES

TRANSCENDENTAL = names(
    "acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e "
    "cbrt cos cosh cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 igamma igamma_grad_a "
    "igammac lgamma log log1p log2 log2p1 logistic polygamma pow regularized_incomplete_beta rsqrt "
    "sin sinh sinpi sqrt tan tanh tanpi zeta"
)
ELEMENTWISE = TRANSCENDENTAL | names(
    "abs add add_any and ceil clamp clz complex conj convert_element_type div eq eq_to floor fma "
    "fmuladd ge gt imag integer_pow is_finite le le_to lt lt_to max min mul mulhi ne neg nextafter "
    "not one_minus_square or polynomial population_count real reduce_precision rem round select_n "
    "shift_left shift_right_arithmetic shift_right_logical sign square sub xor"
)
REDUCTIONS = names("reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor")
CUMULATIVE = names("cumlogsumexp cummax cummin cumprod cumsum")
WINDOWS = names("reduce_window_max reduce_window_min reduce_window_sum")
SCATTERS = names("scatter-add scatter-max scatter-min scatter-mul scatter-sub")
FACTORISATIONS = names(
    "cholesky cholesky_update eig eigh geqp3 geqrf hessenberg lu qr schur svd tridiagonal"
)
