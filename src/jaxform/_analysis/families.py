"""Primitives, grouped by what they do to a number's precision.

A primitive that is in no group is safe: every need for precision passes through it, and its results
are stored. A test still fails until each of JAX's has been placed.
"""

from . import linearity, primitives
from .matmuls import MATMULS
from .primitives import names

# These move numbers about without computing new ones.
MOVES = primitives.EXACT_MOVES | names("convert_element_type reduce_precision")
# These may send numbers to other devices.
TRANSFERS = primitives.EXCHANGES | names("all_gather_reduced reshard sharding_constraint")
POOLS = names("reduce_window_max reduce_window_min")
ADDITIONS = names("add add_any neg psum psum_invariant reduce_scatter sub")
SCALINGS = names("div mul")
SUMS = names("cumsum reduce_sum reduce_window_sum scatter-add scatter-sub")
COMPLEX = names("complex conj fft imag real")
# These are linear in some operand, and add nothing up along an axis, as a matmul or an FFT does.
LINEAR_WITHOUT_SUMS = (linearity.ADDITIVE - SUMS - {"fft"}) | SCALINGS
EXPONENTIALS = names("exp exp2")
LOGARITHMS = names("log log1p log2 log2p1")
# These turn a large error in a large operand into a small one.
SATURATIONS = names("erf erfc log1p logistic tanh")
WAVES = names("cos cospi sin sinpi tan tanpi")
BOUNDED = names("cos cospi erf erfc logistic sin sinpi tanh")
COMPARISONS = names("eq eq_to ge gt le le_to lt lt_to ne")
# Every bit of an operand of these may count.
RANKINGS = names("approx_top_k argmax argmin bitcast_convert_type cumlogsumexp sort top_k")
EXTREMES = names("approx_top_k argmax argmin reduce_max reduce_min sort top_k")
ROUNDINGS = names("ceil floor rem round")
# If the result is an integer, the first operand decides it.
CASTS = names("convert_element_type select_n")
LINEAR_ALGEBRA = primitives.FACTORISATIONS | names(
    "householder_product linear_solve ormqr triangular_solve tridiagonal_solve"
)
# These need something of their operands, even if nothing is needed of their results.
CREATES_DEMANDS = RANKINGS | EXTREMES | SUMS | WAVES | EXPONENTIALS | LOGARITHMS

# Nothing that is needed of their results is needed of their operands.
STOPS_DEMANDS = MATMULS | names(
    "dim_as_value dimension_size dot_product_attention_bwd dot_product_attention_bwd_wrapper "
    "dot_product_attention_fp8_bwd dot_product_attention_fp8_bwd_wrapper "
    "dot_product_attention_fp8_fwd dot_product_attention_fp8_fwd_wrapper dot_product_attention_fwd "
    "dot_product_attention_fwd_wrapper is_finite scaled_dot scaled_matmul scaled_matmul_wrapper "
    "sign zeros_like"
)

# A weight is still the same weight after these.
ARITHMETIC = (MOVES | ADDITIONS | SCALINGS | SUMS | ROUNDINGS) | names(
    "abs clamp cumprod fma fmuladd integer_pow max min polynomial reduce_max reduce_min "
    "reduce_prod select_n square"
)

DRAWS = names(
    "philox2x32 philox4x32 random_bits random_gamma random_poisson rng_bit_generator rng_uniform "
    "threefry2x32 threefry4x32"
)

# The backward pass may repeat these. It keeps the results of every other primitive.
CHEAP = (
    (primitives.IDENTITIES - names("device_put optimization_barrier"))
    | primitives.REARRANGEMENTS
    | primitives.ELEMENTWISE
    | primitives.REDUCTIONS
    | primitives.CUMULATIVE
    | primitives.WINDOWS
    | primitives.SCATTERS
    | names("bitcast_convert_type iota")
)

# The safe default is right for these, and for all that hold code.
DEFAULT = primitives.CALLBACKS | names(
    "call closed_call cond custom_jvp_call custom_linear_solve custom_vjp_call eval_jaxpr jit "
    "pallas_call remat2 remat_opt scan shard_map while xla_metadata_call "
    "accum_grad_in_ref addupdate after_all all_gather_done all_gather_reduced_start "
    "all_gather_start all_to_all_done all_to_all_start axis_index box_get box_set broadcast_to "
    "call_exported call_hi_primitive call_hi_primitive_linearized check composite compute_on "
    "compute_on_done core_map create_linear create_token cudnn_fusion custom_jvp_call_jaxpr "
    "custom_lin custom_partitioning custom_vmap_call dce_sink dot_general_ext "
    "dynamic_update_slice_async_done dynamic_update_slice_async_start empty empty2 empty_ref "
    "ffi_call fft free_ref freeze from_edtype fused_call get global_array_to_host_local_array "
    "host_local_array_to_global_array iota_2x32_shape linear_call log_extend log_read "
    "lu_pivots_to_permutation new_box new_log new_ref pbroadcast pbroadcast_done "
    "pbroadcast_dynamic pbroadcast_start pin platform_index pmax pmax_scatter pmin pmin_scatter "
    "ppermute_done ppermute_start precv preduced program_order psend psum_done "
    "psum_invariant_start psum_start pxor ragged_all_to_all random_clone random_fold_in "
    "random_gamma_grad random_seed random_split random_unwrap random_wrap raw_bits reduce "
    "reduce_scatter_done reduce_scatter_start reduce_window reduced_vary_cast reduced_vary_cast_p "
    "relayout rnn_bwd rnn_fwd run_state select_and_gather_add select_and_scatter "
    "select_and_scatter_add shape_assertion shard_alike swap symmetric_product tie to_edtype unpin "
    "unreachable unreduced_pmax unreduced_pmin unreduced_psum unreduced_psum_start "
    "unreduced_reduce_scatter unreduced_reduce_scatter_start vary_unreduced_cast "
    "vary_unreduced_cast_p with_memory_space_constraint xla_metadata_value"
)
