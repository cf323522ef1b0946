"""Running a mixture of experts on its chosen tokens only.

However it is written, such a layer is a sum over the experts e, for each token t:

    out[t] = sum(summand[t, e] for each e), where the summand is zero unless chosen[t, e]

1. `gates` proves which summands are zero, and `spellings` reads each way of writing the sum.
2. `pulling` follows the summand back to its weights, as terms, and `plans` cuts those loose.
3. `replacing` puts `loops.mixtures` in their place. A *first round* gives every expert a fixed
   number of its tokens, in batched matmuls. The pairs that *overflow* it go through a loop, whose
   number of steps follows the data. So no token is dropped.

`scans` first turns a loop over the experts into a `vmap`.
"""
