"""Primitives, grouped by what they do to a number's precision. Names suit every JAX release."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These move numbers about without computing new ones.
LOCAL_MOVES = _names(
    "broadcast_in_dim broadcast_to concatenate convert_element_type copy dynamic_slice "
    "dynamic_update_slice gather pad pvary reshape rev scatter slice split squeeze stack stage "
    "stop_gradient tile transpose unstack"
)
MOVES = LOCAL_MOVES | _names(
    "all_gather all_gather_invariant all_to_all device_put layout_constraint name "
    "optimization_barrier ppermute reduce_precision reshard sharding_constraint"
)
ADDITIONS = _names("add add_any neg psum psum_invariant reduce_scatter sub")
SCALINGS = _names("div mul")
SUMS = _names("cumsum reduce_sum reduce_window_sum scatter-add scatter-sub")
EXPONENTIALS = _names("exp exp2")
RANKINGS = _names("approx_top_k argmax argmin cumlogsumexp sort top_k")

# If the result of one of these must be exact, so must its operands.
ARITHMETIC = (
    MOVES
    | ADDITIONS
    | SCALINGS
    | SUMS
    | _names(
        "abs ceil clamp cumprod floor fma integer_pow max min reduce_max reduce_min reduce_prod "
        "rem round select_n square"
    )
)

FACTORISATIONS = _names(
    "cholesky cholesky_update eig eigh geqp3 geqrf hessenberg lu qr schur svd tridiagonal"
)

# An iteration may never converge in half precision, and a kernel's author has chosen its dtypes.
SOLVERS = _names("custom_linear_solve linear_solve")
KERNELS = _names("pallas_call")

DRAWS = _names(
    "philox2x32 philox4x32 random_bits random_gamma random_poisson rng_bit_generator rng_uniform "
    "threefry2x32 threefry4x32"
)

# The backward pass may repeat these. It keeps the results of every other primitive.
CHEAP = (
    (ARITHMETIC - MOVES - _names("psum psum_invariant reduce_scatter"))
    | LOCAL_MOVES
    | EXPONENTIALS
    | _names(
        "acos acosh and argmax argmin asin asinh atan atan2 atanh bitcast_convert_type cbrt "
        "complex conj cos cosh cummax cummin eq erf erf_inv erfc expm1 ge gt imag iota is_finite "
        "layout_constraint le log log1p log2 logistic lt name ne not one_minus_square or pow real "
        "reduce_and reduce_or reduce_window_max reduce_window_min reshard rsqrt "
        "sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh "
        "sqrt tan tanh xor"
    )
)

# JAX differentiates the bodies of these itself, and they have no checkpoint policy of their own.
DIFFERENTIATED_THROUGH = _names(
    "call closed_call cond eval_jaxpr jit scan shard_map xla_metadata_call"
)
