"""Pass 1: find attention and cross-entropy, and replace each by a few fused operations."""
