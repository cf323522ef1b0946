"""`tune`: finding, from real values, the matmuls that must stay in float32.

`probe` gives each matmul a switch that rounds it, `trials` measures the error at each setting of
the switches, and `tune` searches for a few matmuls whose switches must be off.
"""
