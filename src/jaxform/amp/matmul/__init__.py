"""Matmuls with half-precision or FP8 operands, and their derivatives."""
