"""Half-precision matmuls inside tiled regions."""
