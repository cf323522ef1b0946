"""Fitting what the backward pass keeps into a number of bytes, with the least recomputation."""
