"""Pass 4: narrow products and the fused operations, with their derivatives."""
