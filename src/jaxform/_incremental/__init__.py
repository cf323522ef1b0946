"""`incremental`: running a causal function a few positions at a time, with a cache that is derived.

The function is traced for its whole length. Then:

1. `inlining` lists its operations, with every call and every scan over layers opened.
2. `times` follows the sequence's axis through them, and notes any that looks ahead. Where attention
   sums over that axis, `attention` proves by `bounds` that later keys have no weight.
3. `planning` works back from the results to the `pieces` of each value that one call needs. A piece
   at earlier positions comes from the cache, in one of the ways that `stores` has.
4. `running` does those tasks, and `decoder` is what the user calls.
"""
