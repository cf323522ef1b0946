"""`tune`: finding, from real values, the matmuls that must stay in float32."""
